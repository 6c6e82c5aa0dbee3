"""Compares a run's gradients and outputs with FP32's.

An error counts only if it is well above its noise floor: the error that tiny random changes to the weights cause in
FP32 itself.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from fp16doctor.analysis import thresholds
from fp16doctor.records.facts import LOSS_VALUE, OutputNorms, SquaredNorms, is_output
from fp16doctor.records.resolution import lineage


class Deviation(NamedTuple):
    """A parameter whose gradient, or an output whose value, is further from FP32's than its noise floor explains."""

    parameter: str
    error: float
    noise_floor: float

    @property
    def is_sensitive(self) -> bool:
        """Whether the noise floor is so high that a single batch's error can be any size."""
        return self.noise_floor >= thresholds.SENSITIVE_NOISE_FLOOR

    def values(self) -> dict[str, Any]:
        """The deviation as entries for `Signal.values`."""
        return {"parameter": self.parameter, "error": self.error, "floor": self.noise_floor}


class GradientErrors:
    """Errors against FP32 of each parameter's gradient and each output, kept as squared norms summed over batches.

    Noise floors are held in the same form, as the errors of an FP32 run with perturbed weights.
    """

    def __init__(self, norms: dict[str, SquaredNorms] | None = None) -> None:
        self.norms: dict[str, SquaredNorms] = {}
        # The names of each layer's parameters.
        self._layers: dict[str, list[str]] = defaultdict(list)
        self._add(norms or {})

    def add(self, other: "GradientErrors") -> None:
        self._add(other.norms)

    def _add(self, norms: dict[str, SquaredNorms]) -> None:
        for name, new in norms.items():
            if name not in self.norms and not is_output(name):
                self._layers[_layer_of(name)].append(name)
            old = self.norms.get(name, SquaredNorms(0.0, 0.0, 0.0))
            self.norms[name] = SquaredNorms(
                old.error + new.error, old.reference + new.reference, old.result + new.result
            )

    def error(self, names: Iterable[str]) -> float | None:
        """The relative error of these tensors taken as one vector. None if all are missing or zero in FP32."""
        rows = [self.norms[name] for name in names if name in self.norms]
        reference = sum(row.reference for row in rows)
        return math.sqrt(sum(row.error for row in rows) / reference) if reference else None

    def whole_error(self) -> float | None:
        """The relative error of the whole gradient, or in inference, of all outputs."""
        return self.error([name for name in self.norms if not is_output(name)] or self.norms)

    def worst_output_error(self) -> float:
        return max((self.error_of(name) for name in self.norms if is_output(name)), default=0.0)

    def error_of(self, name: str) -> float:
        """The relative error of one gradient or output. A bias counts as no more wrong than its layer as a whole.

        A bias's gradient is the plain sum of the terms that its weight's is made from. Where the loss barely depends on
        a shift, as with SSIM or before a norm, they cancel, and what is left can be off by any factor and do no harm.
        """
        own = self.error([name]) or 0.0
        is_bias = "bias" in name.rpartition(".")[2]
        return min(own, self.error(self._layers[_layer_of(name)]) or 0.0) if is_bias else own

    def typical_error(self, names: list[str]) -> float:
        """The root mean square of these tensors' errors. Each counts the same, however small its gradient."""
        typical = math.sqrt(sum(self.error_of(name) ** 2 for name in names) / max(len(names), 1))
        return typical if math.isfinite(typical) else math.inf

    def is_pure_noise(self, name: str) -> bool:
        """Whether the parameter's true gradient is zero. Only meaningful on an instance that holds noise floors."""
        return self.error_of(name) > thresholds.PURE_NOISE

    def suspects(self, noise_floors: "GradientErrors") -> list[str]:
        """The gradients and outputs whose error is above the tolerance, so that their noise floor is needed."""
        return [
            name
            for name in self.norms
            if self.error_of(name) > tolerance_for(name) and not noise_floors.is_pure_noise(name)
        ]

    def deviations(self, noise_floors: "GradientErrors") -> list[Deviation]:
        """The suspects whose error their noise floor does not explain, worst first."""
        found = []
        for name in self.suspects(noise_floors):
            error, noise_floor, norms = self.error_of(name), noise_floors.error_of(name), self.norms[name]
            shrunk = norms.result < thresholds.SHRUNK_LENGTH**2 * norms.reference
            multiple = thresholds.SHRUNK_NOISE_FLOOR_MULTIPLE if shrunk else thresholds.NOISE_FLOOR_MULTIPLE
            if error > multiple * noise_floor:
                found.append(Deviation(name, error, noise_floor))
        return sorted(found, key=lambda deviation: -deviation.error)


class PerBatchErrors:
    """The errors of many batches: pooled, and with a count of the batches on which each parameter deviated."""

    def __init__(self, noise_floors: GradientErrors) -> None:
        self.pooled = GradientErrors()
        self._noise_floors = noise_floors
        self._batches: Counter[str] = Counter()
        self._deviating_batches: Counter[str] = Counter()

    def add(self, errors: GradientErrors, deviations: list[Deviation]) -> None:
        self.pooled.add(errors)
        self._batches.update(errors.norms.keys())
        self._deviating_batches.update(deviation.parameter for deviation in deviations)

    def deviations(self) -> list[Deviation]:
        """The deviations of the pooled errors, worst first.

        One unlucky batch can dominate a sensitive parameter's pooled error, so it must also deviate on most batches.
        """
        return [
            deviation
            for deviation in self.pooled.deviations(self._noise_floors)
            if not deviation.is_sensitive
            or 2 * self._deviating_batches[deviation.parameter] > self._batches[deviation.parameter]
        ]


def tolerance_for(name: str) -> float:
    """The error up to which this gradient or output is taken to be right, whatever its noise floor."""
    return thresholds.OUTPUT_TOLERANCE if is_output(name) and name != LOSS_VALUE else thresholds.TOLERANCE


def against_spread(outputs: dict[str, OutputNorms]) -> dict[str, SquaredNorms]:
    """Each output's norms, restated so that a common offset does not hide its error.

    A forecast of 291 ± 1 that has lost its decimals is tiny beside 291. So the part of the error that varies is
    measured against how much the output varies, and only a shift of the whole is measured against its size.
    """
    restated = {}
    for name, (whole, centred, values) in outputs.items():
        spread = min(max(centred.reference, values * thresholds.LEAST_SPREAD**2), whole.reference)
        share = spread / whole.reference if whole.reference else 1.0
        shift = max(whole.error - centred.error, 0.0)
        restated[name] = SquaredNorms(centred.error + shift * share, spread, whole.result * share)
    if (loss := outputs.get(LOSS_VALUE)) is not None:
        size = max(loss.whole.reference, thresholds.LEAST_LOSS**2)
        restated[LOSS_VALUE] = SquaredNorms(loss.whole.error, size, size)
    return restated


def worst_by_module(deviations: list[Deviation], parameters: list[str]) -> dict[str, Deviation]:
    """Group deviations under the outermost modules whose parameters mostly deviate, and keep each group's worst.

    `deviations` must be sorted worst first.
    """
    total = Counter(ancestor for name in parameters for ancestor in lineage(name))
    deviating = Counter(ancestor for deviation in deviations for ancestor in lineage(deviation.parameter))
    found: dict[str, Deviation] = {}
    for deviation in deviations:
        owners = list(lineage(deviation.parameter.rpartition(".")[0]))
        mostly = [name for name in owners if deviating[name] >= thresholds.DEVIATING_PARAMETER_SHARE * total[name]]
        found.setdefault(mostly[-1] if mostly else owners[0], deviation)
    return found


def _layer_of(parameter: str) -> str:
    """The layer that owns a parameter. Weight norm and its like keep the weight in a child, `parametrizations`."""
    return f".{parameter}".rpartition(".")[0].partition(".parametrizations.")[0]
