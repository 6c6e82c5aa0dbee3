"""Counts a loop's optimizer steps."""

from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop


class StepCounter:
    """Counts each optimizer's steps, including those that a GradScaler skipped. `steps` is the highest count."""

    def __init__(self, loop: Loop) -> None:
        self.steps, self._loop, self._counts = 0, loop, WeakIdKeyDictionary()
        loop.on(events.ScalerStep, self._on_scaler_step)
        loop.on(events.StepEnded, self._after_step)

    def _on_scaler_step(self, call: events.ScalerStep) -> Any:
        self._count(call.argument(1, "optimizer"))
        return call.proceed()

    def _after_step(self, step: events.StepEnded) -> None:
        if not self._loop.is_inside(events.ScalerStep):
            self._count(step.optimizer)

    def _count(self, optimizer: Any) -> None:
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
        self.steps = max(self.steps, self._counts[optimizer])
