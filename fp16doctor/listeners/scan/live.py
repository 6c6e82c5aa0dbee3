"""What the real run has shown, over the one or two stretches in which a scan traces it."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from fp16doctor.launch.script import Script
from fp16doctor.listeners.scan.steps import TapedStep
from fp16doctor.listeners.watch.runner import Watch
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.profile import Profile, Signal, Site
from fp16doctor.torch_support import frames

_FAILED_EVALUATION = {
    "what": "This line gets NaN or infinity.",
    "advice": "To have the op named, scan again with --skip just below the step that this finding gives.",
}


class LiveRecord:
    """A Watch that can be paused, and whose signals are numbered by backward pass rather than by update.

    `after_update` is called after each watched update, with whether that had a backward pass.
    """

    def __init__(self, loop: Loop, script: Script, after_update: Callable[[bool], None]) -> None:
        self._watch = Watch(loop, script, self._on_step)
        self.listener = self._watch.listener
        self._after_update, self._has_backward = after_update, False
        # The number of the first backward pass of each update that is being watched.
        self._starts = [0]
        # What was seen before the latest pause.
        self._earlier: Profile | None = None
        # Faults that were noticed while tracing was paused.
        self._untraced: list[Signal] = []
        self._is_paused = False
        loop.on(events.Backward, self._on_backward)

    def pause(self) -> None:
        self._earlier, self._is_paused = self._numbered(None), True
        self.listener.detach()

    def resume(self, number: int) -> None:
        """Trace again. `number` is that of the next backward pass."""
        self._starts, self._is_paused = [number], False
        self.listener.attach()

    def next_update_is_at(self, number: int) -> None:
        self._starts.append(number)

    def so_far(self) -> list[Signal]:
        return self.listener.seen.signals(self.listener.tracer.saw_fp16)

    def step_dropped(self) -> None:
        """Report the faults of a step that the loop skipped because a value was not finite."""
        if not self._is_paused:
            self.listener.seen.step_dropped(self.listener.tracer)

    def step_failed(self, step: TapedStep, update_line: Site) -> None:
        """Record a coarse signal for an untraced step that failed, in case its replay cannot name the cause."""
        if step.moment is not None and not math.isfinite(step.moment.total):
            self._untraced.append(
                Signal("weights-non-finite", update_line, {"cause": "step"}, "optimizer", step.number - 1)
            )
        elif not step.was_dropped and (step.scale <= 1 or not math.isfinite(step.loss)):
            site = Site(None, None, *step.tape.calls[-1].line)
            phase = "backward" if math.isfinite(step.loss) else "forward"
            self._untraced.append(Signal("non-finite", site, {}, phase, step.number))

    def has_met_non_finite(self, only_outside_models: bool = False) -> bool:
        """Whether an op has made NaN or infinity since the last loss."""
        self.listener.tracer.readings.flush()
        return any(one.site.module is None or not only_outside_models for one in self.listener.tracer.causes.signals)

    def evaluation_failed(self, line: frames.Line, number: int) -> None:
        """Record that untraced code outside the training step got NaN or infinity at `line`."""
        site = Site(None, None, *line)
        self._untraced.append(Signal("side-fault", site, _FAILED_EVALUATION | {"is_untraced": True}, step=number))

    def profile(self, crash: BaseException | None, count: int) -> Profile:
        """The Profile of the whole run. Call it once, at the end. `count` is how many steps the script has taken."""
        if self._is_paused:
            # What was seen before the pause is in `_earlier`.
            self.listener.forget()
            self._starts = [count]
        latest = self._numbered(crash)
        if self._earlier is None:
            return latest
        # Peaks and growth are taken from the latest traced stretch only.
        earlier = [one for one in self._earlier.signals if self._is_paused or one.kind not in ("peak", "growth")]
        whole = self._earlier if self._is_paused and self._earlier.run.steps else latest
        return dataclasses.replace(whole, signals=(*earlier, *self._untraced, *latest.signals))

    def _numbered(self, crash: BaseException | None) -> Profile:
        """The watch's profile, with each signal's step changed to the first backward pass of its update."""
        profile, last = self._watch.profile(crash), len(self._starts) - 1
        signals = (dataclasses.replace(one, step=self._starts[min(one.step, last)]) for one in profile.signals)
        return dataclasses.replace(profile, signals=tuple(signals))

    def _on_backward(self, call: events.Backward) -> Any:
        self._has_backward = True
        return call.proceed()

    def _on_step(self) -> None:
        had_backward, self._has_backward = self._has_backward, False
        self._after_update(had_backward)
