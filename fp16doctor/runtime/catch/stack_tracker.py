"""Finds the running module on the Python stack, so that a live run needs no hook."""

import sys
from collections.abc import Callable
from types import FrameType

from torch import nn

from fp16doctor.identity import IdentityDict
from fp16doctor.recording.tracker import ModuleTracker

# Stands for code that this model's map cannot govern. No module has such a name.
ELSEWHERE = ".elsewhere"


class StackTracker(ModuleTracker):
    """`is_anothers` says whether a module belongs to another model with a map of its own."""

    def __init__(self, names: IdentityDict[nn.Module, str], is_anothers: Callable[[nn.Module], bool]) -> None:
        super().__init__(names)
        # Whether compiled code is being run eagerly. If not, its modules leave no frames.
        self.sees_compiled = False
        self._is_anothers = is_anothers

    @property
    def current(self) -> str | None:
        frame: FrameType | None = sys._getframe(1)
        found = None
        while frame is not None:
            if frame.f_code.co_name == "compile_wrapper" and not self.sees_compiled:
                return ELSEWHERE
            if frame.f_code.co_name == "_call_impl" and found is None:
                module = frame.f_locals["self"]
                found = self.names.get(module, ELSEWHERE if self._is_anothers(module) else None)
            frame = frame.f_back
        return found
