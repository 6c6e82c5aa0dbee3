"""Separates tensor hooks that change a gradient, which a replay needs, from those that only observe it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp16doctor.torch_support import private


class TapedHook:
    """Wraps a tensor hook in the real run, so that replays register it only if it changes the gradient.

    An observing hook is unsafe to replay: it may log, or assert that the trainer's own `backward` is running.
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
        """Register the hook on a replay's tensor, unless it is known to leave the gradient unchanged."""
        if self._has_changed or not self._has_run:
            tensor.register_hook(self._hook)
