"""Keeps a script's optimizers, schedulers and scalers from acting, so that its captured steps share their weights."""

import contextlib
from typing import Any

from torch.optim import Optimizer

from fp16doctor.identity import IdentityDict
from fp16doctor.listeners.skipping import skip_steps
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.torch_support import private


class HeldWeights:
    """Until `is_on` is set it only counts `steps`: those of the busiest optimizer, skipped ones included."""

    def __init__(self, loop: Loop) -> None:
        self.is_on = False
        # Set only once training is under way, since a scheduler steps as it is made.
        self.holds_schedules = False
        self._loop = loop
        self._counts: IdentityDict[Any, int] = IdentityDict()
        for kind in (events.Scale, events.Unscale, events.ScalerStep, events.ScalerUpdate, events.ScaleRead):
            loop.on(kind, self._on_scaler)
        loop.on(events.SchedulerStep, self._on_schedule)
        skip_steps(loop, lambda _: self.is_on)
        loop.on(events.StepEnded, self._after_step)

    @property
    def steps(self) -> int:
        return max(self._counts.values(), default=0)

    def _on_schedule(self, call: events.SchedulerStep) -> None:
        if not self.holds_schedules or not private.has_stepped(call.subject):
            call.proceed()

    def _on_scaler(self, call: events.Call[Any]) -> Any:
        if isinstance(call, events.ScalerStep):
            self._count(call.argument(1, "optimizer"))
        with private.scaler_switched_off(call.subject) if self.is_on else contextlib.nullcontext():
            return call.proceed()

    def _after_step(self, step: events.StepEnded) -> None:
        if not self._loop.is_inside(events.ScalerStep):
            self._count(step.optimizer)

    def _count(self, optimizer: Optimizer) -> None:
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1
