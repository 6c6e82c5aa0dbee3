"""Places a fault that is never non-finite, by experiment: which line's rounding, alone, spoils the step?"""

import dataclasses
import math

from fp16doctor.analysis import underflow
from fp16doctor.analysis.choices import is_mostly_ties
from fp16doctor.analysis.errors_from_fp32 import Deviation
from fp16doctor.analysis.lost_precision import RoundingSurvey
from fp16doctor.analysis.thresholds import BLOWN_UP_ERROR, REPRODUCED_SHARE
from fp16doctor.errors import reraise_if_not_numerical
from fp16doctor.recording.rounding import RoundingInjector
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.records.facts import RoundedTensor
from fp16doctor.records.op_kinds import CASTS, PRODUCTS
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Signal, Site
from fp16doctor.replay import tracing
from fp16doctor.replay.step import StepSnapshot
from fp16doctor.replay.step_runner import StepRunner

# Each place costs a bisection, and a fault that every layer has is plain from the first few.
_MOST_PLACES = 4


class RoundingBisector:
    """Repeats the FP16 run's roundings in FP32, for half of the lines at a time, until one reproduces the error.

    `observed` is the typical error of the deviating parameters on this batch; infinite if the step was non-finite.
    """

    def __init__(
        self, runner: StepRunner, snapshot: StepSnapshot, deviations: list[Deviation], observed: float
    ) -> None:
        self._runner, self._snapshot, self._deviations = runner, snapshot, deviations
        self._needed = REPRODUCED_SHARE * min(observed, 1.0) if math.isfinite(observed) else BLOWN_UP_ERROR
        self._survey = RoundingSurvey()

    def explain(self, precision_map: PrecisionMap, scale: float | None) -> list[Signal]:
        """Give a signal for each line whose rounding does the harm, or else for gradients lost on the way back.

        Without a scale, only the forward pass is looked at.
        """
        survey = self._survey
        mode = ShadowFp32Mode(self._runner.tracker, survey, attention_logits=True)
        mode.on_discrete = survey.note_reads
        tracing.trace(self._runner, self._snapshot, precision_map, scale, survey.causes, mode)
        lines, found = survey.lines(), list[Signal]()
        while lines and len(found) < _MOST_PLACES and self._error_with(lines) >= self._needed:
            if (culprit := self._culprit(lines)) is None:
                break
            ties = next((choice.site for choice in self._snapshot.harmful_choices if is_mostly_ties(choice)), None)
            found.append(self._described(self._line_to_name(culprit, lines), ties))
            # Curing it would leave elementwise ops downstream in FP32 too; only autocast's own casts remain.
            others = (line for line in lines if line.module != culprit.module)
            lines = [line for line in others if survey.main_op(line) in PRODUCTS | CASTS]
        if found or scale is None:
            return found
        if (stalled := survey.stalled_in_backward(self._deviations[0], self._needed)) is not None:
            return [survey.causes.with_autocast_state(stalled)]
        flushes = underflow.flushes_among(survey.causes.signals)
        return underflow.lost_on_the_way_back(self._deviations, list(self._snapshot.gradients), flushes, scale)

    def _described(self, line: Site, ties: Site | None) -> Signal:
        survey = self._survey
        signal = survey.causes.with_autocast_state(survey.describe(line, self._deviations[0], ties))
        if survey.stored[line] and self._error_of(survey.stored[line]) >= self._needed:
            return dataclasses.replace(signal, values=signal.values | {"rounded_in_storage": True})
        return signal

    def _culprit(self, lines: list[Site]) -> Site | None:
        """Bisect for the one line whose roundings give the error. Attention with huge logits is tried first."""
        for line in self._survey.with_huge_logits(lines)[:_MOST_PLACES]:
            if self._error_with([line]) >= self._needed:
                return line
        error = self._needed
        while len(lines) > 1:
            earlier, later = lines[: len(lines) // 2], lines[len(lines) // 2 :]
            lines, error = earlier, self._error_with(earlier)
            if error < self._needed and (later_error := self._error_with(later)) > error:
                lines, error = later, later_error
        # Where two lines share the blame, the larger part is still worth naming.
        return lines[0] if error >= self._needed / 2 else None

    def _line_to_name(self, culprit: Site, lines: list[Site]) -> Site:
        """The line that magnifies the culprit's rounding, if that alone gives the error too, or else the culprit."""
        larger = self._survey.magnified_on(culprit, lines)
        reproduces = larger is not None and self._error_with([larger]) >= min(self._needed, REPRODUCED_SHARE)
        return larger if larger is not None and reproduces else culprit

    def _error_with(self, lines: list[Site]) -> float:
        return self._error_of({one for line in lines for one in self._survey.roundings[line]})

    def _error_of(self, roundings: set[RoundedTensor]) -> float:
        """The error of the deviating parameters in an FP32 run with only these roundings."""
        runner = self._runner
        injector = RoundingInjector(runner.tracker, roundings)
        try:
            with runner.step(self._snapshot, recorder=injector) as step:
                step.run()
        except Exception as error:
            reraise_if_not_numerical(error)
            return math.inf
        errors = runner.errors_from(self._snapshot)
        return errors.typical_error([deviation.parameter for deviation in self._deviations]) if errors else math.inf
