"""How large each op's values really are, once masks and dropout are set aside."""

import math
from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fp16doctor.analysis.thresholds import MASK_ASYMMETRY, MASK_MAGNITUDE
from fp16doctor.records.facts import Extremes, OpFact, TensorId
from fp16doctor.records.op_kinds import CASTS, PRODUCTS
from fp16doctor.records.profile import Site


class Peak(NamedTuple):
    """The largest magnitude that an op gave, and the largest among the FP16 results that it read."""

    value: float
    input_value: float


class TensorSize(NamedTuple):
    """A recorded tensor's peak, and the op that it is attributed to."""

    site: Site
    peak: float
    # How many activations that op read: one for a layer, two for a product such as attention's.
    activations_read: int
    # False for a weight's FP16 copy.
    is_activation: bool
    is_dropout_mask: bool


def peak_without_masks(op: str | None, extremes: Extremes) -> float:
    """The largest magnitude, not counting the hugely negative values that hide positions from attention."""
    low, high = extremes
    # `baddbmm` is how attention adds its mask inside the product.
    may_hold_mask = op not in PRODUCTS or op == "baddbmm"
    if may_hold_mask and (low == -math.inf or -low > MASK_ASYMMETRY * high) and low < -MASK_MAGNITUDE:
        return max(high, 0.0)
    return extremes.magnitude


def is_weight_cast(fact: OpFact) -> bool:
    return fact.site.op in CASTS and any(operand.is_parameter for operand in fact.inputs)


class PeakTracker:
    """Keeps the largest peak of each FP16 op of the forward pass.

    Dropout only rescales what it is given, so its peak, and an overflow inside it, belong to the op before it.
    """

    def __init__(self, facts: Iterable[OpFact] = ()) -> None:
        self.peaks: dict[Site, Peak] = {}
        # Whether every result has been finite, not counting masks of -inf.
        self.all_finite = True
        self._sizes: WeakKeyDictionary[TensorId, TensorSize] = WeakKeyDictionary()
        for fact in facts:
            self.add(fact)

    def add(self, fact: OpFact) -> None:
        sizes, peak = self.input_sizes(fact), peak_without_masks(fact.site.op, fact.extremes)
        self.all_finite = self.all_finite and math.isfinite(peak)
        if (source := self.before_dropout(fact)) is not None:
            self._sizes[fact.output] = source._replace(is_dropout_mask=False)
            return
        from_masks = len(sizes) == len(fact.inputs) > 0 and all(size.is_dropout_mask for size in sizes)
        is_mask = fact.site.op == "bernoulli" or (from_masks and fact.site.op == "div")
        self._sizes[fact.output] = TensorSize(
            fact.site, peak, self.activations_read(fact), not is_weight_cast(fact), is_mask
        )
        known = self.peaks.get(fact.site)
        if fact.phase == "forward" and fact.is_half and math.isfinite(peak) and (known is None or peak > known.value):
            halves = self.input_sizes(fact._replace(inputs=tuple(one for one in fact.inputs if one.is_half)))
            self.peaks[fact.site] = Peak(peak, max((size.peak for size in halves), default=0.0))

    def before_dropout(self, fact: OpFact) -> TensorSize | None:
        """If this op applies dropout, the size of the tensor that it applies it to."""
        sizes = self.input_sizes(fact)
        # A GPU has one fused op for it. The CPU draws a mask, divides it and multiplies.
        if fact.site.op == "native_dropout" or (fact.site.op == "mul" and any(one.is_dropout_mask for one in sizes)):
            return max(sizes, key=lambda size: (not size.is_dropout_mask, size.peak), default=None)
        return None

    def activations_read(self, fact: OpFact) -> int:
        return sum(size.is_activation for size in self.input_sizes(fact))

    def input_sizes(self, fact: OpFact) -> list[TensorSize]:
        sources = (operand.source for operand in fact.inputs)
        return [size for source in sources if source is not None and (size := self._sizes.get(source))]
