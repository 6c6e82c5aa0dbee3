"""Finds the script's models as they are first called."""

import sys
from typing import Any

from torch import nn

from fp16doctor.identity import IdentityDict
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.runtime.names import first_names, names_for, without_wrappers


class DiscoveringTracker(ModuleTracker):
    """A ModuleTracker that starts with no names, and adopts each model that the script calls."""

    def __init__(self) -> None:
        super().__init__(IdentityDict())
        self.roots: list[nn.Module] = []

    def enter(self, module: nn.Module, args: Any) -> None:
        if module not in self.names and self.current is None and next(module.parameters(), None) is not None:
            self._adopt(_owner(module))
        super().enter(module, args)

    def _adopt(self, root: nn.Module) -> None:
        root = without_wrappers(root)
        if root in self.names:
            return
        # A second model, such as a discriminator, goes under its class's name.
        prefix = f"{type(root).__name__}#{len(self.roots) + 1}" if self.roots else ""
        self.roots.append(root)
        for module, name in first_names(names_for(root, {})).items():
            self.names.setdefault(module, ".".join(filter(None, (prefix, name))))


def _owner(module: nn.Module) -> nn.Module:
    """The outermost module whose method is calling this one, as a `training_step` does, or else the module itself."""
    frame, owner = sys._getframe(1), module
    while frame.f_back is not None:
        frame = frame.f_back
        caller = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(caller, nn.Module) and any(each is module for each in caller.modules()):
            owner = caller
    return owner
