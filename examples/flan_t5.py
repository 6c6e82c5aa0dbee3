"""A model file for google/flan-t5-small. It was pretrained in bfloat16, and in FP16 its first loss is NaN."""

import itertools

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

NAME = "google/flan-t5-small"
PAIRS = [
    ("Translate to German: The museum opens at nine on Sundays.", "Das Museum öffnet sonntags um neun."),
    ("Is this review positive or negative? The room was clean and the staff were kind.", "positive"),
    ("Answer the question: which ocean lies between Europe and America?", "the Atlantic"),
    (
        "Summarize: After weeks of rain the river rose, and the town closed both of its bridges.",
        "Floods close bridges.",
    ),
    ("Translate to French: My sister plays the violin.", "Ma sœur joue du violon."),
    ("What is the plural of mouse?", "mice"),
    ("Continue the list: Monday, Tuesday, Wednesday,", "Thursday"),
    ("Correct the grammar: they was late for the train.", "They were late for the train."),
]


def build_model():
    return AutoModelForSeq2SeqLM.from_pretrained(NAME).float()


def batches():
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    for first, second in itertools.cycle(zip(PAIRS[::2], PAIRS[1::2], strict=True)):
        sources, targets = map(list, zip(first, second, strict=True))
        batch = dict(tokenizer(sources, text_target=targets, padding=True, return_tensors="pt"))
        batch["labels"] = batch["labels"].masked_fill(batch["labels"] == tokenizer.pad_token_id, -100)
        yield batch


def loss(model, batch):
    return model(**batch).loss
