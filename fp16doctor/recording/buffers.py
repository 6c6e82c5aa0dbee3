"""Finds the buffers of a model that hold NaN or infinity."""

import math
from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn

from fp16doctor.records.facts import BufferName
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values


def non_finite_buffers(names: Mapping[nn.Module, str], weights: Container[Tensor] = frozenset()) -> list[BufferName]:
    """The names of the non-finite buffers, in the model's order. `weights` count as buffers too.

    -inf beside other values is a mask, and is not counted.
    """
    buffers = [
        (BufferName(name, key, bool(getattr(module, "track_running_stats", False))), buffer)
        for module, name in names.items()
        for table in (private.own_buffers(module), private.own_parameters(module))
        for key, buffer in table.items()
        if has_values(buffer) and (not isinstance(buffer, nn.Parameter) or buffer in weights)
    ]
    if not buffers:
        return []
    with private.without_modes():
        device = buffers[0][1].device
        largest = torch.stack([buffer.detach().amax().to(device, torch.float64) for _, buffer in buffers]).tolist()
    return [name for (name, _), value in zip(buffers, largest, strict=True) if not math.isfinite(value)]
