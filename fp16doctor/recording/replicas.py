"""Lets a recorder follow DataParallel, whose replicas are new modules that run on threads of their own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from fp16doctor.loop import points

_ORIGINAL = "_fp16doctor_original"


@contextlib.contextmanager
def in_turn() -> Iterator[None]:
    """Run the replicas one after another on the calling thread, each on its own card with its share of the batch."""
    with points.PARALLEL_APPLY.around(_apply_in_turn), points.REPLICATE.around(_replicate):
        yield


def original_of(module: nn.Module) -> nn.Module:
    """The module that this is a replica of, or else the module itself."""
    original: nn.Module = vars(module).get(_ORIGINAL, module)
    return original


def _replicate(stock: Callable[[nn.Module], nn.Module], module: nn.Module) -> nn.Module:
    replica = stock(module)
    vars(replica)[_ORIGINAL] = original_of(module)
    return replica


def _apply_in_turn(_: Any, replicas: Sequence[nn.Module], inputs: Any, keywords: Any, devices: Any) -> list[Any]:
    outputs = []
    for replica, given, named, device in zip(replicas, inputs, keywords, devices, strict=True):
        with torch.cuda.device(device):
            outputs.append(replica(*(given if isinstance(given, (list, tuple)) else [given]), **named))
    return outputs
