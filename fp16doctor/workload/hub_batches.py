"""Batches for each Transformers task."""

import functools
import itertools
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from typing import Any

from fp16doctor.errors import InputError
from fp16doctor.workload import synthetic
from fp16doctor.workload.examples import Example, guesses, read_examples
from fp16doctor.workload.hub_options import HubOptions
from fp16doctor.workload.text_batches import Batch, Batches, TextBatches, class_labels


def for_task(task: str, name: str, config: Any, options: HubOptions) -> tuple[Batches, tuple[str, ...]]:
    """The batches for a task, and caveats that say what in them is made up or cut."""
    sample = resources.files(__package__).joinpath("sample.txt").read_text(encoding="utf-8").splitlines()
    if task in ("image-classification", "audio-classification", "ctc", "speech-to-text"):
        if options.data:
            raise InputError("--data takes text, and this model reads images or sound. Write a model file for those.")
        batches = _images(config) if task == "image-classification" else _speech(task, name, config, sample)
        sized = functools.partial(batches, batch_size=options.batch_size) if options.batch_size else batches
        return sized, (
            "The images and their labels are made up."
            if task == "image-classification"
            else "The sound and its labels are made up.",
        )
    if not options.data:
        texts = TextBatches(task, name, config, lambda count: [Example(line) for line in sample[:count]], options)
        return texts, ("The text is made up: a small built-in sample. Pass your own with --data.", *texts.caveats)
    read = functools.partial(read_examples, Path(options.data), options.source_column, options.target_column)
    texts = TextBatches(task, name, config, read, options)
    return texts, guesses(Path(options.data)) + texts.caveats


def _images(config: Any) -> Batches:
    side = getattr(config, "image_size", None)
    size = tuple(side) if isinstance(side, (list, tuple)) else (side or 224,) * 2

    def batches(batch_size: int = 4) -> Iterator[Batch]:
        while True:
            pixels = synthetic.images(batch_size, getattr(config, "num_channels", 3), size)
            yield {"pixel_values": pixels, "labels": class_labels(config, batch_size)}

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
                yield batch | {"labels": class_labels(config, batch_size)}
            else:
                words = " ".join(text.split()[:5])
                words = words.upper() if task == "ctc" and "e" not in tokenizer.get_vocab() else words
                yield batch | {"labels": tokenizer([words] * batch_size, return_tensors="pt").input_ids}

    return batches
