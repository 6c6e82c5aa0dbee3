"""Takes one precision map through the FP32 run's snapshots, and says what it saw."""

import dataclasses
import math
from typing import NamedTuple

from fp16doctor.analysis import loss_scale, underflow
from fp16doctor.analysis.errors_from_fp32 import Deviation, GradientErrors, PerBatchErrors, worst_by_module
from fp16doctor.analysis.non_finite import hidden_overflows
from fp16doctor.analysis.peak_history import PeakHistory
from fp16doctor.analysis.thresholds import MOST_NOISE_FLOOR_RUNS, RUINOUS_ERROR, SENSITIVE_NOISE_FLOOR
from fp16doctor.execution import tracing
from fp16doctor.execution.bisector import RoundingBisector
from fp16doctor.execution.half_runs import HalfRun, HalfRunner
from fp16doctor.execution.reference import Reference, StepSnapshot
from fp16doctor.execution.scale_window import find_window
from fp16doctor.formats import FP16, power_of_two_below
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.scaling import DEFAULT_SCALE, ScaleWindow


class _Worst(NamedTuple):
    snapshot: StepSnapshot
    run: HalfRun
    badness: float


class Conclusion(NamedTuple):
    signals: list[Signal]
    window: ScaleWindow | None


class PrecisionComparison:
    """`start` is where the scaler starts, and the scale that gradients are judged at unless they overflow there."""

    def __init__(self, reference: Reference, precision_map: PrecisionMap, start: float = DEFAULT_SCALE) -> None:
        self.reference, self.map, self.start = reference, precision_map, start
        self.half_runner = HalfRunner(reference.runner, precision_map)
        self.faults: list[Signal] = []
        self.history = PeakHistory()
        self.ceilings: list[float] = []
        self.floors = GradientErrors()
        self._at_best, self._at_start = PerBatchErrors(self.floors), PerBatchErrors(self.floors)
        self.errors = self._at_best.pooled
        self._harmless: dict[Site, Signal] = {}
        self._ruined: list[Deviation] = []
        self._worst: _Worst | None = None
        self._latest: _Worst | None = None

    def examine(self, snapshot: StepSnapshot) -> None:
        with self.reference.at(snapshot):
            found = (
                self._examine(snapshot) if snapshot.finite else [tracing.fp32_fault(self.reference.runner, snapshot)]
            )
        known = {(each.kind, each.site): at for at, each in enumerate(self.faults)}
        for signal in (dataclasses.replace(each, step=snapshot.step) for each in found):
            at = known.setdefault((signal.kind, signal.site), len(self.faults))
            if at == len(self.faults):
                self.faults.append(signal)
            elif signal.values.get("peak", 0) > self.faults[at].values.get("peak", 0):
                self.faults[at] = dataclasses.replace(signal, step=self.faults[at].step)

    def deviations(self) -> list[Deviation]:
        return self._ruined or self._at_best.deviations()

    def conclude(self) -> Conclusion:
        signals, deviations = list(self.faults), self.deviations()
        if deviations and self._worst is not None:
            signals += self._explain(self._worst, deviations)
        placed = {each.site for each in signals}
        signals += [each for site, each in self._harmless.items() if site not in placed]
        window = None
        if not self.faults and self._latest is not None and not any(each.error >= RUINOUS_ERROR for each in deviations):
            snapshot, run, _ = self._worst or self._latest
            with self.reference.at(snapshot):
                window = find_window(self.reference, self.half_runner, snapshot, run, min(self.ceilings), self.start)
            signals += self._scale_signals(snapshot, window, deviations)
        return Conclusion(signals + self.history.peaks() + self.history.growth(), window)

    def _examine(self, snapshot: StepSnapshot) -> list[Signal]:
        runner = self.reference.runner
        run = self.half_runner.backing_off(snapshot, self._first_scale(snapshot))
        forward: list[Signal] = []
        if run.squares is None or not run.sizes.all_finite:
            causes = tracing.fp16_causes(runner, snapshot, self.map)
            forward = causes.forward_faults()
            self.history.add(snapshot.step, causes.sizes.peaks)
        else:
            self.history.add(snapshot.step, run.sizes.peaks)
        if run.squares is None:
            return self._non_finite(snapshot, run, forward) + run.poisoned
        deviations = self._compare(snapshot, run)
        for signal in hidden_overflows(forward, 0.0):
            self._harmless.setdefault(signal.site, dataclasses.replace(signal, step=snapshot.step))
        if deviations and deviations[0].error >= RUINOUS_ERROR:
            return hidden_overflows(forward, deviations[0].error)
        return []

    def _first_scale(self, snapshot: StepSnapshot) -> float:
        if self.ceilings:
            return min(self.start, min(self.ceilings[-8:]) / 2)
        # Weight gradients are usually the largest, and FP32 has just measured them.
        ranges = (each.get("weight_gradient") for each in self.reference.ranges.ranges().values())
        peak = max((each.max or 0.0 for each in ranges if each), default=0.0)
        return min(self.start, max(power_of_two_below(FP16.largest / peak) / 2, 1.0)) if peak else self.start

    def _non_finite(self, snapshot: StepSnapshot, run: HalfRun, forward: list[Signal]) -> list[Signal]:
        runner = self.reference.runner
        if not forward and run.loss_finite:
            return [tracing.fp16_causes(runner, snapshot, self.map, run.scale).backward_fault()]
        if run.loss_finite:
            forward = [next(iter(hidden_overflows([signal], math.inf)), signal) for signal in forward]
        if (not forward or forward[0].kind == "non-finite") and not self.faults:
            # Such as the root of a variance that cancellation has made negative.
            everything = [Deviation(name, math.inf, 0.0) for name in snapshot.gradients]
            forward = RoundingBisector(runner, snapshot, everything, math.inf).explain(self.map, None) + forward
        return forward or ([] if self.faults else [Signal("non-finite")])

    def _compare(self, snapshot: StepSnapshot, first: HalfRun) -> list[Deviation]:
        best, at_first, at_best = first, list[Deviation](), list[Deviation]()
        if GradientErrors(first.squares).suspects(self.floors):
            floor = self._floor(snapshot, GradientErrors(first.squares))
            self.floors.add(floor)
            if at_first := GradientErrors(first.squares).deviations(floor):
                best = self.half_runner.climbing(snapshot, first)
                at_best = GradientErrors(best.squares).deviations(floor)
                self._note_if_worst(snapshot, best, floor, at_best, len(at_first))
        self._at_best.add(GradientErrors(best.squares), at_best)
        # A scaler finds any scale below its start by itself.
        run, deviations = (first, at_first) if best.scale > self.start else (best, at_best)
        self._at_start.add(GradientErrors(run.squares), deviations)
        self.ceilings.append(best.ceiling)
        self._latest = _Worst(snapshot, best, 0.0)
        return at_best

    def _floor(self, snapshot: StepSnapshot, errors: GradientErrors) -> GradientErrors:
        for draws in range(1, MOST_NOISE_FLOOR_RUNS + 1):
            floor = self.reference.floor(snapshot, draws)
            deviations = errors.deviations(floor)
            if not deviations or not deviations[0].is_sensitive:
                break
        return floor

    def _note_if_worst(
        self, snapshot: StepSnapshot, run: HalfRun, floor: GradientErrors, deviations: list[Deviation], at_first: int
    ) -> None:
        # A batch that stays wrong at its best scale is worse than any that a scale cures.
        badness = 1e3 * sum(each.error for each in deviations) + at_first / len(snapshot.gradients)
        if self._worst is None or badness > self._worst.badness:
            self._worst = _Worst(self.reference.keep(snapshot), run, badness)
            whole, whole_floor = (
                GradientErrors(run.squares).error(snapshot.gradients) or 0.0,
                floor.error(floor.norms) or 0.0,
            )
            self._ruined = deviations if whole > RUINOUS_ERROR and whole_floor < SENSITIVE_NOISE_FLOOR else []

    def _explain(self, worst: _Worst, deviations: list[Deviation]) -> list[Signal]:
        if any(each.kind == "hidden-overflow" for each in self.faults):
            return []
        runner = self.reference.runner
        observed = GradientErrors(worst.run.squares).typical_error([each.parameter for each in deviations])
        with self.reference.at(worst.snapshot):
            signals = RoundingBisector(runner, worst.snapshot, deviations, observed).explain(self.map, worst.run.scale)
            # If one op's gradient has forced the scale this low, the flushing elsewhere is only its symptom.
            if worst.run.scale < 1 and all(each.kind == "underflow" for each in signals):
                steep = tracing.fp16_causes(runner, worst.snapshot, self.map, 4.0).steep_op()
                signals = [steep] if steep else signals
        return [dataclasses.replace(each, step=worst.snapshot.step) for each in signals]

    def _scale_signals(self, snapshot: StepSnapshot, window: ScaleWindow, deviations: list[Deviation]) -> list[Signal]:
        values, signals = loss_scale.window_values(window, self.start), [loss_scale.window_signal(window, self.start)]
        regardless = {each.parameter for each in deviations}
        flushed = [each for each in self._at_start.deviations() if each.parameter not in regardless]
        if flushed and window.min > self.start:
            module, worst = next(iter(worst_by_module(flushed, list(self.errors.norms)).items()))
            signals.insert(
                0, Signal("needs-scale", self._flush_site(snapshot, module), values | worst.values(), "backward")
            )
        return signals

    def _flush_site(self, snapshot: StepSnapshot, module: str) -> Site:
        with self.reference.at(snapshot):
            causes = tracing.fp16_causes(self.reference.runner, snapshot, self.map, self.start)
        flushes = (flush.site for flush in underflow.flushes_among(causes.signals))
        return next(flushes, Site())._replace(module=module)
