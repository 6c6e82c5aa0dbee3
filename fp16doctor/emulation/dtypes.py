"""Which 16-bit dtypes get CUDA's behaviour: FP16 always, and bfloat16 only while someone asks about it."""

import contextlib
from collections.abc import Iterator

import torch

_asked_for = [torch.float16]


def is_emulated(dtype: torch.dtype) -> bool:
    """Whether ops in this dtype should now behave as CUDA's do."""
    return dtype in _asked_for


@contextlib.contextmanager
def also_emulating(dtype: torch.dtype) -> Iterator[None]:
    """Emulate this dtype too, inside the block."""
    _asked_for.append(dtype)
    try:
        yield
    finally:
        _asked_for.remove(dtype)
