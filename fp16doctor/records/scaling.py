"""Loss scales: the settings, the rule that moves the scale, and the window that it should stay in."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fp16doctor.formats import power_of_two_below

# Where a stock GradScaler starts.
DEFAULT_SCALE = 65536.0
# The scale is held in an FP32 tensor, and must stay finite there.
LARGEST_SCALE = 2.0**127
# The smallest normal FP32 number. As `min_scale` it means no floor, as in a stock GradScaler.
NO_FLOOR = 2.0**-126
# Gradients that overflow even at this scale have a cause of their own, and a lower one would flush all the others.
_LOWEST_USEFUL_SCALE = 2.0**-10
# A suggested scale survives four halvings before gradients flush, and a batch with four times the usual gradient.
_ROOM_TO_BACK_OFF = 16
ROOM_TO_OVERFLOW = 4


class ScaleState(NamedTuple):
    """The loss scale, with the counts of good steps and of overflows in a row that move it."""

    scale: float
    good_steps: int = 0
    overflows: int = 0


@dataclass(frozen=True)
class ScalerSettings:
    """A GradScaler's four settings, with bounds for the scale and how many overflows it takes to back off."""

    init_scale: float = DEFAULT_SCALE
    growth_factor: float = 2.0
    backoff_factor: float = 0.5
    growth_interval: int = 2000
    hysteresis: int = 1
    min_scale: float = NO_FLOOR
    max_scale: float | None = None

    @property
    def lowest_useful(self) -> float:
        """The scale at and below which an overflow cannot be blamed on the scale."""
        return max(self.min_scale, _LOWEST_USEFUL_SCALE)

    def advance(self, state: ScaleState, overflowed: bool) -> ScaleState:
        """The state after one step. The scale backs off from the `hysteresis`-th overflow in a row."""
        if overflowed:
            overflows = state.overflows + 1
            factor = self.backoff_factor if overflows >= self.hysteresis else 1.0
            return ScaleState(self.clamp(state.scale * factor), 0, overflows)
        if state.good_steps + 1 >= self.growth_interval:
            return ScaleState(self.clamp(state.scale * self.growth_factor))
        return ScaleState(state.scale, state.good_steps + 1)

    def clamp(self, scale: float) -> float:
        return min(max(scale, self.min_scale), self.max_scale or LARGEST_SCALE)


@dataclass(frozen=True)
class ScaleWindow:
    """The range of usable loss scales. Below `min` gradients flush to zero, and above `max` they overflow."""

    min: float
    max: float

    @property
    def width(self) -> float:
        return self.max / self.min

    @property
    def suggested(self) -> float:
        """The starting scale: the nearest to GradScaler's default that leaves room on both sides.

        A window too narrow for that gets its geometric middle.
        """
        lowest, highest = self.min * _ROOM_TO_BACK_OFF, self.max / ROOM_TO_OVERFLOW
        if lowest > highest:
            return power_of_two_below(math.sqrt(self.min * self.max))
        return min(max(DEFAULT_SCALE, lowest), highest)

    def to_dict(self) -> dict[str, float]:
        return {"min": self.min, "max": self.max, "suggested": self.suggested}
