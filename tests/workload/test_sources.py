import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn

from fp16doctor.workload import sources
from tests.zoo import CASES

CLASS = """
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
    def forward(self, x):
        return {"out": nn.functional.layer_norm(self.first(x), [8])}
"""
TOKENS = "class Text(nn.Embedding):\n    def __init__(self): super().__init__(5, 8)\n"


def scan(cli, *arguments):
    result = cli("scan", *arguments, "--steps", 2, "--json", "report.json")
    assert result.exit_code in (0, 1), result.stderr
    return json.loads(Path("report.json").read_text())


def test_a_model_file_imports_its_neighbours_and_may_have_a_bom_and_crlf(cli):
    Path("project").mkdir()
    Path("project/its_neighbour.py").write_text((CASES / "silent_norm.py").read_text())
    Path("project/model.py").write_bytes(
        b"\xef\xbb\xbfimport argparse\r\nargparse.ArgumentParser().parse_args()\r\nfrom its_neighbour import *\r\n"
    )
    assert scan(cli, "project/model.py")["findings"][0]["file"].endswith("its_neighbour.py")


def test_a_bare_class_runs_on_made_up_data_and_the_report_says_so(cli):
    Path("net.py").write_text(CLASS)
    caveats = " ".join(scan(cli, "net.py", "--input-shape", "4, 8")["run"]["caveats"])
    assert all(words in caveats for words in ("data is made up", "loss is made up", "untrained"))
    assert "--input-shape" in cli("scan", "net.py").stderr
    assert "past the limit" in cli("scan", "net.py", "--input-shape", f"{10**30},8").stderr
    Path("net.py").write_text(CLASS + TOKENS)
    assert "it has Net, Text" in cli("scan", "net.py", "--input-shape", "4,8").stderr
    assert scan(cli, "net.py:Text", "--input-shape", "4,9", "--input-dtype", "int64")["verdict"] == "safe"


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.pt"])
def test_a_checkpoint_shows_the_fault_that_untrained_weights_hide(cli, name):
    Path("net.py").write_text(CLASS)
    weights = {"first.weight": torch.randn(8, 8) * 4e4, "first.bias": torch.zeros(8)}
    if name.endswith(".pt"):
        torch.save({"epoch": 3, "state_dict": {f"module.{key}": value for key, value in weights.items()}}, name)
    else:
        safetensors.torch.save_file(weights, name)
    report = scan(cli, "net.py", "--input-shape", "4,8", "--checkpoint", name)
    assert report["findings"][0]["module"] == "first"
    assert "untrained" not in " ".join(report["run"]["caveats"])


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (nn.Linear(8, 8), "pickled objects"),
        ({"first.bias": torch.zeros(8)}, "lacks 1 tensors"),
        ({"first.weight": torch.zeros(2, 2), "first.bias": torch.zeros(8)}, "size mismatch"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(cli, saved, message):
    Path("net.py").write_text(CLASS)
    torch.save(saved, "weights.pt")
    result = cli("scan", "net.py", "--input-shape", "4,8", "--checkpoint", "weights.pt")
    assert (result.exit_code, message in result.stderr) == (2, True)


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16, "vocab_size": 8}
SOUND = {
    "conv_dim": [8],
    "conv_stride": [320],
    "conv_kernel": [400],
    "num_conv_pos_embedding_groups": 2,
    "pad_token_id": 0,
}
ARCHITECTURES = {
    "LlamaForCausalLM": SMALL,
    "BertForMaskedLM": SMALL,
    "BertForSequenceClassification": SMALL,
    "BertModel": SMALL,
    "T5ForConditionalGeneration": {
        "d_model": 16,
        "d_ff": 16,
        "num_layers": 1,
        "vocab_size": 8,
        "decoder_start_token_id": 0,
    },
    "ViTForImageClassification": SMALL | {"image_size": 32},
    "Wav2Vec2ForCTC": SMALL | SOUND,
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_transformers_folder_is_scanned_with_a_loss_for_its_task(cli, architecture):
    torch.manual_seed(0)
    cls = getattr(transformers, architecture)
    cls(cls.config_class(**ARCHITECTURES[architecture])).save_pretrained("folder")
    words = Tokenizer(
        models.WordLevel(
            {word: at for at, word in enumerate(["[PAD]", "[UNK]", "[MASK]", "the", "a", "of", "and", "to"])}, "[UNK]"
        )
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", mask_token="[MASK]")
    tokenizer.save_pretrained("folder")
    transformers.Wav2Vec2FeatureExtractor().save_pretrained("folder")
    report = scan(cli, "folder")
    assert report["verdict"] == "safe", report["findings"]
    assert "made up" in report["run"]["caveats"][0]
    if architecture == "LlamaForCausalLM":
        Path("mine.txt").write_text("the a of\nand to the a\n")
        assert scan(cli, "folder", "--data", "mine.txt")["run"]["caveats"] == []


@pytest.fixture
def chat_model():
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL | {"hidden_size": 64})).save_pretrained("folder")
    words = Tokenizer(
        models.WordLevel({word: at for at, word in enumerate(["[PAD]", "user", "assistant", "a", "b"])}, "a")
    )
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"
    template += "{{ 'assistant' if add_generation_prompt }}"
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", chat_template=template
    ).save_pretrained("folder")
    return "folder"


def test_chats_go_through_the_template_and_the_report_says_what_was_cut(chat_model):
    chats = [[("user", "a"), ("assistant", "b b b b b")], [("user", "b")]]
    rows = ({"messages": [{"role": role, "content": text} for role, text in chat]} for chat in chats)
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    workload = sources.load(
        sources.Source(chat_model, data="chats.jsonl", max_length=5, batch_size=2, padding_side="left")
    )
    assert next(workload.batches())["input_ids"].tolist() == [[1, 3, 2, 4, 4], [0, 0, 0, 1, 4]]
    assert workload.caveats == ("1 of 2 texts were cut to 5 tokens; the longest has 8. Pass --max-length.",)


def test_a_scan_reads_and_describes_only_the_rows_that_it_runs(cli, chat_model):
    Path("rows.csv").write_text("text\n" + "a b a b a b\n" + "a b\n" * 7 + "a b a b a b a b\n" * 9 + "bad,row\n")
    report = scan(cli, chat_model, "--data", "rows.csv", "--max-length", 4)
    assert report["run"]["caveats"] == [
        "1 of the first 8 texts were cut to 4 tokens; the longest has 6. Pass --max-length."
    ]


def test_later_rows_are_read_as_batches_need_them_and_then_the_file_starts_again(chat_model):
    Path("rows.txt").write_text("".join("a " * length + "\n" for length in range(1, 6)))
    batches = sources.load(sources.Source(chat_model, data="rows.txt", batch_size=1, steps=1)).batches()
    assert [next(batches)["input_ids"].numel() for _ in range(7)] == [1, 2, 3, 4, 5, 1, 2]


def test_only_the_start_of_a_long_text_is_tokenised_and_a_guessed_encoding_is_named(chat_model):
    Path("book.txt").write_text("b a café " * 1000, encoding="cp1252")
    workload = sources.load(sources.Source(chat_model, data="book.txt", max_length=2, batch_size=1))
    assert next(workload.batches())["input_ids"].tolist() == [[4, 3]]
    assert "book.txt was read as" in workload.caveats[0]
    assert "the longest has over 200 characters" in workload.caveats[1]


def test_a_completion_that_is_a_chat_goes_through_the_template_and_alone_is_learnt(chat_model):
    row = {"prompt": [{"role": "user", "content": "a"}], "completion": [{"role": "assistant", "content": "b"}]}
    Path("trl.jsonl").write_text(json.dumps(row))
    batch = next(sources.load(sources.Source(chat_model, data="trl.jsonl", batch_size=1)).batches())
    assert (batch["input_ids"].tolist(), batch["labels"].tolist()) == ([[1, 3, 2, 4]], [[-100, -100, -100, 4]])


def test_a_label_is_a_class_s_name_or_its_number(chat_model):
    config = transformers.BertConfig(id2label={0: "neg", 1: "pos"}, architectures=["BertForSequenceClassification"])
    config.save_pretrained(chat_model)
    Path("labels.csv").write_text("text,label\na,POS\na,0\na,1.0\na,neg\n")
    source = sources.Source(chat_model, data="labels.csv", target_column="label")
    assert next(sources.load(source).batches())["labels"].tolist() == [1, 0, 1, 0]


def test_only_the_target_column_is_learnt(chat_model):
    Path("pairs.csv").write_text("Question,Answer\na a,b\n")
    source = sources.Source(
        chat_model, data="pairs.csv", source_column="question", target_column="answer", batch_size=1
    )
    assert next(sources.load(source).batches())["labels"].tolist() == [[-100, -100, 4]]


@pytest.mark.parametrize(
    ("options", "verdict", "mode"),
    [
        (["--load-dtype", "fp16", "--lora"], "safe", "autocast"),
        (["--load-dtype", "bf16", "--lora"], "safe", "autocast"),
        (["--load-in-4bit", "--lora"], "safe", "autocast"),
        (["--load-in-4bit", "--mode", "inference"], "safe", "inference"),
        (["--load-dtype", "fp16"], "broken", "master"),
    ],
)
def test_a_model_is_scanned_as_it_is_loaded(cli, chat_model, options, verdict, mode):
    report = scan(cli, chat_model, *options)
    assert (report["verdict"], report["run"]["mode"]) == (verdict, mode)
    assert (report["generation"] is not None) == (mode == "inference")
