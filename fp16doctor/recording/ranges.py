"""Collects each module's activation, gradient and weight-gradient ranges, through hooks."""

import functools
import math
import threading
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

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

# Samples wait on the device in one buffer of 8 MB. Tensors of their own would fragment the memory between activations.
_BUFFER_SIZE = 2**21

Key = tuple[str, str]


class _Sample(NamedTuple):
    """Where the buffer has values of a tensor of `size` elements. If they are not all of it, its extremes follow."""

    key: Key
    scale: float
    size: int
    place: slice


def _sampled(tensor: Tensor) -> Tensor:
    """The values to keep of a tensor."""
    if tensor.numel() <= MOST_COUNTED:
        return tensor.reshape(-1)
    picked = in_memory_order(tensor).reshape(-1)[:: even_stride(tensor.numel(), _SAMPLE)]
    return torch.cat([picked, torch.stack(min_and_max(tensor))])


def _row(sample: _Sample, values: np.ndarray) -> np.ndarray:
    """Count the sample's `values` into bins. This is NumPy, whose calls cost a fraction of torch's."""
    with np.errstate(all="ignore"):
        sizes = np.abs(values if sample.scale == 1 else values / np.float32(sample.scale))
    counted = sizes if sample.size <= MOST_COUNTED else sizes[:-2]
    # The bits of a magnitude sort as it does, with infinity and NaN last.
    bits = counted.view(np.uint32)
    row = np.bincount(bits >> 23, minlength=_MAX + 1) * (sample.size / len(bits))
    largest = sizes.max()
    row[_MAX] = largest if math.isfinite(largest) else sizes.max(initial=0.0, where=np.isfinite(sizes))
    # Less one, a zero wraps around to the largest number, and so is never the least.
    smallest = counted[(bits - 1).argmin()]
    row[_MIN] = smallest if 0 < smallest < math.inf else math.inf
    if row[_MAX] >= HALF.rounds_to_infinity:
        row[_OVERFLOWED] = (np.isfinite(counted) & (counted >= HALF.rounds_to_infinity)).mean() * sample.size
    return row


def _to_range(row: np.ndarray) -> Range:
    """The Range for one row, or for several that were pooled."""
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


class RangeCollector:
    """Pools ranges over steps. `on_output` is a ModuleTracker's listener, and `flush` ends each step."""

    def __init__(self) -> None:
        # The loss scale that gradients arrive under.
        self.scale = 1.0
        self._waiting: list[_Sample] = []
        self._buffer: Tensor | None = None
        # Each card's backward pass has a thread of its own.
        self._lock = threading.Lock()
        self._step_rows: list[tuple[Key, np.ndarray]] = []
        self._rows: dict[Key, np.ndarray] = {}

    def on_output(self, name: str, module: nn.Module, output: Any) -> None:
        # While TorchScript traces, sizes are tensors, and our ops would become part of its graph.
        if torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return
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
        self._waiting, self._step_rows = [], []

    def flush(self) -> None:
        """Add the step's measurements to the pool."""
        with self._lock:
            self._fetch()
        rows, self._step_rows = self._step_rows, []
        for key, row in rows:
            old = self._rows.setdefault(key, np.array([0.0] * _MIN + [math.inf, 0.0]))
            old[:_MIN] += row[:_MIN]
            old[_MIN], old[_MAX] = min(old[_MIN], row[_MIN]), max(old[_MAX], row[_MAX])

    def ranges(self) -> dict[str, dict[str, Range]]:
        """The pooled ranges, by module name and then by kind."""
        found: dict[str, dict[str, Range]] = defaultdict(dict)
        for (name, kind), row in self._rows.items():
            found[name][kind] = _to_range(row)
        return dict(found)

    def largest(self, kind: str) -> float:
        """The largest finite magnitude of this kind in any module."""
        return max((float(row[_MAX]) for key, row in self._rows.items() if key[1] == kind), default=0.0)

    def _add_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and has_values(gradient):
            self._add((name, "gradient"), self.scale, gradient)

    @property
    def _used(self) -> int:
        return self._waiting[-1].place.stop if self._waiting else 0

    def _add(self, key: Key, scale: float, tensor: Tensor) -> None:
        with self._lock, private.without_modes(), private.autocast_excluded():
            values = _sampled(tensor.detach())
            if self._buffer is None:
                # A tensor made in inference mode could not be written to outside it.
                with torch.inference_mode(False):
                    self._buffer = torch.empty(_BUFFER_SIZE, dtype=torch.float32, device=values.device)
            if self._used + len(values) > _BUFFER_SIZE:
                self._fetch()
            place = slice(self._used, self._used + len(values))
            self._buffer[place] = values
            self._waiting.append(_Sample(key, scale, tensor.numel(), place))

    def _fetch(self) -> None:
        """Read the waiting samples from the device, all at once, and count them."""
        if self._buffer is None or not self._waiting:
            return
        with private.without_modes():
            values = self._buffer[: self._used].cpu().numpy()
        waiting, self._waiting = self._waiting, []
        self._step_rows += [(sample.key, _row(sample, values[sample.place])) for sample in waiting]
