"""How far FP16's gradients are from FP32's, beside what rounding alone would do."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from fp16doctor.recording.sketch import Squares

# Healthy parameters stay under the larger of these two; silent faults lie above 0.5.
TOLERANCE = 0.1
FLOOR_MULTIPLE = 3.0
# Past this a deviation is a fault, not a risk.
GROSS = 0.3
# With a floor this high the true gradient is zero, as for a bias before BatchNorm.
_PURE_NOISE = 0.8
# In a model with a floor above this, rounding now and then flips an attention or a routing choice, and the error
# of that one batch can be any size: wav2vec2's ranges from 2% to 200%, in FP16 and in nudged FP32 alike.
SENSITIVE = 0.02
# Noise turns a gradient; only flushing shortens it this much.
_SHRUNK = 0.25


class Deviation(NamedTuple):
    parameter: str
    error: float
    floor: float


class GradientErrors:
    """Squared norms of each parameter, summed over batches."""

    def __init__(self, squares: dict[str, Squares] | None = None) -> None:
        self.sums: dict[str, Squares] = dict(squares or {})

    def add(self, squares: dict[str, Squares]) -> None:
        for name, new in squares.items():
            old = self.sums.get(name, Squares(0.0, 0.0, 0.0))
            self.sums[name] = Squares(old.error + new.error, old.reference + new.reference, old.result + new.result)

    def error(self, names: Iterable[str]) -> float | None:
        """Of these parameters' gradients taken as one vector."""
        rows = [self.sums[name] for name in names if name in self.sums]
        reference = sum(row.reference for row in rows)
        return math.sqrt(sum(row.error for row in rows) / reference) if reference else None

    def typical_error(self, names: list[str]) -> float:
        """With each parameter counting the same, however small its gradient."""
        errors = [self.error([name]) or 0.0 for name in names]
        typical = math.sqrt(sum(error**2 for error in errors) / max(len(errors), 1))
        return typical if math.isfinite(typical) else math.inf

    def is_noise(self, name: str) -> bool:
        return (self.error([name]) or 0.0) > _PURE_NOISE

    def suspects(self, floors: "GradientErrors") -> list[str]:
        """Parameters whose error is high enough to be worth a floor."""
        return [name for name in self.sums if (self.error([name]) or 0.0) > TOLERANCE and not floors.is_noise(name)]

    def deviations(self, floors: "GradientErrors") -> list[Deviation]:
        """The unfaithful parameters, worst first."""
        found = []
        for name in self.suspects(floors):
            error, floor, sums = self.error([name]) or 0.0, floors.error([name]) or 0.0, self.sums[name]
            flushed = sums.result < _SHRUNK**2 * sums.reference and error > 1.5 * floor
            if error > FLOOR_MULTIPLE * floor or flushed:
                found.append(Deviation(name, error, floor))
        return sorted(found, key=lambda each: -each.error)


class PerBatchErrors:
    """Errors at one choice of scale, pooled over the batches and counted by batch."""

    def __init__(self, floors: GradientErrors) -> None:
        self.pool = GradientErrors()
        self._floors = floors
        self._seen: Counter[str] = Counter()
        self._wrong: Counter[str] = Counter()

    def add(self, squares: dict[str, Squares], deviations: list[Deviation]) -> None:
        self.pool.add(squares)
        self._seen.update(squares.keys())
        self._wrong.update(each.parameter for each in deviations)

    def deviations(self) -> list[Deviation]:
        """In a sensitive model, only those that most batches show."""
        return [
            each
            for each in self.pool.deviations(self._floors)
            if each.floor < SENSITIVE or 2 * self._wrong[each.parameter] > self._seen[each.parameter]
        ]
