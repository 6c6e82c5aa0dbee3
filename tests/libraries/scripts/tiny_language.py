"""What the TRL scripts share. With --overflow, the second layer's down_proj overflows FP16."""

import sys

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

WORDS = list("abcdefghijklm")
SETTINGS = {
    "output_dir": "out",
    "fp16": True,
    "bf16": False,
    "max_steps": 8,
    "per_device_train_batch_size": 4,
    "logging_steps": 1,
    "logging_nan_inf_filter": False,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def phrase(start, length, stride=1):
    return " ".join(WORDS[(start + stride * at) % len(WORDS)] for at in range(length))


def tokenizer():
    vocabulary = {word: index for index, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    model = LlamaForCausalLM(LlamaConfig(**sizes, **tokens, num_hidden_layers=2))
    if "--overflow" in sys.argv:
        mlp = model.model.layers[1].mlp
        mlp.up_proj.weight.data *= 1e4
        mlp.down_proj.weight.data *= 3e4
    return model


def print_losses(trainer):
    print("losses", *(row["loss"] for row in trainer.state.log_history if "loss" in row))
