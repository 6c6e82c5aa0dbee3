"""Lists where an FP16 run rounds, and classifies the fault when one line's rounding makes the results wrong."""

from collections import defaultdict
from weakref import WeakKeyDictionary, WeakSet

from fp16doctor.analysis import thresholds
from fp16doctor.analysis.errors_from_fp32 import Deviation
from fp16doctor.analysis.hazards import Hazard
from fp16doctor.analysis.non_finite import NonFiniteCauses, hidden_overflows
from fp16doctor.analysis.rounding_uses import RoundingUses
from fp16doctor.formats import HALF
from fp16doctor.records.facts import OUTPUT, TOTALS, Operand, OpFact, OpKey, RoundedTensor, TensorId
from fp16doctor.records.op_kinds import CASTS, LOGS, PRODUCTS, SCATTERED_SUMS, is_fused_attention, reads_masks
from fp16doctor.records.profile import Signal, Site


class RoundingSurvey:
    """An OpObserver that lists, line by line, the tensors that an FP16 forward pass rounds.

    `replay.bisector` repeats these roundings in an FP32 run until it finds the line that causes the error, and then
    asks `describe` for that line's signal.
    """

    def __init__(self) -> None:
        self.causes = NonFiniteCauses()
        # The tensors that each line rounds, with the lines in the order of the run.
        self.roundings: dict[Site, set[RoundedTensor]] = defaultdict(set)
        # Of those, the weights, buffers and inputs that are FP16 before the line runs.
        self.stored: dict[Site, set[RoundedTensor]] = defaultdict(set)
        self._widened_from_storage: WeakSet[TensorId] = WeakSet()
        self._hazards: dict[Site, list[Hazard]] = defaultdict(list)
        self._attention_logits: dict[Site, float] = {}
        # For a line that saturates, the log that reads its result.
        self._logs_after: dict[Site, Site] = {}
        self._mask_lines: set[Site] = set()
        self._uses = RoundingUses()
        self._stalled_sums: dict[Site, Site] = {}
        self._backward_sums: list[OpFact] = []
        self._users_casts: dict[Site, Site] = {}
        self._narrowed_by: WeakKeyDictionary[TensorId, Site] = WeakKeyDictionary()
        self._widening_lines: set[Site] = set()
        self._latest_product: OpKey | None = None

    def observe(self, fact: OpFact) -> None:
        self.causes.observe(fact)
        if fact.phase != "forward":
            if fact.op in SCATTERED_SUMS and fact.gradient_rounding is not None:
                self._backward_sums.append(fact)
            return
        key = OpKey(fact.site, tuple(operand.shape for operand in fact.inputs))
        if fact.op in CASTS and fact.inputs:
            self._note_cast(fact)
        else:
            self._note_op(fact, key)
        self._note_hazards(fact)
        self._note_attention(fact, key)
        self._uses.observe(fact)
        if fact.is_users_cast and fact.is_half and not any(operand.is_half for operand in fact.inputs):
            self._users_casts.setdefault(fact.site.whole_line, fact.site)

    def lines(self) -> list[Site]:
        """The lines that round any tensor, in the order of the run."""
        return [line for line, roundings in self.roundings.items() if roundings]

    def with_huge_logits(self, lines: list[Site]) -> list[Site]:
        """Those of `lines` whose attention logits are too large for FP16 to resolve, largest first."""
        huge = [line for line in lines if HALF.gap_at(self._attention_logits.get(line, 0)) >= thresholds.COARSE_LOGIT]
        return sorted(huge, key=lambda line: -self._attention_logits[line])

    def magnified_on(self, first: Site, lines: list[Site]) -> Site | None:
        """The next line of `first`'s module with far larger values, such as their squares.

        The digits may be lost there, when those large terms cancel.
        """
        peak = self._peak_on(first)
        if self._hazards[first] and peak <= 1:
            return None
        later = (line for line in lines[lines.index(first) :] if line.module == first.module)
        return next((line for line in later if self._peak_on(line) > thresholds.MAGNIFIED_PEAK * peak), None)

    def main_op(self, line: Site) -> str | None:
        """The op to name for a line: its product if it has one, or else the op with the largest values."""
        peaks = self._peaks_on(line)
        return max(peaks, key=lambda site: (site.op in PRODUCTS, peaks[site]), default=line).op

    def describe(self, line: Site, worst: Deviation, ties: Site | None = None) -> Signal:
        """The signal for a line whose rounding alone reproduces the error.

        `worst` is the largest deviation from FP32. `ties` is a discrete op whose scores FP16 has made equal, if any.
        """
        site, peak, cause = line._replace(op=self.main_op(line)), self._peak_on(line), self._uses.cause_for(line)
        values = worst.values()
        if self.with_huge_logits([line]):
            cause, peak = "attention", self._attention_logits[line]
            site = line._replace(op="scaled_dot_product_attention")
        elif line in self._stalled_sums:
            cause, site = "stalled-sum", self._stalled_sums[line]
        elif ties is not None:
            cause, values = "ties", values | {"reader": ties.op}
        elif worst.error >= thresholds.GROSS_ERROR and (named := self._range_fault(line, worst)):
            return named
        # Without the cast, everything on the line but a product would be FP32.
        if line in self._users_casts and cause != "attention" and site.op not in PRODUCTS:
            values, site = values | {"own_cast": True}, site if cause == "stalled-sum" else self._users_casts[line]
        values |= {"peak": peak, "spacing": HALF.gap_at(peak), "cause": cause}
        return Signal("rounding", site, values, related=() if ties is None else (ties,))

    def stalled_in_backward(self, worst: Deviation, least_error: float) -> Signal | None:
        """A signal for the first scattered sum of the backward pass that is at least `least_error` off.

        The gradient of `gather` or `index_select` is such a sum. If many rows add into one, the FP16 total grows until
        further terms round away.
        """
        for fact in self._backward_sums:
            peak, rounding = fact.extremes.magnitude, fact.gradient_rounding
            if rounding is not None and rounding.error >= least_error and peak >= HALF.smallest_normal:
                values = {"peak": peak, "spacing": HALF.gap_at(peak), "cause": "stalled-sum"}
                return Signal("rounding", fact.site, worst.values() | values, "backward")
        return None

    def _range_fault(self, line: Site, worst: Deviation) -> Signal | None:
        """A more specific signal than "rounding", if the line overflows, flushes, saturates or loses a constant."""
        on_line = (signal for signal in self.causes.signals if signal.site.whole_line == line)
        if overflows := hidden_overflows(on_line, worst.error, worst.parameter):
            return overflows[0]
        harm = {"error": worst.error, "parameter": worst.parameter}
        for hazard in self._hazards[line]:
            if hazard.kind == "saturated":
                values = harm | {"producer": str(hazard.site.op).strip("_")}
                return Signal("saturated", self._logs_after.get(line, hazard.site), values, related=(hazard.site,))
            if hazard.kind == "mask-overflow" and line not in self._mask_lines:
                return Signal("overflow", hazard.site, hazard.values | {"activations": 1})
            if hazard.kind in ("mask-overflow", "lost-constant", "rounded-bound") or self._flushes(hazard, line):
                return Signal(hazard.kind, hazard.site, hazard.values | harm)
        return None

    def _flushes(self, hazard: Hazard, line: Site) -> bool:
        return hazard.kind == "flushed" and (
            hazard.values["share"] > thresholds.NOTABLE_FLUSHED_SHARE or self._peak_on(line) < HALF.smallest_normal
        )

    def _peaks_on(self, line: Site) -> dict[Site, float]:
        return {site: peak.value for site, peak in self.causes.sizes.peaks.items() if site.whole_line == line}

    def _peak_on(self, line: Site) -> float:
        return max(self._peaks_on(line).values(), default=0.0)

    def _note_cast(self, fact: OpFact) -> None:
        line, operand = fact.site.whole_line, fact.inputs[-1]
        if operand.is_half:
            self._widening_lines.add(line)
        # The FP32 run skips this cast, so its rounding must be injected at whichever op reads the result.
        if fact.is_half and not operand.is_half:
            self._narrowed_by[fact.output] = line
            self.roundings.setdefault(line, set())
        elif operand.source is not None and operand.source in self._narrowed_by:
            self._narrowed_by[fact.output] = self._narrowed_by[operand.source]
        elif operand.is_half and operand.source is None:
            self._widened_from_storage.add(fact.output)

    def note_reads(self, site: Site, operands: tuple[Operand, ...]) -> None:
        """Record the operands of an op that a cast has rounded, or that are stored in FP16."""
        key = OpKey(site, tuple(operand.shape for operand in operands))
        for position, operand in enumerate(operands):
            if operand.source is not None and operand.source in self._narrowed_by:
                self.roundings[self._narrowed_by[operand.source]].add(RoundedTensor(key, position))
            elif operand.source in self._widened_from_storage or (operand.is_half and operand.source is None):
                self.roundings[site.whole_line].add(RoundedTensor(key, position))
                self.stored[site.whole_line].add(RoundedTensor(key, position))

    def _note_op(self, fact: OpFact, key: OpKey) -> None:
        line = fact.site.whole_line
        self.note_reads(fact.site, fact.inputs)
        if fact.is_half:
            self.roundings[line].add(RoundedTensor(key, OUTPUT))
        if fact.rounding is not None and fact.rounding.sum_error > thresholds.RERUN_TOLERANCE:
            self.roundings[line].add(RoundedTensor(key, TOTALS))
            self._stalled_sums[line] = fact.site

    def _note_hazards(self, fact: OpFact) -> None:
        for hazard in self.causes.hazards_of(fact.output):
            if hazard.age == 1:
                self._hazards[fact.site.whole_line].append(hazard)
            elif hazard.kind == "mask-overflow" and reads_masks(fact.op):
                self._mask_lines.add(hazard.site.whole_line)
            elif hazard.kind == "saturated" and fact.op in LOGS:
                self._logs_after.setdefault(hazard.site.whole_line, fact.site)

    def _note_attention(self, fact: OpFact, key: OpKey) -> None:
        line = fact.site.whole_line
        if fact.op == "bmm":
            self._latest_product = key
        if fact.attention_logit is None:
            return
        if not is_fused_attention(fact.op):
            # With dropout, the CPU takes attention apart and works on FP32 copies of the FP16 queries and keys.
            if self._latest_product is None or line not in self._widening_lines:
                return
            key = self._latest_product
        self.roundings[line] |= {RoundedTensor(key, 0), RoundedTensor(key, 1)}
        self._attention_logits[line] = max(fact.attention_logit, self._attention_logits.get(line, 0.0))
