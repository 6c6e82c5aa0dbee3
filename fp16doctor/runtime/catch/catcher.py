"""Decides, after each step, what a fault calls for."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.analysis.thresholds import NARROWEST_WINDOW
from fp16doctor.diagnosis import catch_reasons
from fp16doctor.errors import TrainingFault
from fp16doctor.formats import power_of_two_below
from fp16doctor.records.profile import Site
from fp16doctor.records.scaling import ROOM_TO_OVERFLOW
from fp16doctor.runtime.catch.faults import Evidence, Fault, from_all_ranks
from fp16doctor.runtime.catch.promotion import Promotion, candidates, is_affordable, promote
from fp16doctor.runtime.catch.replay import Replayer
from fp16doctor.runtime.catch.statistics import RunningStatistics
from fp16doctor.runtime.catch.step_analyzer import StepAnalyzer
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.scaler import Scaler

log = logging.getLogger("fp16doctor")

# Underflow and hidden overflow skip no step, so some steps are recorded: early ones, then one in a thousand.
_EARLY_PROBES = (0, 32)
_PROBE_INTERVAL = 1000
# Recording is slow, so the wait for a rare fault to come again has an end.
_LONGEST_WAIT = 500
# Healthy runs overflow too, but seldom twice within this many steps.
_RECENT = 32
# One cure can uncover the next fault in the same batch, or hand FP32 to code that cannot take it.
_MOST_ROUNDS = 64
# When every gradient is zero, nothing tells how far the scale can rise.
_LARGEST_RAISE = 2.0**12


@dataclass
class Progress:
    """What catch remembers from step to step, and saves with the scaler."""

    promotions: list[Promotion] = field(default_factory=list)
    record_until: int = 0
    bad_in_a_row: int = 0
    last_overflow: int | None = None
    # Where to put the scale back, if the overflows since turn out to have had another cause.
    scale_before: float | None = None
    starved: tuple[str, ...] = ()

    def to_stored(self) -> dict[str, Any]:
        """The keys are part of runtime state format 1, whatever the attributes are called."""
        return {
            "promotions": [{"step": one.step, "module": one.module, "reason": one.reason} for one in self.promotions],
            "record_until": self.record_until,
            "bad_in_a_row": self.bad_in_a_row,
            "last_overflow": self.last_overflow,
            "scale_before": self.scale_before,
            "starved": self.starved,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Progress":
        return cls(
            promotions=[Promotion(one["step"], one["module"], one["reason"]) for one in stored["promotions"]],
            record_until=stored["record_until"],
            bad_in_a_row=stored["bad_in_a_row"],
            last_overflow=stored["last_overflow"],
            scale_before=stored["scale_before"],
            starved=tuple(stored["starved"]),
        )


@dataclass(frozen=True)
class Policy:
    """What `apply` was asked to do about a fault."""

    action: str
    patience: int
    on_promote: Callable[[Promotion], None] | None


class Catcher:
    """The scaler's watcher."""

    def __init__(self, model: nn.Module, enforcement: Enforcement, scaler: Scaler, policy: Policy) -> None:
        self.progress = Progress()
        self._enforcement, self._scaler, self._policy = enforcement, scaler, policy
        self._statistics = RunningStatistics(model)
        self._replayer = Replayer(model, self._begin_step)
        self._analyzer = StepAnalyzer(enforcement, self._replayer)
        self._reported: set[tuple[Site, bool]] = set()
        self._begun = False
        self._device = torch.device("cpu")
        self._statistics.save()

    @property
    def replaying(self) -> bool:
        return self._replayer.retainer.paused

    def watching(self) -> Any:
        if not torch.is_grad_enabled() or torch.compiler.is_compiling():
            return contextlib.nullcontext()
        self._begin_step()
        return self._analyzer.recording() if self._records(self._scaler.steps) else contextlib.nullcontext()

    def saw_loss(self, loss: Tensor) -> None:
        self._replayer.retainer.collect()
        self._device = loss.device
        recorded = self._records(self._scaler.steps)
        self._analyzer.saw_loss(loss, self._scaler.settings.min_scale / self._scaler.get_scale() if recorded else None)

    def finish_step(self, skipped: bool) -> bool:
        step = self._scaler.steps - 1
        try:
            if skipped:
                self._statistics.restore()
                return self._after_bad_step(step, from_all_ranks(self._analyzer.evidence(skipped)))
            self.progress.bad_in_a_row = 0
            if self._records(step):
                self._after_recorded_step(step, from_all_ranks(self._analyzer.evidence(skipped)))
            return True
        finally:
            self._analyzer.forget()
            self._replayer.finish_step(self._device)
            if not self._begun:
                # Compiled code under the user's own autocast gives no sign of a step's start.
                self._statistics.save()
            self._begun = False

    def remove(self) -> None:
        self._replayer.remove()

    def state(self) -> dict[str, Any]:
        return self.progress.to_stored()

    def load(self, state: dict[str, Any]) -> None:
        self.progress = Progress.from_stored(state)

    def _begin_step(self) -> None:
        if not self._begun:
            self._begun = True
            self._statistics.save()

    def _records(self, step: int) -> bool:
        return step < self.progress.record_until or step in _EARLY_PROBES or step % _PROBE_INTERVAL == 0

    def _record_next(self, step: int, count: int) -> None:
        self.progress.record_until = max(self.progress.record_until, step + 1 + count)

    def _after_bad_step(self, step: int, evidence: Evidence) -> bool:
        progress, scale = self.progress, self._scaler.get_scale()
        if not evidence.faults and evidence.loss_finite and scale > self._scaler.settings.min_scale:
            self._after_routine_overflow(step)
            return True
        if progress.scale_before is not None and evidence.faults and self._since_recent_overflow(step):
            self._scaler.jump_to(progress.scale_before)
        progress.scale_before, progress.record_until = None, 0
        self._record_next(step, 1 if evidence.faults else _LONGEST_WAIT)
        faults = evidence.faults or [Fault(Site(), catch_reasons.for_unplaced(evidence.loss_finite), False)]
        # The first unplaced fault is usually placed, and cured, by the recording that follows.
        placing_next = not evidence.faults and not self._analyzer.has_recording and not progress.bad_in_a_row
        if not placing_next and self._handle(step, faults):
            progress.bad_in_a_row = 0
            return False
        progress.bad_in_a_row += 1
        if progress.bad_in_a_row >= self._policy.patience and self._policy.action != "warn":
            raise TrainingFault(f"{progress.bad_in_a_row} bad steps in a row, up to step {step}. {faults[0]}.")
        return False

    def _after_routine_overflow(self, step: int) -> None:
        """Only a recording can show that a lower scale really cures it, so look at the next one."""
        progress, gap = self.progress, self._since_recent_overflow(step)
        if self._analyzer.has_recording:
            progress.scale_before, progress.record_until, gap = None, 0, None
        elif gap is None or progress.scale_before is None:
            progress.scale_before = self._scaler.get_scale()
        self._record_next(step, 2 * gap if gap else 1)
        progress.last_overflow = step

    def _since_recent_overflow(self, step: int) -> int | None:
        last = self.progress.last_overflow
        return step - last if last is not None and step - last <= _RECENT else None

    def _after_recorded_step(self, step: int, evidence: Evidence) -> None:
        before, self.progress.starved = self.progress.starved, evidence.starved
        self._handle(step, evidence.faults)
        if not evidence.starved:
            return
        scale = self._scaler.get_scale()
        factor = power_of_two_below(min(evidence.room / ROOM_TO_OVERFLOW, _LARGEST_RAISE))
        higher = self._scaler.settings.clamp(scale * factor)
        if evidence.room >= NARROWEST_WINDOW and higher > scale and self._policy.action == "promote":
            log.warning("step %d: gradients flush to zero; the loss scale rises from %g to %g", step, scale, higher)
            self._scaler.jump_to(higher)
            self.progress.starved = ()
            self._record_next(step, 1)
            return
        # One batch alone may give a module next to nothing to learn.
        again = [name for name in evidence.starved if name in before]
        faults = [Fault(Site(module=name), catch_reasons.STARVED, True) for name in again]
        if self._handle(step, faults) or not before:
            self._record_next(step, 1)

    def _handle(self, step: int, faults: list[Fault]) -> bool:
        """Promote what can be cured and report the rest. Returns whether anything was promoted."""
        if not self._answer(step, faults):
            return False
        for _ in range(_MOST_ROUNDS):
            if not self._answer(step, from_all_ranks(Evidence(self._analyzer.replayed_faults())).faults):
                break
        return True

    def _answer(self, step: int, faults: list[Fault]) -> bool:
        if faults and self._policy.action == "raise":
            raise TrainingFault(f"Step {step}: {faults[0]}.")
        promoted: set[str | None] = set()
        for fault in faults:
            if fault.site.module in promoted:
                continue
            options = candidates(self._enforcement, fault) if fault.curable and self._policy.action == "promote" else []
            if options and (fault.raises or is_affordable(self._enforcement, self.progress.promotions, options[0])):
                self._promote(Promotion(step, options[0], f"{fault.site.op or 'backward'}: {fault.reason}"), fault)
                promoted |= {options[0], fault.site.module}
            elif (fault.site, fault.curable) not in self._reported:
                self._reported.add((fault.site, fault.curable))
                limit = " Half the model is FP32 already, so no more is promoted." if options else ""
                log.warning("step %d: %s.%s", step, fault, limit)
        return bool(promoted)

    def _promote(self, promotion: Promotion, fault: Fault) -> None:
        promote(self._enforcement, promotion)
        self.progress.promotions.append(promotion)
        log.warning("step %d: %s now runs in FP32. %s.", promotion.step, Site(module=promotion.module), fault)
        if self._policy.on_promote is not None:
            self._policy.on_promote(promotion)
