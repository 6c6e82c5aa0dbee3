"""sentence-transformers, whose loss holds the model. With --overflow, the second layer's output.dense overflows."""

import sys

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from tiny_language import SETTINGS, phrase, print_losses, tokenizer
from transformers import BertConfig, BertModel

torch.manual_seed(0)
bert = BertModel(
    BertConfig(vocab_size=16, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
)
if "--overflow" in sys.argv:
    bert.encoder.layer[1].intermediate.dense.weight.data *= 1e3
    bert.encoder.layer[1].output.dense.weight.data *= 1e4
bert.save_pretrained("bert")
tokenizer().save_pretrained("bert")

model = SentenceTransformer("bert")
rows = [{"anchor": phrase(start, 4), "positive": phrase(start + 1, 5)} for start in range(32)]
trainer = SentenceTransformerTrainer(
    model,
    args=SentenceTransformerTrainingArguments(**SETTINGS, learning_rate=1e-3),
    train_dataset=Dataset.from_list(rows),
    loss=MultipleNegativesRankingLoss(model),
)
trainer.train()
print_losses(trainer)
