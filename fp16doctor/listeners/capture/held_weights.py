"""Keeps a script's optimizers, schedulers and scalers from acting, so that its captured steps share their weights."""

import contextlib
from typing import Any

from fp16doctor.listeners.skipping import skip_steps
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.torch_support import private


class HeldWeights:
    """While `is_on`, optimizers update nothing and GradScalers act as if disabled."""

    def __init__(self, loop: Loop) -> None:
        self.is_on = False
        # Whether schedulers are held too. Set once training has begun, since a scheduler's constructor calls `step`.
        self.holds_schedules = False
        for kind in (events.Scale, events.Unscale, events.ScalerStep, events.ScalerUpdate, events.ScaleRead):
            loop.on(kind, self._on_scaler)
        loop.on(events.SchedulerStep, self._on_schedule)
        skip_steps(loop, lambda _: self.is_on)

    def _on_schedule(self, call: events.SchedulerStep) -> None:
        if not self.holds_schedules or not private.has_stepped(call.subject):
            call.proceed()

    def _on_scaler(self, call: events.Call[Any]) -> Any:
        with private.scaler_switched_off(call.subject) if self.is_on else contextlib.nullcontext():
            return call.proceed()
