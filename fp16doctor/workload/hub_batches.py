"""Batches for each Transformers task."""

import csv
import io
import itertools
import json
from collections.abc import Callable, Iterator
from importlib import resources
from pathlib import Path
from typing import Any

import torch

from fp16doctor.errors import InputError
from fp16doctor.workload import synthetic

Batch = dict[str, Any]
Batches = Callable[..., Iterator[Batch]]

_TEXTS_A_BATCH = 4
_MOST_TOKENS = 128
# Far more than a scan reads, so a large corpus is never loaded whole.
_MOST_LINES = 10_000
_IGNORED = -100


def read_texts(path: Path) -> list[str]:
    """One example a line. Of a JSON Lines or CSV file, the `text` field."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = [line for line in itertools.islice(file, _MOST_LINES) if line.strip()]
        if path.suffix.lower() in (".csv", ".tsv"):
            rows = csv.DictReader(io.StringIO("".join(lines)), delimiter="," if path.suffix.lower() == ".csv" else "\t")
            lines = [row["text"] or "" for row in rows]
        elif path.suffix.lower() in (".jsonl", ".json"):
            lines = [str(json.loads(line)["text"]) for line in lines]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (KeyError, TypeError, json.JSONDecodeError, csv.Error):
        raise InputError(f'{path} needs one record a line, each with a "text" field.') from None
    if not (texts := [line.strip() for line in lines if line.strip()]):
        raise InputError(f"{path} holds no text.")
    return texts


def for_task(task: str, name: str, config: Any, texts: list[str] | None) -> tuple[Batches, tuple[str, ...]]:
    """The batches, and what in them is made up."""
    sample = resources.files(__package__).joinpath("sample.txt").read_text(encoding="utf-8").splitlines()
    if task in ("image-classification", "audio-classification", "ctc", "speech-to-text"):
        if texts:
            raise InputError("--data takes text, and this model reads images or sound. Write a model file for those.")
        if task == "image-classification":
            return _images(config), ("The images and their labels are made up.",)
        return _speech(task, name, config, sample), ("The sound and its labels are made up.",)
    caveats = () if texts else ("The text is made up: a small built-in sample. Pass your own with --data.",)
    labels = ("The labels are made up.",) if task.endswith("classification") else ()
    targets = ("The targets are made up: the second half of each text.",) if task == "seq2seq" else ()
    return _text(task, name, config, texts or sample), caveats + labels + targets


def _text(task: str, name: str, config: Any, texts: list[str]) -> Batches:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
    longest = min(_MOST_TOKENS, getattr(config, "max_position_embeddings", None) or _MOST_TOKENS)

    def encode(lines: list[str]) -> Batch:
        encoded = tokenizer(lines, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        return {key: encoded[key] for key in ("input_ids", "attention_mask")}

    def batches(batch_size: int = _TEXTS_A_BATCH) -> Iterator[Batch]:
        endless = itertools.cycle(texts)
        while lines := list(itertools.islice(endless, batch_size)):
            if task == "seq2seq":
                targets = encode([line[len(line) // 2 :] for line in lines])
                yield encode([line[: len(line) // 2 + 1] for line in lines]) | {"labels": _own_tokens(targets)}
            else:
                yield _labelled(task, encode(lines), config, tokenizer.mask_token_id)

    return batches


def _own_tokens(batch: Batch) -> Any:
    return batch["input_ids"].masked_fill(batch["attention_mask"] == 0, _IGNORED)


def _labelled(task: str, batch: Batch, config: Any, mask_token: int | None) -> Batch:
    tokens = batch["input_ids"]
    if task == "classification":
        return batch | {"labels": _class_labels(config, len(tokens))}
    if task == "token-classification":
        return batch | {"labels": torch.randint(config.num_labels, tokens.shape)}
    if task == "masked" and mask_token is not None:
        hidden = (torch.rand(tokens.shape) < 0.15) & (batch["attention_mask"] == 1)
        # With nothing hidden the loss would be 0 / 0.
        hidden[:, 1] = True
        return batch | {
            "input_ids": tokens.masked_fill(hidden, mask_token),
            "labels": tokens.masked_fill(~hidden, _IGNORED),
        }
    return batch | {"labels": _own_tokens(batch)}


def _class_labels(config: Any, count: int) -> torch.Tensor:
    if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
        return torch.rand(count, config.num_labels).round()
    return torch.randint(config.num_labels, (count,))


def _images(config: Any) -> Batches:
    side = getattr(config, "image_size", None)
    size = tuple(side) if isinstance(side, (list, tuple)) else (side or 224,) * 2

    def batches(batch_size: int = 4) -> Iterator[Batch]:
        while True:
            pixels = synthetic.images(batch_size, getattr(config, "num_channels", 3), size)
            yield {"pixel_values": pixels, "labels": _class_labels(config, batch_size)}

    return batches


def _speech(task: str, name: str, config: Any, texts: list[str]) -> Batches:
    from transformers import AutoFeatureExtractor, AutoTokenizer

    extractor = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    tokenizer = None if task == "audio-classification" else AutoTokenizer.from_pretrained(name, trust_remote_code=False)

    def batches(batch_size: int = 1) -> Iterator[Batch]:
        for text in itertools.cycle(texts):
            sounds = [synthetic.voice(3.0, extractor.sampling_rate).numpy() for _ in range(batch_size)]
            batch = dict(extractor(sounds, sampling_rate=extractor.sampling_rate, return_tensors="pt"))
            if tokenizer is None:
                yield batch | {"labels": _class_labels(config, batch_size)}
            else:
                words = " ".join(text.split()[:5])
                words = words.upper() if task == "ctc" and "e" not in tokenizer.get_vocab() else words
                yield batch | {"labels": tokenizer([words] * batch_size, return_tensors="pt").input_ids}

    return batches
