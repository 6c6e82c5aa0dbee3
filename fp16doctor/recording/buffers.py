"""Which of a model's buffers hold NaN or infinity."""

import math
from collections.abc import Mapping

import torch
from torch import nn

from fp16doctor.records.facts import BufferName
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values


def non_finite_buffers(names: Mapping[nn.Module, str]) -> list[BufferName]:
    """In the model's order. Beside other values -inf is a mask, and does not count."""
    buffers = [
        (BufferName(name, key, bool(getattr(module, "track_running_stats", False))), buffer)
        for module, name in names.items()
        for key, buffer in private.own_buffers(module).items()
        if has_values(buffer)
    ]
    if not buffers:
        return []
    with private.without_modes():
        device = buffers[0][1].device
        largest = torch.stack([buffer.detach().amax().to(device, torch.float64) for _, buffer in buffers]).tolist()
    return [name for (name, _), value in zip(buffers, largest, strict=True) if not math.isfinite(value)]
