"""Places a fault that is never non-finite, by experiment: which line's rounding, alone, spoils the gradients?"""

import math
from typing import Any

from fp16doctor.analysis.errors_from_fp32 import GROSS, Deviation, GradientErrors
from fp16doctor.execution import tracing
from fp16doctor.execution.reference import StepSnapshot
from fp16doctor.execution.step_runner import StepRunner
from fp16doctor.formats import FP16, power_of_two_below
from fp16doctor.recording import sketch
from fp16doctor.recording.ops import CASTS, PRODUCTS
from fp16doctor.recording.rounding import RoundingInjector, RoundingSurvey, line_of
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.resolution import is_within, lineage

# A second rounding of the same values errs differently, so a fair part of the error counts as reproducing it.
_ENOUGH = 0.4
# From here, rounding the queries and keys moves a logit by 1/4, and its attention weight by 28%.
_HUGE_LOGIT = 512.0
_MOST_PLACES = 4
_MAGNIFIED = 16.0
# Of an op's values: a few always flush.
_NOTABLE_FLUSH = 0.05


class RoundingBisector:
    """`observed` is the typical error of the deviating parameters on this batch; infinite if the step was."""

    def __init__(
        self, runner: StepRunner, snapshot: StepSnapshot, deviations: list[Deviation], observed: float
    ) -> None:
        self._runner, self._snapshot, self._deviations = runner, snapshot, deviations
        self._needed = _ENOUGH * min(observed, 1.0) if math.isfinite(observed) else math.inf
        self._survey = RoundingSurvey(runner.tracker)
        self._values: dict[str, Any] = deviations[0]._asdict()

    def explain(self, precision_map: PrecisionMap, scale: float | None) -> list[Signal]:
        tracing.trace(self._runner, self._snapshot, precision_map, self._survey, scale)
        lines, found = [line for line, roundings in self._survey.roundings.items() if roundings], list[Signal]()
        while lines and len(found) < _MOST_PLACES and self._error_with(lines) >= self._needed:
            if (line := self._culprit(lines)) is None:
                break
            found.append(self._describe(self._magnified(line, lines)))
            # Curing it would leave elementwise ops downstream in FP32 too; only autocast's own casts remain.
            lines = [each for each in lines if each.module != line.module and self._op_on(each) in PRODUCTS | CASTS]
        return found or self._backward_signals(scale)

    def _culprit(self, lines: list[Site]) -> Site | None:
        logits = self._survey.attention_logits
        suspects = sorted((line for line in lines if logits.get(line, 0) > _HUGE_LOGIT), key=lambda line: -logits[line])
        for line in suspects[:_MOST_PLACES]:
            if self._error_with([line]) >= self._needed:
                return line
        error = self._needed
        while len(lines) > 1:
            earlier, later = lines[: len(lines) // 2], lines[len(lines) // 2 :]
            lines, error = earlier, self._error_with(earlier)
            if error < self._needed and (later_error := self._error_with(later)) > error:
                lines, error = later, later_error
        return lines[0] if error >= self._needed / 2 else None

    def _magnified(self, first: Site, lines: list[Site]) -> Site:
        """Where the same code goes on to square the value, the large term is what cancels, and the line to name."""
        if self._survey.hazards[first] and self._peak_on(first) <= 1:
            return first
        bar = _MAGNIFIED * self._peak_on(first)
        later = [line for line in lines[lines.index(first) :] if line.module == first.module]
        larger = [line for line in later if self._peak_on(line) > bar][:1]
        return larger[0] if larger and self._error_with(larger) >= min(self._needed, _ENOUGH) else first

    def _peak_on(self, line: Site) -> float:
        return max((peak.value for site, peak in self._survey.peaks.items() if line_of(site) == line), default=0.0)

    def _error_with(self, lines: list[Site]) -> float:
        runner = self._runner
        injector = RoundingInjector(runner.tracker, {each for line in lines for each in self._survey.roundings[line]})
        try:
            with runner.running(self._snapshot.state) as region:
                runner.backward(runner.forward(self._snapshot.batch, region, injector), 1.0, injector)
        except Exception as error:
            tracing.reraise_unless_the_steps(error)
            return math.inf
        squares = sketch.compare(sketch.of_gradients(runner.weights), self._snapshot.gradients)
        return GradientErrors(squares).typical_error([each.parameter for each in self._deviations])

    def _op_on(self, line: Site) -> str | None:
        peaks = {site: peak.value for site, peak in self._survey.peaks.items() if line_of(site) == line}
        return max(peaks, key=lambda site: (site.op in PRODUCTS, peaks[site]), default=line).op

    def _describe(self, line: Site) -> Signal:
        survey, error = self._survey, self._deviations[0].error
        peak = self._peak_on(line)
        cause = "positions" if line.module in survey.modules_with_angles else "cancellation"
        site = line._replace(op=self._op_on(line))
        if survey.attention_logits.get(line, 0) > _HUGE_LOGIT:
            cause, peak, site = (
                "attention",
                survey.attention_logits[line],
                line._replace(op="scaled_dot_product_attention"),
            )
        elif error >= GROSS and (named := self._named_fault(line, peak)):
            return named
        spacing = (
            max(power_of_two_below(peak) * FP16.spacing, FP16.smallest_subnormal) if peak else FP16.smallest_subnormal
        )
        return Signal("rounding", site, self._values | {"peak": peak, "spacing": spacing, "cause": cause})

    def _named_fault(self, line: Site, peak: float) -> Signal | None:
        error = self._deviations[0].error
        effect = {"effect": f"gradients are {error:.0%} off" if math.isfinite(error) else "the step is non-finite"}
        for signal in self._survey.signals:
            if signal.kind == "overflow" and signal.phase == "forward" and line_of(signal.site) == line:
                return Signal("hidden-overflow", signal.site, {"peak": signal.values["peak"], "error": error})
        for hazard in self._survey.hazards[line]:
            if hazard.kind == "saturated":
                consumer = self._survey.logs_after.get(line, hazard.site)
                values = effect | {"producer": str(hazard.site.op).strip("_")}
                return Signal("saturated", consumer, values, related=(hazard.site,))
            if hazard.kind == "mask-overflow" and line not in self._survey.mask_lines:
                return Signal("overflow", hazard.site, hazard.values | {"activations": 1})
            if hazard.kind in ("mask-overflow", "lost-constant", "rounded-bound"):
                return Signal(hazard.kind, hazard.site, hazard.values | effect)
            if hazard.kind == "flushed" and (hazard.values["share"] > _NOTABLE_FLUSH or peak < FP16.smallest_normal):
                return Signal(hazard.kind, hazard.site, hazard.values | effect)
        return None

    def _backward_signals(self, scale: float | None) -> list[Signal]:
        """No forward rounding explains it, so the gradient is lost on the way back."""
        if scale is None:
            return []
        flushes = [each.site for each in self._survey.signals if each.kind == "flushed" and each.phase == "backward"]
        signals = []
        for module, worst in starved_modules(self._deviations, list(self._snapshot.gradients)).items():
            if not flushes:
                return [Signal("unfaithful", Site(module=module), worst._asdict(), "backward")]
            inside = [site for site in flushes if site.module is not None and is_within(site.module, module)]
            site = flushes[0] if flushes[0].module is None or not inside else inside[0]
            origin = "loss" if site.module is None and site.op not in CASTS else "model"
            values = worst._asdict() | {"scale": scale, "origin": origin}
            signals.append(Signal("underflow", site._replace(module=module), values, "backward", related=(site,)))
        return signals


def starved_modules(deviations: list[Deviation], parameters: list[str]) -> dict[str, Deviation]:
    """The outermost modules whose parameters nearly all deviate, each with its worst."""
    total: dict[str, int] = {}
    deviating: dict[str, int] = {}
    for counts, names in ((total, parameters), (deviating, [each.parameter for each in deviations])):
        for name in names:
            for ancestor in lineage(name):
                counts[ancestor] = counts.get(ancestor, 0) + 1
    found: dict[str, Deviation] = {}
    for deviation in deviations:
        owners = list(lineage(deviation.parameter.rpartition(".")[0]))
        # A bias sums its gradient over the batch, and may come through where its weight does not.
        mostly = [name for name in owners if deviating[name] >= 0.75 * total[name]]
        found.setdefault(mostly[-1] if mostly else owners[0], deviation)
    return found
