"""Finds the running module on the Python stack, so that a live run needs no hook."""

import sys
from collections.abc import Callable
from types import FrameType

from torch import nn

from fp16doctor.identity import IdentityDict
from fp16doctor.recording.tracker import ModuleTracker

# Stands for code that this model's map cannot govern. No module has such a name.
ELSEWHERE = ".elsewhere"

NameOfStranger = Callable[[nn.Module], str | None]


class StackTracker(ModuleTracker):
    """`name_of_stranger` is asked about a module that is not in `names`. None makes it part of its caller."""

    def __init__(self, names: IdentityDict[nn.Module, str], name_of_stranger: NameOfStranger) -> None:
        super().__init__(names)
        # Whether compiled code is being run eagerly. If not, its modules leave no frames.
        self.sees_compiled = False
        self._name_of_stranger = name_of_stranger

    @property
    def current(self) -> str | None:
        """The name of the innermost running module, or None for the loss code."""
        frame: FrameType | None = sys._getframe(1)
        found = None
        while frame is not None:
            if frame.f_code.co_name == "compile_wrapper" and not self.sees_compiled:
                return ELSEWHERE
            if frame.f_code.co_name == "_call_impl" and found is None:
                module = frame.f_locals["self"]
                found = self.names[module] if module in self.names else self._name_of_stranger(module)
            frame = frame.f_back
        return found
