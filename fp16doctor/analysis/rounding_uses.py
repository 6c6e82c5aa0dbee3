"""Finds what later ops do with a line's rounded values, which says why the rounding matters and what cures it."""

from typing import NamedTuple
from weakref import WeakKeyDictionary

from fp16doctor.analysis.thresholds import CANCELLED_FACTOR, CAUSE_REACH, COARSE_ANGLE
from fp16doctor.formats import HALF
from fp16doctor.records.facts import Extremes, OpFact, TensorId
from fp16doctor.records.op_kinds import SHIFTS
from fp16doctor.records.profile import Site

# Ops that subtract the mean or the maximum from their input.
_CENTRING = frozenset({
    "var", "var_mean", "std", "native_layer_norm", "native_batch_norm", "native_group_norm", "_softmax", "_log_softmax",
    "_safe_softmax",
})  # fmt: skip


class _Origins(NamedTuple):
    """A tensor's extremes, and the lines whose rounding it carries, each with how many ops ago that was."""

    extremes: Extremes
    ages: dict[Site, int]


class RoundingUses:
    """Follows each rounded tensor for a few ops, and notes the first use that magnifies its error."""

    def __init__(self) -> None:
        self._uses: dict[Site, str] = {}
        self._origins: WeakKeyDictionary[TensorId, _Origins] = WeakKeyDictionary()

    def observe(self, fact: OpFact) -> None:
        sources = (operand.source for operand in fact.inputs)
        inputs = [self._origins[source] for source in sources if source is not None and source in self._origins]
        inherited = sorted((pair for origins in inputs for pair in origins.ages.items()), key=lambda pair: -pair[1])
        ages = {line: age + 1 for line, age in inherited if age < CAUSE_REACH}
        if (use := _magnifying_use(fact, [origins.extremes for origins in inputs])) is not None:
            for line in ages:
                self._uses.setdefault(line, use)
        if fact.is_half:
            ages[fact.site.whole_line] = 0
        self._origins[fact.output] = _Origins(fact.extremes, ages)

    def cause_for(self, line: Site) -> str:
        """Why the line's rounding matters: "positions" (it reaches a sine or a cosine), "cancellation" or "unknown"."""
        return self._uses.get(line, "unknown")


def _magnifying_use(fact: OpFact, inputs: list[Extremes]) -> str | None:
    finite = [extremes for extremes in inputs if extremes.are_finite]
    largest = max((extremes.magnitude for extremes in finite), default=0.0)
    if fact.op in ("sin", "cos") and HALF.gap_at(largest) >= COARSE_ANGLE:
        return "positions"
    if fact.op in SHIFTS and largest > CANCELLED_FACTOR * fact.extremes.magnitude:
        return "cancellation"
    if fact.op in _CENTRING and finite and largest > CANCELLED_FACTOR * (finite[0].high - finite[0].low):
        return "cancellation"
    return None
