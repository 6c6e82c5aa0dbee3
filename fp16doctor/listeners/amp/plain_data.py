"""Keeps the added autocast away from work that has nothing to do with a model.

The added block stays open after a model's call, since a loss may follow. So may anything else: after a check of the
model's output shape, a script may go on to whiten its data set.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import HALF_DTYPES


class PlainDataInFp32(TorchFunctionMode):
    """While switched on, runs an op inside `outside()` if none of its tensors is 16-bit or needs a gradient."""

    def __init__(self, outside: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._outside, self._is_closed = outside, False

    def switch(self, is_on: bool) -> None:
        """Enter or leave the mode. Unlike a `with` block, this may cross the script's own blocks."""
        private.place_mode(self, is_on and not self._is_closed)

    def close(self) -> None:
        """Switch it off for good."""
        self._is_closed = True
        self.switch(False)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling() or not _is_plain_data([*args, *(kwargs or {}).values()]):
            return func(*args, **kwargs or {})
        with self._outside():
            return func(*args, **kwargs or {})


def _is_plain_data(values: list[Any]) -> bool:
    # A list is judged by its first item, since that of `torch.tensor` may hold millions of numbers.
    lists = [one for one in values if isinstance(one, (list, tuple)) and one and isinstance(one[0], Tensor)]
    tensors = [one for items in (values, *lists) for one in items if isinstance(one, Tensor)]
    with private.without_modes():
        return bool(tensors) and not any(one.requires_grad or one.dtype in HALF_DTYPES for one in tensors)
