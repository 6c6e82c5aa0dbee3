"""Pools the errors of one precision map's finite runs, and weighs them against the noise floor."""

from typing import NamedTuple

from fp16doctor.analysis.errors_from_fp32 import Deviation, GradientErrors, PerBatchErrors
from fp16doctor.analysis.thresholds import MOST_NOISE_FLOOR_RUNS, RUINOUS_ERROR, SENSITIVE_NOISE_FLOOR
from fp16doctor.records.profile import Signal
from fp16doctor.replay.equal_choices import with_fp32_choices
from fp16doctor.replay.half_runs import HalfRun, HalfRunner
from fp16doctor.replay.noise_floor import noise_floors
from fp16doctor.replay.reference import Reference
from fp16doctor.replay.step import StepSnapshot


class FiniteRun(NamedTuple):
    """A batch at the loss scale that suits it best, and the parameters that deviate even there."""

    snapshot: StepSnapshot
    run: HalfRun
    errors: GradientErrors
    deviations: list[Deviation]


class ErrorTally:
    """Pools errors twice: at each batch's best scale, and at the scale that a scaler from `start` would have."""

    def __init__(self, reference: Reference, half_runner: HalfRunner, start: float) -> None:
        self.noise_floors = GradientErrors()
        self.at_start, self._at_best = PerBatchErrors(self.noise_floors), PerBatchErrors(self.noise_floors)
        self.errors = self._at_best.pooled
        # The batch to look into, if any deviated.
        self.worst: FiniteRun | None = None
        # Says that FP32's choices were replayed, if that changed the result.
        self.flips: list[Signal] = []
        # The most that flipped choices have added to a batch's error.
        self.flip_error = 0.0
        self._reference, self._half_runner, self._start = reference, half_runner, start
        self._worst_badness = (0.0, 0)
        self._ruined: list[Deviation] = []

    def deviations(self) -> list[Deviation]:
        """The parameters and outputs that are wrong at every loss scale, worst first."""
        return (self._ruined or self._at_best.deviations()) if self._reference.is_reproducible else []

    def add(self, snapshot: StepSnapshot, run: HalfRun, errors: GradientErrors) -> FiniteRun:
        """Count a finite run. If it deviates, it is run again at the largest scale that it allows. Gives the best."""
        first = best = self._without_flips(FiniteRun(snapshot, run, errors, []))
        snapshot, run, errors, _ = first
        if errors.suspects(self.noise_floors) and self._reference.is_reproducible:
            floors = self._measure_noise_floors(snapshot, errors)
            self.noise_floors.add(floors)
            first = first._replace(deviations=errors.deviations(floors))
            if first.deviations:
                highest = self._half_runner.climbing(snapshot, run)
                errors = highest.errors or errors
                best = FiniteRun(snapshot, highest, errors, errors.deviations(floors))
                self._note_if_worst(best, floors, len(first.deviations))
        self._at_best.add(best.errors, best.deviations)
        # A scaler finds any scale below its start by itself.
        reached = first if best.run.scale > self._start else best
        self.at_start.add(reached.errors, reached.deviations)
        return best

    def _without_flips(self, plain: FiniteRun) -> FiniteRun:
        """The same run with FP32's discrete choices, if its errors may come from flipped ones."""
        suspects = plain.errors.suspects(self.noise_floors)
        choices = self._reference.rerun(plain.snapshot) if suspects else {}
        # After an overflow, another choice is a symptom.
        if not choices or not plain.run.sizes.all_finite or not self._reference.is_reproducible:
            return plain
        found = with_fp32_choices(self._half_runner, plain.snapshot, choices, plain.run.scale)
        if found is None or (errors := found[1].errors) is None:
            return plain
        snapshot, run = found
        if run.changed_choices and len(errors.suspects(self.noise_floors)) < len(suspects):
            site = run.changed_choices[0].site
            self.flips = self.flips or [Signal("flipped-choice", site, step=snapshot.step)]
        self.flip_error = max(self.flip_error, (plain.errors.whole_error() or 0.0) - (errors.whole_error() or 0.0))
        return FiniteRun(snapshot, run, errors, [])

    def _measure_noise_floors(self, snapshot: StepSnapshot, errors: GradientErrors) -> GradientErrors:
        """Measure the batch's noise floor, several times if the model is so sensitive that once says little."""
        for runs in range(1, MOST_NOISE_FLOOR_RUNS + 1):
            floors = noise_floors(self._reference.runner, snapshot, runs)
            deviations = errors.deviations(floors)
            if not deviations or not deviations[0].is_sensitive:
                break
        return floors

    def _note_if_worst(self, best: FiniteRun, floors: GradientErrors, deviating_at_first: int) -> None:
        # A batch that stays wrong at its best scale is worse than any that a scale cures.
        badness = (sum(deviation.error for deviation in best.deviations), deviating_at_first)
        if badness > self._worst_badness:
            self._reference.keep(best.snapshot)
            self.worst, self._worst_badness = best, badness
            is_ruined = (best.errors.whole_error() or 0.0) > RUINOUS_ERROR
            is_steady = (floors.whole_error() or 0.0) < SENSITIVE_NOISE_FLOOR
            self._ruined = best.deviations if is_ruined and is_steady else []
