"""Takes one precision map through the FP32 run's moments, and says what it saw."""

import dataclasses
import math
from typing import NamedTuple

from fp16doctor.analysis.errors_from_fp32 import SENSITIVE, Deviation, Pool, Tally
from fp16doctor.analysis.peak_history import PeakHistory
from fp16doctor.execution import tracing
from fp16doctor.execution.bisector import Localiser, starved_modules
from fp16doctor.execution.half_runs import HalfRun, HalfRunner
from fp16doctor.execution.reference import Moment, Reference
from fp16doctor.execution.scale_window import find_window
from fp16doctor.limits import DEFAULT_SCALE, FP16_MAX, power_of_two_below
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.scaling import ScaleWindow

# A whole gradient this wrong on one batch is a fault, however many good batches it is pooled with.
_RUINED = 0.5
# How often a sensitive model's floor is drawn before a batch counts as wrong.
_MOST_DRAWS = 4


class _Worst(NamedTuple):
    moment: Moment
    run: HalfRun
    badness: float


class Conclusion(NamedTuple):
    signals: list[Signal]
    window: ScaleWindow | None


class Examiner:
    """`start` is where the scaler starts, and the scale that gradients are judged at unless they overflow there."""

    def __init__(self, reference: Reference, precision_map: PrecisionMap, start: float = DEFAULT_SCALE) -> None:
        self.reference, self.map, self.start = reference, precision_map, start
        self.runner = HalfRunner(reference.subject, precision_map)
        self.faults: list[Signal] = []
        self.history = PeakHistory()
        self.ceilings: list[float] = []
        self.floors = Pool()
        self._at_best, self._at_start = Tally(self.floors), Tally(self.floors)
        self.errors = self._at_best.pool
        self._harmless: dict[Site, Signal] = {}
        self._ruined: list[Deviation] = []
        self._worst: _Worst | None = None
        self._latest: _Worst | None = None

    def examine(self, moment: Moment) -> None:
        with self.reference.at(moment):
            found = self._examine(moment) if moment.finite else [tracing.fp32_fault(self.reference.subject, moment)]
        known = {(each.kind, each.site): at for at, each in enumerate(self.faults)}
        for signal in (dataclasses.replace(each, step=moment.step) for each in found):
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
        if not self.faults and self._latest is not None and not any(each.error >= _RUINED for each in deviations):
            moment, run, _ = self._worst or self._latest
            with self.reference.at(moment):
                window = find_window(self.reference, self.runner, moment, run, min(self.ceilings), self.start)
            signals += self._scale_signals(moment, window, deviations)
        return Conclusion(signals + self.history.peaks() + self.history.growth(), window)

    def _examine(self, moment: Moment) -> list[Signal]:
        subject = self.reference.subject
        run = self.runner.backing_off(moment, self._first_scale(moment))
        forward: list[Signal] = []
        if run.squares is None or not run.readings.forward_finite:
            tracer = tracing.fp16_tracer(subject, moment, self.map)
            forward = tracing.forward_faults(tracer)
            self.history.add(moment.step, tracer.peaks)
        else:
            self.history.add(moment.step, run.readings.peaks)
        if run.squares is None:
            return self._non_finite(moment, run, forward) + run.poisoned
        deviations = self._compare(moment, run)
        for signal in forward:
            if signal.kind == "overflow":
                values = {"peak": signal.values["peak"], "error": 0.0}
                self._harmless.setdefault(signal.site, Signal("hidden-overflow", signal.site, values, step=moment.step))
        overflows = [each for each in forward if each.kind == "overflow"]
        if overflows and deviations and deviations[0].error >= _RUINED:
            return [_hidden(each, deviations[0].error) for each in overflows]
        return []

    def _first_scale(self, moment: Moment) -> float:
        if self.ceilings:
            return min(self.start, min(self.ceilings[-8:]) / 2)
        # Weight gradients are usually the largest, and FP32 has just measured them.
        ranges = (each.get("weight_gradient") for each in self.reference.ranges.ranges().values())
        peak = max((each.max or 0.0 for each in ranges if each), default=0.0)
        return min(self.start, max(power_of_two_below(FP16_MAX / peak) / 2, 1.0)) if peak else self.start

    def _non_finite(self, moment: Moment, run: HalfRun, forward: list[Signal]) -> list[Signal]:
        subject = self.reference.subject
        if not forward and run.loss_finite:
            return [tracing.backward_fault(tracing.fp16_tracer(subject, moment, self.map, run.scale))]
        if run.loss_finite:
            forward = [_hidden(each, math.inf) if each.kind == "overflow" else each for each in forward]
        if (not forward or forward[0].kind == "non-finite") and not self.faults:
            # Such as the root of a variance that cancellation has made negative.
            everything = [Deviation(name, math.inf, 0.0) for name in moment.gradients]
            forward = Localiser(subject, moment, everything, math.inf).explain(self.map, None) + forward
        return forward or ([] if self.faults else [Signal("non-finite")])

    def _compare(self, moment: Moment, first: HalfRun) -> list[Deviation]:
        best, at_first, at_best = first, list[Deviation](), list[Deviation]()
        if Pool(first.squares).suspects(self.floors):
            floor = self._floor(moment, Pool(first.squares))
            self.floors.add(floor.sums)
            if at_first := Pool(first.squares).deviations(floor):
                best = self.runner.climbing(moment, first)
                at_best = Pool(best.squares).deviations(floor)
                self._note_if_worst(moment, best, floor, at_best, len(at_first))
        self._at_best.add(best.squares or {}, at_best)
        # A scaler finds any scale below its start by itself.
        run, deviations = (first, at_first) if best.scale > self.start else (best, at_best)
        self._at_start.add(run.squares or {}, deviations)
        self.ceilings.append(best.ceiling)
        self._latest = _Worst(moment, best, 0.0)
        return at_best

    def _floor(self, moment: Moment, errors: Pool) -> Pool:
        for draws in range(1, _MOST_DRAWS + 1):
            floor = self.reference.floor(moment, draws)
            deviations = errors.deviations(floor)
            if not deviations or deviations[0].floor < SENSITIVE:
                break
        return floor

    def _note_if_worst(
        self, moment: Moment, run: HalfRun, floor: Pool, deviations: list[Deviation], at_first: int
    ) -> None:
        # A batch that stays wrong at its best scale is worse than any that a scale cures.
        badness = 1e3 * sum(each.error for each in deviations) + at_first / len(moment.gradients)
        if self._worst is None or badness > self._worst.badness:
            self._worst = _Worst(self.reference.keep(moment), run, badness)
            whole, whole_floor = Pool(run.squares).error(moment.gradients) or 0.0, floor.error(floor.sums) or 0.0
            self._ruined = deviations if whole > _RUINED and whole_floor < SENSITIVE else []

    def _explain(self, worst: _Worst, deviations: list[Deviation]) -> list[Signal]:
        if any(each.kind == "hidden-overflow" for each in self.faults):
            return []
        subject = self.reference.subject
        observed = Pool(worst.run.squares).typical_error([each.parameter for each in deviations])
        with self.reference.at(worst.moment):
            signals = Localiser(subject, worst.moment, deviations, observed).explain(self.map, worst.run.scale)
            # If one op's gradient has forced the scale this low, the flushing elsewhere is only its symptom.
            if worst.run.scale < 1 and all(each.kind == "underflow" for each in signals):
                steep = tracing.steep_op(tracing.fp16_tracer(subject, worst.moment, self.map, 4.0))
                signals = [steep] if steep else signals
        return [dataclasses.replace(each, step=worst.moment.step) for each in signals]

    def _scale_signals(self, moment: Moment, window: ScaleWindow, deviations: list[Deviation]) -> list[Signal]:
        values = {"scale": self.start, "lowest": window.min, "highest": window.max, "suggested": window.suggested}
        backoffs = max(0, math.ceil(math.log2(self.start / window.max)))
        signals = [
            Signal("window", Site(module=""), values | {"width": window.width, "backoffs": backoffs}, "backward")
        ]
        regardless = {each.parameter for each in deviations}
        flushed = [each for each in self._at_start.deviations() if each.parameter not in regardless]
        if flushed and window.min > self.start:
            module, worst = next(iter(starved_modules(flushed, list(self.errors.sums)).items()))
            signals.insert(
                0, Signal("needs-scale", self._flush_site(moment, module), values | worst._asdict(), "backward")
            )
        return signals

    def _flush_site(self, moment: Moment, module: str) -> Site:
        with self.reference.at(moment):
            tracer = tracing.fp16_tracer(self.reference.subject, moment, self.map, self.start)
        flushes = (each.site for each in tracer.signals if each.kind == "flushed" and each.phase == "backward")
        return next(flushes, Site())._replace(module=module)


def _hidden(overflow: Signal, error: float) -> Signal:
    return Signal("hidden-overflow", overflow.site, {"peak": overflow.values["peak"], "error": error})
