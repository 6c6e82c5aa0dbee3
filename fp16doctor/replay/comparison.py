"""Compares FP16 runs under one precision map with the FP32 run, and finds the cause of each difference."""

import dataclasses
import math
from typing import NamedTuple

from fp16doctor.analysis import loss_scale, underflow
from fp16doctor.analysis.errors_from_fp32 import Deviation, worst_by_module
from fp16doctor.analysis.non_finite import hidden_overflows
from fp16doctor.analysis.peak_history import PeakHistory
from fp16doctor.analysis.repeats import FirstSightings
from fp16doctor.analysis.thresholds import RUINOUS_ERROR
from fp16doctor.formats import HALF, power_of_two_below
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Generation, Signal, Site
from fp16doctor.records.scaling import DEFAULT_SCALE, ScaleWindow
from fp16doctor.replay import tracing
from fp16doctor.replay.bisector import RoundingBisector
from fp16doctor.replay.error_tally import ErrorTally, FiniteRun
from fp16doctor.replay.half_runs import HalfRun, HalfRunner
from fp16doctor.replay.reference import Reference
from fp16doctor.replay.scale_check import ignored_scale
from fp16doctor.replay.scale_window import find_window
from fp16doctor.replay.stale_casts import stale_cast
from fp16doctor.replay.step import StepSnapshot

# Each batch starts at a scale that this many before it allowed, so it seldom has to be run twice.
_RECENT_BATCHES = 8
# Any healthy backward pass is finite at this scale, so the op that overflows there is the one to name.
_MODEST_SCALE = 4.0


class Conclusion(NamedTuple):
    """The signals from all the batches, and the loss scales that work. `window` is None if a fault leaves none."""

    signals: list[Signal]
    window: ScaleWindow | None


class PrecisionComparison:
    """Collects one map's faults and errors. Call `examine` with each FP32 snapshot, and then `conclude`.

    `start` is where the scaler starts, and the scale that gradients are judged at unless they overflow there.
    """

    def __init__(self, reference: Reference, precision_map: PrecisionMap, start: float = DEFAULT_SCALE) -> None:
        start = start if precision_map.scales_loss else 1.0
        self.reference, self.map, self.start = reference, precision_map, start
        self.generations: list[Generation] = []
        self.half_runner = HalfRunner(reference.runner, precision_map)
        self.tally = ErrorTally(reference, self.half_runner, start)
        self.history = PeakHistory()
        # For each finite batch, the largest scale that would not overflow.
        self.ceilings: list[float] = []
        self._runner = reference.runner
        self._faults, self._harmless = FirstSightings(), FirstSightings()
        self._latest: FiniteRun | None = None
        self._first_to_fail: StepSnapshot | None = None
        self._last_seen: StepSnapshot | None = None
        # Whether the latest batch lost its loss to an overflow.
        self._expects_overflow = False

    @property
    def faults(self) -> list[Signal]:
        """The faults that one batch is enough to show. Wrong gradients are judged over all batches, in `tally`."""
        return self._faults.signals

    @property
    def batch_at_fault(self) -> StepSnapshot | None:
        """The first batch with a fault, or else the one whose results were furthest off, or else the last."""
        return self._first_to_fail or (self.tally.worst and self.tally.worst.snapshot) or self._last_seen

    def examine(self, snapshot: StepSnapshot) -> None:
        """Run the snapshot's batch in FP16, and note its faults and its errors."""
        with self.reference.at(snapshot):
            if snapshot.finite or not self.reference.is_fp32:
                self._faults.add(self._faults_in_fp16(snapshot), snapshot.step)
            else:
                self._faults.add([tracing.fp32_fault(self._runner, snapshot)], snapshot.step)
        if self._first_to_fail is None:
            self._last_seen = snapshot
            self._first_to_fail = self.reference.keep(snapshot) if self.faults else None

    def conclude(self) -> Conclusion:
        """Explain the errors that lasted over the batches, and find the window of loss scales."""
        signals, deviations, window = self.faults, self.tally.deviations(), None
        if deviations and self.tally.worst is not None:
            signals += self._explain(self.tally.worst, deviations)
        placed = {signal.site for signal in signals}
        signals += [signal for signal in self._harmless.signals if signal.site not in placed]
        is_ruined = any(deviation.error >= RUINOUS_ERROR for deviation in deviations)
        if (
            self.map.scales_loss
            and not self.faults
            and not is_ruined
            and (typical := self.tally.worst or self._latest) is not None
        ):
            snapshot, ceiling = typical.snapshot, min(self.ceilings)
            with self.reference.at(snapshot):
                window = find_window(self.reference, self.half_runner, snapshot, typical.run, ceiling, self.start)
                signals += self._too_low_a_start(snapshot, window, deviations)
            signals.append(loss_scale.window_signal(window, self.start))
        # In inference nothing is learnt, so peaks that rise show only the order of the inputs.
        growth = self.history.growth() if self.reference.runner.has_gradients else []
        return Conclusion(signals + self.tally.flips + self.history.peaks() + growth, window)

    def _faults_in_fp16(self, snapshot: StepSnapshot) -> list[Signal]:
        """The batch's faults. A batch without any is added to the tally."""
        # After an overflow the next batch will likely need a trace too. If that shows only known ones, it is enough,
        # unless the step writes to a buffer: the trace repairs each overflow, so only a plain run would poison that.
        causes = tracing.fp16_causes(self._runner, snapshot, self.map) if self._expects_overflow else None
        if (
            causes is not None
            and self._are_known_overflows(causes.signals)
            and not snapshot.state.has_changed_tensors()
        ):
            self.history.add(snapshot.step, causes.sizes.peaks)
            return causes.signals
        run = self.half_runner.backing_off(snapshot, self._first_scale())
        forward, sizes = list[Signal](), run.sizes
        self.generations += filter(None, [run.generation])
        if run.errors is None or run.poisoned or not run.sizes.all_finite:
            causes = causes or tracing.fp16_causes(self._runner, snapshot, self.map)
            forward, sizes = causes.forward_faults(), causes.sizes
            if forward and forward[0].kind == "raises" and run.exception is None:
                # Only the trace raised, so that is the recorder's doing.
                forward = []
        self.history.add(snapshot.step, sizes.peaks)
        self._expects_overflow = not run.loss_finite and any(signal.kind == "overflow" for signal in forward)
        if run.errors is None:
            return self._why_non_finite(snapshot, run, forward) + run.poisoned
        if run.poisoned:
            return forward + run.poisoned
        self._latest = self.tally.add(snapshot, run, run.errors)
        self.ceilings.append(self._latest.run.ceiling)
        self._harmless.add(hidden_overflows(forward, 0.0), snapshot.step)
        worst = next(iter(self._latest.deviations), None)
        is_ruined = worst is not None and worst.error >= RUINOUS_ERROR
        return hidden_overflows(forward, worst.error, worst.parameter) if worst and is_ruined else []

    def _are_known_overflows(self, signals: list[Signal]) -> bool:
        """Whether there are signals, and each is an overflow that an earlier batch has shown to be a fault."""
        known = {(fault.kind, fault.site) for fault in self.faults if fault.kind == "overflow"}
        return bool(signals) and all((signal.kind, signal.site) in known for signal in signals)

    def _first_scale(self) -> float:
        """The loss scale to try first on a batch: as near `start` as is unlikely to overflow."""
        if not self.map.scales_loss:
            return self.start
        if self.ceilings:
            return min(self.start, min(self.ceilings[-_RECENT_BATCHES:]) / 2)
        # Weight gradients are usually the largest, and FP32 has just measured them.
        peak = self.reference.ranges.largest("weight_gradient")
        return min(self.start, max(power_of_two_below(HALF.largest / peak) / 2, 1.0)) if peak else self.start

    def _why_non_finite(self, snapshot: StepSnapshot, run: HalfRun, forward: list[Signal]) -> list[Signal]:
        """The causes of a non-finite run. `forward` has those that tracing the forward pass found."""
        if not forward and run.loss_finite:
            fault = tracing.fp16_causes(self._runner, snapshot, self.map, run.scale).backward_fault()
            # Such as a division by a norm that an earlier line has rounded to zero.
            return [*self._roundings_that_blow_up(snapshot), fault] if fault.kind == "non-finite" else [fault]
        if run.loss_finite:
            forward = [next(iter(hidden_overflows([signal], math.inf)), signal) for signal in forward]
        if not forward or forward[0].kind == "non-finite":
            # Such as the root of a variance that cancellation has made negative.
            forward = self._roundings_that_blow_up(snapshot) + forward
        return forward or ([] if self.faults else [Signal("non-finite")])

    def _roundings_that_blow_up(self, snapshot: StepSnapshot) -> list[Signal]:
        """The lines whose rounding alone makes FP32's results huge or non-finite. Empty after the first fault."""
        if self.faults or not snapshot.finite:
            return []
        everything = [Deviation(name, math.inf, 0.0) for name in snapshot.gradients or snapshot.outputs]
        return RoundingBisector(self._runner, snapshot, everything, math.inf).explain(self.map, None)

    def _explain(self, worst: FiniteRun, deviations: list[Deviation]) -> list[Signal]:
        """The causes of finite but wrong results: an ignored loss scale, a stale cast, a rounding or an underflow."""
        if any(signal.kind == "hidden-overflow" for signal in self.faults):
            return []
        snapshot, scale = worst.snapshot, worst.run.scale
        observed = worst.errors.typical_error([deviation.parameter for deviation in deviations])
        with self.reference.at(snapshot):
            named = (
                ignored_scale(self._runner, snapshot, min(scale, self.start), deviations[0])
                if self.map.scales_loss
                else None
            )
            named = named or stale_cast(self.half_runner, snapshot, scale, deviations[0])
            bisector = RoundingBisector(self._runner, snapshot, deviations, observed)
            signals = [named] if named else bisector.explain(self.map, scale)
            # If one op's gradient has forced the scale this low, the flushing elsewhere is only its symptom.
            if scale < 1 and all(signal.kind == "underflow" for signal in signals):
                steep = tracing.fp16_causes(self._runner, snapshot, self.map, _MODEST_SCALE).steep_op()
                signals = [steep] if steep else signals
        signals = [self._as_overflow(signal, deviations[0]) for signal in signals]
        signals = [underflow.beside_flips(signal, self.tally.flip_error) for signal in signals]
        return [dataclasses.replace(signal, step=snapshot.step) for signal in signals]

    def _as_overflow(self, signal: Signal, worst: Deviation) -> Signal:
        """If the line whose rounding does the harm is one that overflows, the overflow is the cause."""
        hidden = next((one for one in self._harmless.signals if one.site.whole_line == signal.site.whole_line), None)
        if hidden is None:
            return signal
        return hidden_overflows([dataclasses.replace(hidden, kind="overflow")], worst.error, worst.parameter)[0]

    def _too_low_a_start(self, snapshot: StepSnapshot, window: ScaleWindow, incurable: list[Deviation]) -> list[Signal]:
        """The signal for gradients that flush at the starting scale, and that a larger one would save."""
        regardless = {deviation.parameter for deviation in incurable}
        flushed = [one for one in self.tally.at_start.deviations() if one.parameter not in regardless]
        if not flushed or window.min <= self.start or not self.reference.is_reproducible:
            return []
        module, worst = next(iter(worst_by_module(flushed, list(snapshot.gradients)).items()))
        causes = tracing.fp16_causes(self._runner, snapshot, self.map, self.start)
        site = next((flush.site for flush in underflow.flushes_among(causes.signals)), Site())._replace(module=module)
        return [Signal("needs-scale", site, loss_scale.window_values(window, self.start) | worst.values(), "backward")]
