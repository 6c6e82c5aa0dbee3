"""Samples of what modules return, small enough to keep for every batch."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp16doctor.recording.ranges import even_stride
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.facts import SquaredNorms, output_name
from fp16doctor.torch_support import private
from fp16doctor.torch_support.trees import measurable_in

_SAMPLE_SIZE = 4096
# For each module. A loop may call one thousands of times.
_MOST_OUTPUTS = 32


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
            with private.without_modes():
                values = tensor.detach().reshape(-1)[:: even_stride(tensor.numel(), _SAMPLE_SIZE)]
                sample = OutputSample(tuple(tensor.shape), values.to(torch.float64, copy=True))
            self.samples[output_name(name, self._counts[name])] = sample
            self._counts[name] += 1


def compare(result: OutputSamples, reference: OutputSamples, mask_below: float) -> dict[str, SquaredNorms]:
    """Of the outputs that have one shape in both runs. A mask is as negative as its dtype allows, and is skipped."""
    names = [name for name, wanted in reference.items() if name in result and result[name].shape == wanted.shape]
    norms = []
    for name in names:
        counts = reference[name].values.isfinite() & (reference[name].values > mask_below)
        got, wanted = ((samples[name].values * counts).nan_to_num(0.0, 0.0, 0.0) for samples in (result, reference))
        norms += [vector.norm().to(reference[names[0]].values.device) for vector in (got - wanted, wanted, got)]
    rows = torch.stack(norms).square().view(-1, 3).tolist() if norms else []
    return {name: SquaredNorms(*row) for name, row in zip(names, rows, strict=True)}
