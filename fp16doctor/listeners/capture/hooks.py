"""Tells the gradient hooks that are a part of a step's arithmetic from those that only look."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp16doctor.torch_support import private


class TapedHook:
    """Stands in for a tensor's hook in the real run, and has replays register it only if it changes the gradient.

    One that only looks may log, or check that the trainer's own `backward` is running, which in a replay it is not.
    """

    def __init__(self, hook: Callable[[Tensor], Any]) -> None:
        self._hook = hook
        self._has_run = self._has_changed = False

    def __call__(self, gradient: Tensor) -> Any:
        version = private.version(gradient)
        result = self._hook(gradient)
        self._has_run = True
        self._has_changed |= result is not None or private.version(gradient) != version
        return result

    def register_again(self, tensor: Tensor) -> None:
        """Register the hook on a replay's tensor, unless it is known only to look."""
        if self._has_changed or not self._has_run:
            tensor.register_hook(self._hook)
