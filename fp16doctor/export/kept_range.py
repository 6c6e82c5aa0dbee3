"""Keeps a script's own `.half()` from destroying the weights that `export` is there to bring into range."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp16doctor.formats import FP16
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values


def keep_range(loop: Loop) -> None:
    """Make casts to FP16 skip tensors outside its range. The rest are still cast, so that the model fits in memory."""

    def on_conversion(call: events.Conversion) -> Any:
        # Wrap only once: `Module._apply` passes the same function on to the children.
        if len(call.args) > 1 and getattr(call.args[1], "func", None) is not _unless_lost:
            call.args = (call.subject, functools.partial(_unless_lost, call.args[1]), *call.args[2:])
        return call.proceed()

    loop.on(events.Conversion, on_conversion)


def _unless_lost(convert: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    converted = convert(tensor)
    if not has_values(tensor) or converted.dtype != torch.float16 or tensor.dtype == torch.float16:
        return converted
    with private.without_modes():
        peak = torch.stack(torch.aminmax(tensor.detach())).abs().max().item()
    return tensor.to(converted.device) if peak > FP16.largest or 0 < peak < FP16.smallest_normal else converted
