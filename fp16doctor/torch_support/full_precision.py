"""Switches off the settings by which torch computes FP32 tensors with fewer bits."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp16doctor.torch_support.patching import wrapped


@contextlib.contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """TF32 has FP16's ten fraction bits, and cuDNN uses it by default. A CPU can be set to use bfloat16 likewise."""
    backends: Any = torch.backends
    on_gpu = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    on_cpu = (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
    with contextlib.ExitStack() as undo:
        for flags in on_gpu if device.type == "cuda" else on_cpu:
            if (before := flags.fp32_precision) not in ("ieee", "none"):
                flags.fp32_precision = "ieee"
                undo.callback(setattr, flags, "fp32_precision", before)
        yield


@contextlib.contextmanager
def autocast_left_off() -> Iterator[None]:
    """Make every `with autocast(...)` inside this do nothing."""

    def stay_off(original: Callable[..., None], *device_and_enabled: Any) -> None:
        original(*device_and_enabled[:-1], False)

    with wrapped(torch, "set_autocast_enabled", stay_off):
        yield


@contextlib.contextmanager
def outside_autocast() -> Iterator[None]:
    """Undo the caller's own autocast. A `with autocast(enabled=False)` would keep stale casts in the weight cache."""
    with contextlib.ExitStack() as undo:
        for device in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        yield
