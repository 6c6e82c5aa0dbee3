"""Tracks the script's models as they are first called, under the names that a map gives them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.identity import IdentitySet
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.runtime.names import first_names, names_for
from fp16doctor.torch_support.wrappers import without_wrappers


class WatchedModels:
    """Registers each model's modules with `tracker` at its first call.

    Every tracked name starts with its model's prefix, since another model may be called later. Models are held
    weakly, so that a long run frees each fold's.
    """

    def __init__(self, loop: Loop) -> None:
        self.tracker = ModuleTracker(WeakIdKeyDictionary())
        self.calls = 0
        self._loop = loop
        self._all = WeakIdKeyDictionary()
        self._kept, self._is_keeping = IdentitySet[nn.Module](), False
        # The prefixes of the models that have a part in the step. A copy for evaluation has none.
        self._in_step: set[str] = set()
        self._has_trained = False
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.Backward, self._on_backward)

    @contextlib.contextmanager
    def kept_alive(self) -> Iterator[None]:
        """Keep the models that are called in this block for the report, which may come after the script drops them."""
        self._is_keeping = True
        try:
            yield
        finally:
            self._is_keeping = False

    def weights(self) -> list[Tensor]:
        return list(dict.fromkeys(weight for model in self._all for weight in model.parameters()))

    def name_in_map(self, name: str) -> str:
        """A tracked name as a map spells it: without the prefix, if its model is the only one in the step."""
        prefix, _, bare = name.partition(".")
        return bare if self._in_step == {prefix} else name

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is not None:
            self.calls += 1
            prefix = self._loop.models.prefix_of(call.model)
            if torch.is_grad_enabled() or not self._has_trained:
                self._in_step.add(prefix)
            if self._is_keeping:
                self._kept.add(call.model)
            if without_wrappers(call.subject) not in self.tracker.names:
                self._all[call.model] = None
                for module, name in first_names(names_for(call.model, {})).items():
                    self.tracker.names.setdefault(module, ".".join(filter(None, (prefix, name))))
        return call.proceed()

    def _on_backward(self, call: events.Backward) -> Any:
        self._has_trained = True
        return call.proceed()
