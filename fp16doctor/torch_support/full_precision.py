"""Switches off the settings by which torch computes FP32 tensors with fewer bits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# They came with torch 2.9.
_HAS_PRECISION_FLAGS = hasattr(torch.backends, "fp32_precision")


@contextlib.contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """TF32 has FP16's ten fraction bits, and cuDNN uses it by default. A CPU can be set to use bfloat16 likewise."""
    backends: Any = torch.backends
    with contextlib.ExitStack() as undo:
        if not _HAS_PRECISION_FLAGS:
            for flags in (backends.cuda.matmul, backends.cudnn):
                undo.enter_context(_set(flags, "allow_tf32", False))
        else:
            on_gpu = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
            for flags in (
                on_gpu if device.type == "cuda" else (backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn)
            ):
                if flags.fp32_precision not in ("ieee", "none"):
                    undo.enter_context(_set(flags, "fp32_precision", "ieee"))
        yield


def tf32_products(device: torch.device, enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Only for matrix products. Convolutions use TF32 by default, so that is part of what people call FP32."""
    if device.type != "cuda":
        return contextlib.nullcontext()
    # Once anyone has set the newer flag, reading the older one raises.
    name, value = ("fp32_precision", "tf32" if enabled else "ieee") if _HAS_PRECISION_FLAGS else ("allow_tf32", enabled)
    return _set(torch.backends.cuda.matmul, name, value)


@contextlib.contextmanager
def _set(flags: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(flags, name)
    setattr(flags, name, value)
    try:
        yield
    finally:
        setattr(flags, name, before)


@contextlib.contextmanager
def outside_autocast() -> Iterator[None]:
    """Undo the caller's own autocast. A `with autocast(enabled=False)` would keep stale casts in the weight cache."""
    with contextlib.ExitStack() as undo:
        for device in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        yield
