"""Switches off the settings by which torch computes FP32 tensors with fewer bits."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

# The `fp32_precision` flags came with torch 2.9. The older ones are `allow_tf32` and the matmul precision.
_HAS_PRECISION_FLAGS = hasattr(torch.backends, "fp32_precision")


@contextlib.contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Make FP32 ops use full FP32 precision inside the block.

    TF32 has FP16's ten fraction bits, and cuDNN uses it by default. A CPU can be set to use bfloat16 likewise.
    """
    backends: Any = torch.backends
    newer = []
    if _HAS_PRECISION_FLAGS:
        on_gpu = [backends.cudnn, backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        newer = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn] + on_gpu * (device.type == "cuda")
    with contextlib.ExitStack() as undo:
        # Setting an older flag overwrites newer ones, so those are put back last.
        for flags in reversed(newer):
            undo.callback(_restore_precision, flags, flags.fp32_precision)
        # Reading an older flag, as `cudnn.flags()` does, raises if the newer ones disagree with it. So both are set,
        # unless the user's own settings disagree already.
        with contextlib.suppress(RuntimeError):
            if (products := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, products)
                torch.set_float32_matmul_precision("highest")
        if device.type == "cuda":
            with contextlib.suppress(RuntimeError):
                undo.enter_context(_set(backends.cudnn, "allow_tf32", False))
        for flags in newer:
            if flags.fp32_precision not in ("ieee", "none"):
                flags.fp32_precision = "ieee"
        yield


def allows_tf32() -> bool:
    """Whether a GPU may now use TF32 for FP32 products, convolutions or recurrent layers."""
    backends: Any = torch.backends
    if not _HAS_PRECISION_FLAGS:
        return bool(backends.cudnn.allow_tf32 or backends.cuda.matmul.allow_tf32)
    flags = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    return any(one.fp32_precision == "tf32" for one in flags)


def _restore_precision(flags: Any, precision: str) -> None:
    """Put a precision flag back only if it has changed, since a flag that is written stops following its parent."""
    if flags.fp32_precision != precision:
        flags.fp32_precision = precision


def tf32_products(device: torch.device, enabled: bool) -> contextlib.AbstractContextManager[None]:
    """Switch TF32 on or off for a GPU's matrix products inside the block.

    Convolutions are left alone: they use TF32 by default, so that is part of what people call FP32.
    """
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
    """Switch off any autocast that the caller has open.

    `with autocast(enabled=False)` would raise the nesting depth, and so keep stale casts in the weight cache.
    """
    with contextlib.ExitStack() as undo:
        for device in ("cpu", "cuda"):
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        yield
