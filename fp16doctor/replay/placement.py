"""Chooses the device for a model and its batches. What the user has placed stays where it is."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.errors import InputError
from fp16doctor.runtime.hardware import missing_kernels
from fp16doctor.torch_support.trees import tensors_in

# A batch has few tensors that could be lengths, and each choice costs a forward pass to try.
_MOST_TRIES = 16


def choose_device(name: str | None) -> torch.device:
    """The device of this name, or the GPU if there is one. Raises InputError if it cannot be used."""
    name = (name or ("cuda" if torch.cuda.is_available() else "cpu")).lower()
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"The device is {name!r}, but must be cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name!r} here. On cpu, CUDA's numerics are emulated.")
    if kind == "cuda" and (problem := missing_kernels(torch.device(name))):
        raise InputError(f"{problem} Or use --device cpu, where CUDA's numerics are emulated.")
    return torch.device(name)


def place(model: nn.Module, wanted: torch.device) -> torch.device:
    """Move the model, unless it is on such a device already or spread over several. Gives the device for batches."""
    devices = list(dict.fromkeys(weight.device for weight in model.parameters()))
    fitting = [device for device in devices if device.type == wanted.type and wanted.index in (None, device.index)]
    is_spread = any(len(set(getattr(part, "hf_device_map", {}).values())) > 1 for part in model.modules())
    if fitting or is_spread:
        return next(iter(fitting), wanted)
    model.to(wanted)
    return wanted


def choices_to_leave(batch: Any) -> Iterator[frozenset[int]]:
    """Which of a batch's tensors to try leaving on the CPU, by position: none, then possible lengths, then all."""
    tensors = list(tensors_in(batch))
    lengths = [position for position, tensor in enumerate(tensors) if _may_be_lengths(tensor)]
    subsets = (subset for size in range(len(lengths) + 1) for subset in itertools.combinations(lengths, size))
    yield from map(frozenset, itertools.islice(subsets, _MOST_TRIES))
    yield frozenset(range(len(tensors)))


def _may_be_lengths(tensor: Tensor) -> bool:
    return tensor.dim() <= 1 and not tensor.is_floating_point()
