"""What a floating-point format can hold. No other module spells out these numbers."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class FloatFormat:
    """An IEEE-style binary format, from the widths of its two fields."""

    name: str
    # The dtype's name in torch. It is a string, since reports need the limits without importing torch.
    dtype_name: str
    exponent_bits: int
    fraction_bits: int

    @functools.cached_property
    def dtype(self) -> "torch.dtype":
        import torch

        dtype: torch.dtype = getattr(torch, self.dtype_name)
        return dtype

    @functools.cached_property
    def spacing(self) -> float:
        """The gap between 1 and the next value. Every gap is this times the power of two below it."""
        return 2.0**-self.fraction_bits

    @functools.cached_property
    def largest(self) -> float:
        return (2 - self.spacing) * 2.0**self._bias

    @functools.cached_property
    def rounds_to_infinity(self) -> float:
        """The least magnitude that a cast turns into infinity: half a gap above the largest value."""
        return (2 - self.spacing / 2) * 2.0**self._bias

    @functools.cached_property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self._bias)

    @functools.cached_property
    def smallest_subnormal(self) -> float:
        return self.smallest_normal * self.spacing

    @functools.cached_property
    def flushes_to_zero(self) -> float:
        """Below half the smallest subnormal, round-to-nearest gives zero."""
        return self.smallest_subnormal / 2

    @functools.cached_property
    def octaves(self) -> int:
        """How many powers of two lie between the smallest value and the largest."""
        return 2 * self._bias + self.fraction_bits

    def gap_at(self, value: float) -> float:
        """The distance between the two neighbouring values that `value` lies between."""
        return power_of_two_below(max(abs(value), self.smallest_normal)) * self.spacing

    def rounded(self, value: float) -> float:
        """The nearest value of the format, as a cast gives it."""
        if math.isnan(value) or abs(value) >= self.rounds_to_infinity:
            return value * math.inf
        return round(value / self.gap_at(value)) * self.gap_at(value)

    @functools.cached_property
    def _bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1


FP16 = FloatFormat("FP16", "float16", exponent_bits=5, fraction_bits=10)
BF16 = FloatFormat("bfloat16", "bfloat16", exponent_bits=8, fraction_bits=7)
# By the name that maps and `--dtype` use.
FORMATS = {"fp16": FP16, "bf16": BF16}
# The 16-bit format that is being judged: FP16, except inside `judging`. The runtime goes by its map instead.
HALF = dataclasses.replace(FP16)


@contextlib.contextmanager
def judging(name: str) -> Iterator[None]:
    """Make HALF the format of this name inside the block.

    HALF is changed in place and for the whole process, since a backward pass may run on another thread.
    """
    before = dict(vars(HALF))
    vars(HALF).clear()
    vars(HALF).update(vars(FORMATS[name]))
    try:
        yield
    finally:
        vars(HALF).clear()
        vars(HALF).update(before)


def reworded(text: str) -> str:
    """Replace "FP16" in a message of ours with the name of the format that is being judged."""
    return text.replace("FP16", HALF.name)


def power_of_two_below(value: float) -> float:
    """The largest power of two that is not above `value`."""
    return math.ldexp(0.5, math.frexp(value)[1])
