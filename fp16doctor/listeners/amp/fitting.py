"""Finds a loss scale at which a backward pass does not overflow, by trying it.

A training step that overflows is skipped. A saliency map or an attack has nothing to skip, and needs its gradient.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp16doctor.formats import power_of_two_below
from fp16doctor.recording.gradient_flow import graph_nodes
from fp16doctor.records.scaling import DEFAULT_SCALE
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import is_plain, widen

# Each trial costs a backward pass, so the scale falls faster than a scaler's does.
_BACKOFF = 1 / 16
# What overflows even here has another cause than the scale.
_LOWEST_SCALE = 2.0**-12
# Gradients that peak at this or above keep their digits in FP16 with no scale.
_LARGE_ENOUGH = 2.0**-10


class Trials:
    """Runs the pass from `outputs` to `targets`, starting from `seeds`, and leaves the graph and each `.grad` alone."""

    def __init__(self, outputs: Sequence[Any], seeds: Sequence[Tensor | None], targets: Sequence[Any]) -> None:
        self._outputs, self._targets = outputs, targets
        self._seeds: Any = [*seeds, *[None] * (len(outputs) - len(seeds))]

    def are_possible(self) -> bool:
        """Whether the pass can be made twice. A custom backward may use up its state, or wait for other ranks."""
        tensors = [*self._outputs, *self._targets]
        if private.is_transforming() or not self._targets or not all(is_plain(one) for one in tensors):
            return False
        shapes_match = all(
            output.numel() == 1 if seed is None else seed.shape == output.shape
            for output, seed in zip(self._outputs, self._seeds, strict=False)
        )
        nodes = (node for output in self._outputs for node in graph_nodes(output))
        return shapes_match and all(one.requires_grad for one in tensors) and all(map(private.is_repeatable, nodes))

    def highest(self, scale: float) -> float | None:
        """A scale of at most `scale` at which the gradients are finite. None if there is none."""
        while scale >= _LOWEST_SCALE:
            if math.isfinite(self._peak(scale)):
                return scale
            scale *= _BACKOFF
        return None

    def balanced(self) -> float | None:
        """A scale for gradients that keep their graph, which brings small ones near 1.

        The later pass through that graph is divided by this scale, so any more would flush that one instead.
        """
        peak = self._peak(1.0)
        if peak >= _LARGE_ENOUGH:
            return 1.0 if math.isfinite(peak) else self.highest(_BACKOFF)
        return self.highest(power_of_two_below(1 / max(peak, 1 / DEFAULT_SCALE)))

    def _peak(self, scale: float) -> float:
        """The largest scaled gradient, or infinity."""
        with private.without_modes(), torch.enable_grad():
            outputs = [widen(output) * scale for output in self._outputs]
            found = torch.autograd.grad(outputs, self._targets, self._seeds, retain_graph=True, allow_unused=True)
            return peak_of_all([gradient for gradient in found if gradient is not None])


def peak_of_all(gradients: Sequence[Tensor]) -> float:
    """The largest magnitude in these, with one read from the device. Infinite for NaN too."""
    with private.without_modes():
        values = [one.coalesce().values() if one.is_sparse else one.detach() for one in gradients]
        peaks = [one.abs().max().double() for one in values if is_plain(one) and one.numel()]
        peak = float(torch.stack([one.to(peaks[0].device) for one in peaks]).max()) if peaks else 0.0
    return math.inf if math.isnan(peak) else peak
