"""Names the torch function that the user's code called, which the ops that it turns into do not say."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fp16doctor.torch_support import frames

_CASTING_METHODS = frozenset({"half", "to", "type", "type_as"})


class CallTracker(TorchFunctionMode):
    """Keeps the name of the outermost running torch function in `function`, which stays set if that raises."""

    def __init__(self) -> None:
        self.function: str | None = None
        # Autocast's casts happen inside other functions, and a precision map's are not made from the user's file.
        self.is_users_cast = False
        # Whether the latest function was called in an enabled autocast block. Inside an op, torch always says no.
        self.under_autocast: bool | None = None

    @property
    def is_scaling(self) -> bool:
        """Whether the running function multiplies or divides."""
        return "mul" in str(self.function).replace("matmul", "") or "div" in str(self.function)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.function = getattr(func, "__name__", None)
        self.is_users_cast = self.function in _CASTING_METHODS and frames.is_users(sys._getframe(1))
        self.under_autocast = torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")
        result = func(*args, **(kwargs or {}))
        self.function, self.is_users_cast = None, False
        return result
