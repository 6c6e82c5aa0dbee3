"""How large a tensor's values are, reduced to a few numbers."""

import math
from dataclasses import dataclass, field
from typing import Any

from fp16doctor.formats import HALF


@dataclass(frozen=True)
class Range:
    """The distribution of a tensor's magnitudes.

    `min`, `max` and `histogram` cover finite values, and `histogram[e]` counts those from 2^e up to 2^(e+1).
    `overflowed` counts those that the 16-bit format would round to infinity.
    """

    min: float | None = None
    max: float | None = None
    histogram: dict[int, int] = field(default_factory=dict)
    zeros: int = 0
    non_finite: int = 0
    overflowed: int = 0

    @property
    def count(self) -> int:
        return sum(self.histogram.values()) + self.zeros + self.non_finite

    def share_below(self, magnitude: float) -> float:
        """The share of all values that are not zero and lie below `magnitude`, which must be a power of two."""
        small = sum(count for exponent, count in self.histogram.items() if 2.0**exponent < magnitude)
        return small / max(self.count, 1)

    def underflow_error(self, scale: float) -> float:
        """Estimate the relative error that underflow in FP16 causes in these values, once multiplied by `scale`."""
        energy = lost = 0.0
        for exponent, count in self.histogram.items():
            square = 2 * (2.0**exponent * scale) ** 2
            energy += count * square
            # Rounding to a grid of step s leaves a mean squared error of s^2 / 12.
            lost += count * min(square, HALF.smallest_subnormal**2 / 12)
        return math.sqrt(lost / energy) if energy else 0.0

    def to_dict(self) -> dict[str, Any]:
        flushed = self.share_below(HALF.flushes_to_zero)
        return {
            "min": self.min,
            "max": self.max,
            "count": self.count,
            "zeros": self.zeros,
            "non_finite": self.non_finite,
            "overflowed": self.overflowed / max(self.count, 1),
            "subnormal": self.share_below(HALF.smallest_normal) - flushed,
            "flushed": flushed,
            "histogram": {str(exponent): count for exponent, count in sorted(self.histogram.items())},
        }
