"""Samples of what modules return, small enough to keep for every batch."""

import math
from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp16doctor.recording.ranges import even_stride
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.facts import OutputNorms, SquaredNorms, output_name
from fp16doctor.torch_support import private
from fp16doctor.torch_support.trees import measurable_in

_SAMPLE_SIZE = 4096
# For each module. A loop may call one thousands of times.
_MOST_OUTPUTS = 32
# With fewer sampled values than this, a channel's mean is mostly those values themselves.
_FEWEST_IN_A_CHANNEL = 4


class OutputSample(NamedTuple):
    """Evenly spaced values of one tensor that a module returned."""

    shape: tuple[int, ...]
    values: Tensor


OutputSamples = dict[str, OutputSample]


class OutputSampler:
    """A ModuleTracker's listener. It samples the outermost modules' outputs, or with `inner` every module's.

    In training, outputs with no gradient are left out: those are predictions, which one flipped choice can reorder.
    """

    def __init__(self, tracker: ModuleTracker, inner: bool = False, needs_grad: bool = True) -> None:
        self.samples: OutputSamples = {}
        self._tracker, self._inner, self._needs_grad = tracker, inner, needs_grad
        self._counts: Counter[str] = Counter()

    def on_output(self, name: str, module: nn.Module, output: Any) -> None:
        if private.running_node() is not None or not (self._inner or self._tracker.depth == 1):
            return
        self.add(name, (tensor for tensor in measurable_in(output) if tensor.requires_grad or not self._needs_grad))

    def add(self, name: str, tensors: Iterable[Tensor]) -> None:
        for tensor in islice(tensors, _MOST_OUTPUTS - self._counts[name]):
            self.samples[output_name(name, self._counts[name])] = sample_of(tensor)
            self._counts[name] += 1


def sample_of(tensor: Tensor) -> OutputSample:
    with private.without_modes():
        values = tensor.detach().reshape(-1)[:: even_stride(tensor.numel(), _SAMPLE_SIZE)]
        return OutputSample(tuple(tensor.shape), values.to(torch.float64, copy=True))


def compare(result: OutputSamples, reference: OutputSamples, mask_below: float) -> dict[str, OutputNorms]:
    """The distances between two runs' outputs, for those that have the same shape in both.

    Values under `mask_below` are masks, which are as negative as their dtype allows, and are skipped.
    """
    names = [name for name, wanted in reference.items() if name in result and result[name].shape == wanted.shape]
    rows = []
    for name in names:
        counts = reference[name].values.isfinite() & (reference[name].values > mask_below)
        got, wanted = ((samples[name].values * counts).nan_to_num(0.0, 0.0, 0.0) for samples in (result, reference))
        whole = torch.stack([got - wanted, wanted, got])
        squares = torch.cat([whole, _centred(whole, counts, reference[name].shape), counts[None]]).square().sum(1)
        rows.append(squares.to(reference[names[0]].values.device))
    return {
        name: OutputNorms(SquaredNorms(*row[:3]), SquaredNorms(*row[3:6]), int(row[6]))
        for name, row in zip(names, torch.stack(rows).tolist() if rows else [], strict=True)
    }


def _centred(samples: Tensor, counts: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Each row of `samples`, from a tensor of this shape, less the mean of each channel. Only `counts` take part.

    Channels lie along the second axis or the last, and nothing says which, so both are centred.
    """
    positions = torch.arange(len(counts), device=counts.device) * even_stride(math.prod(shape), _SAMPLE_SIZE)
    axes = sorted({1, len(shape) - 1}) if len(shape) > 1 else []
    channels = [(shape[axis], positions // math.prod(shape[axis + 1 :]) % shape[axis]) for axis in axes]
    for size, channel in [(1, torch.zeros_like(positions)), *channels]:
        if size == 1 or len(counts) >= _FEWEST_IN_A_CHANNEL * size:
            totals = samples.new_zeros(len(samples) + 1, size).index_add_(
                1, channel, torch.cat([samples, counts[None]])
            )
            samples = (samples - (totals[:-1] / totals[-1].clamp(min=1))[:, channel]) * counts
    return samples
