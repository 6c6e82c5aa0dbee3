"""Collects each module's activation, gradient and weight-gradient ranges, through hooks."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fp16doctor.formats import HALF
from fp16doctor.records.ranges import Range
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values, in_memory_order, min_and_max
from fp16doctor.torch_support.trees import measurable_in

# Larger tensors are counted from an even sample, which gives any share to within 1%. Their maximum is still exact.
MOST_COUNTED, _SAMPLE = 2**15, 2**14
# Bins 0 to 255 are FP32's exponent field: zero first, non-finite last. Then come the count of those that
# overflow FP16, the smallest magnitude and the largest.
_BINS, _BIAS = 256, 127
_OVERFLOWED, _MIN, _MAX = _BINS, _BINS + 1, _BINS + 2

Key = tuple[str, str]


def measure(tensor: Tensor, scale: float = 1.0) -> Tensor:
    """The range of `tensor / scale` as one row of numbers, on the tensor's device."""
    tensor = tensor.detach()
    values = _sample(tensor).float().abs()
    ends = torch.stack(min_and_max(tensor)).float().abs() if len(values) < tensor.numel() else None
    # This runs for each layer of each step, so every op that it can leave out counts.
    if scale != 1:
        values, ends = values / scale, None if ends is None else ends / scale
    exponents = (values.view(torch.int32) >> 23 & 0xFF).long()
    finite = values.nan_to_num_(0.0, 0.0)
    overflowed = (finite >= HALF.rounds_to_infinity).sum(0, keepdim=True)
    # Not `bincount`, which reads its input's maximum back from a GPU.
    counts = exponents.new_zeros(_BINS).scatter_add_(0, exponents, exponents.new_ones(()).expand_as(exponents))
    smallest = torch.threshold(finite, 0.0, math.inf).amin(0, keepdim=True)
    largest = (finite if ends is None else torch.cat([finite, ends.nan_to_num_(0.0, 0.0)])).amax(0, keepdim=True)
    counts = torch.cat([counts, overflowed]).double()
    return torch.cat([counts if ends is None else counts * (tensor.numel() / len(values)), smallest, largest])


def to_range(row: np.ndarray) -> Range:
    """The Range for a row from `measure`, or for several that were pooled."""
    counts = {index - _BIAS: round(row[index]) for index in (np.flatnonzero(row[1 : _BINS - 1]) + 1).tolist()}
    largest = float(row[_MAX]) if counts or row[0] else None
    # A sample may miss the one value that matters most.
    if largest and largest >= 2.0 ** (1 - _BIAS):
        counts.setdefault(math.floor(math.log2(largest)), 1)
    overflowed = max(round(row[_OVERFLOWED]), int((largest or 0) >= HALF.rounds_to_infinity))
    smallest = float(row[_MIN]) if math.isfinite(row[_MIN]) else largest
    return Range(smallest, largest, counts, round(row[0]), round(row[_BINS - 1]), overflowed)


def even_stride(count: int, most: int) -> int:
    """A stride that takes at most `most` of `count` values. Sharing no factor with it, it visits every channel."""
    stride = -(-count // most)
    while math.gcd(stride, count) != 1:
        stride += 1
    return stride


def _sample(tensor: Tensor) -> Tensor:
    if tensor.numel() <= MOST_COUNTED:
        return tensor.reshape(-1)
    return in_memory_order(tensor).reshape(-1)[:: even_stride(tensor.numel(), _SAMPLE)]


class RangeCollector:
    """Pools ranges over steps. `on_output` is a ModuleTracker's listener, and `flush` ends each step."""

    def __init__(self) -> None:
        # The loss scale that gradients arrive under.
        self.scale = 1.0
        self._pending: list[tuple[Key, Tensor]] = []
        self._rows: dict[Key, np.ndarray] = {}

    def on_output(self, name: str, module: nn.Module, output: Any) -> None:
        recomputing = private.running_node() is not None
        for tensor in measurable_in(output):
            if not recomputing:
                self._add((name, "activation"), 1.0, tensor)
            # A hook on a parameter would outlive the step.
            if tensor.grad_fn is not None:
                tensor.register_hook(functools.partial(self._add_gradient, name))

    def add_weight_gradients(self, names: Mapping[nn.Module, str]) -> None:
        for module, name in names.items():
            for weight in module.parameters(recurse=False):
                gradient = (
                    weight.grad.coalesce().values()
                    if weight.grad is not None and weight.grad.is_sparse
                    else weight.grad
                )
                if gradient is not None and has_values(gradient):
                    self._add((name, "weight_gradient"), self.scale, gradient)

    def discard_step(self) -> None:
        """Forget what was measured since the last `flush`."""
        self._pending = []

    def flush(self) -> None:
        """Read the step's rows back from the device, all at once."""
        pending, self._pending = self._pending, []
        rows: Any = torch.stack([row.to(pending[0][1].device) for _, row in pending]).cpu().numpy() if pending else []
        for (key, _), row in zip(pending, rows, strict=True):
            old = self._rows.setdefault(key, np.array([0.0] * _MIN + [math.inf, 0.0]))
            old[:_MIN] += row[:_MIN]
            old[_MIN], old[_MAX] = min(old[_MIN], row[_MIN]), max(old[_MAX], row[_MAX])

    def ranges(self) -> dict[str, dict[str, Range]]:
        """The pooled ranges, by module name and then by kind."""
        found: dict[str, dict[str, Range]] = defaultdict(dict)
        for (name, kind), row in self._rows.items():
            found[name][kind] = to_range(row)
        return dict(found)

    def _add_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and has_values(gradient):
            self._add((name, "gradient"), self.scale, gradient)

    def _add(self, key: Key, scale: float, tensor: Tensor) -> None:
        with private.without_modes(), private.autocast_excluded():
            self._pending.append((key, measure(tensor, scale)))
