"""Gives Trainer(fp16=True) its autocast on several cards.

Trainer leaves autocast to Accelerate, and never hands it a model that it has put in a DataParallel. That model then
trains in FP32, with a scaled loss.
"""

import traceback
from typing import Any
from weakref import WeakSet

from torch import nn

from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.runtime.trainer_autocast import (
    accelerates_precision,
    add_accelerates_autocast,
    has_accelerates_autocast,
)


class TrainersAutocast:
    """Adds that autocast at the model's first call. Make it before any listener that looks for Accelerate's."""

    def __init__(self, loop: Loop) -> None:
        self.has_acted, self._loop = False, loop
        self._seen: WeakSet[nn.Module] = WeakSet()
        loop.on(events.ModuleCall, self._on_call)

    def _on_call(self, call: events.ModuleCall) -> Any:
        wrapper = call.subject
        if isinstance(wrapper, nn.DataParallel) and wrapper not in self._seen:
            self._seen.add(wrapper)
            has_autocast = any(block.dtype for block in self._loop.blocks) or has_accelerates_autocast(wrapper.module)
            if not (has_autocast or has_accelerates_autocast(wrapper)) and _is_trainers(wrapper):
                self.has_acted = True
                add_accelerates_autocast(wrapper)
        return call.proceed()


def _is_trainers(model: nn.Module) -> bool:
    callers = (frame for frame, _ in traceback.walk_stack(None))
    frames = (frame for frame in callers if frame.f_globals.get("__name__") == "transformers.trainer")
    return any(frame.f_locals.get("model") is model for frame in frames) and accelerates_precision() == "fp16"
