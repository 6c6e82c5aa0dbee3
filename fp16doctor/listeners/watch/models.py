"""Finds the script's models as they are first called."""

from typing import Any

from torch import Tensor, nn

from fp16doctor.identity import IdentityDict
from fp16doctor.loop.models import owner_of
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.runtime.names import first_names, names_for
from fp16doctor.torch_support.wrappers import without_wrappers


class DiscoveringTracker(ModuleTracker):
    """A ModuleTracker that starts with no names, and adopts each model that the script calls."""

    def __init__(self) -> None:
        super().__init__(IdentityDict())
        self.roots: list[nn.Module] = []
        self.outermost_calls = 0

    def enter(self, module: nn.Module, args: Any) -> None:
        if self.current is None:
            has_weights = next(module.parameters(), None) is not None
            if has_weights and without_wrappers(module) not in self.names and (root := owner_of(module)) is not None:
                self._adopt(root)
            self.outermost_calls += module in self.names
        super().enter(module, args)

    def weights(self) -> list[Tensor]:
        return list(dict.fromkeys(weight for root in self.roots for weight in root.parameters()))

    def _adopt(self, root: nn.Module) -> None:
        if not any(root is known for known in self.roots):
            self.roots.append(root)
        number = next(number for number, known in enumerate(self.roots, start=1) if known is root)
        # A second model, such as a discriminator, goes under its class's name.
        prefix = f"{type(root).__name__}#{number}" if number > 1 else ""
        for module, name in first_names(names_for(root, {})).items():
            self.names.setdefault(module, ".".join(filter(None, (prefix, name))))
