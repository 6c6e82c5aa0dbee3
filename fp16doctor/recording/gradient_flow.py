"""Follows one backward pass through hooks on its graph, which die with the graph."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp16doctor.analysis.thresholds import STARVED_PEAK
from fp16doctor.recording.ops import has_values
from fp16doctor.torch_support import private

# A gradient this small can flush whole in one op. From a larger one, a zero is a true zero.
_FRAIL = 2.0**-10

Gradients = Sequence[Tensor | None]


class FirstNonFinite(NamedTuple):
    node: int
    # Whether it is non-finite at the scaler's floor too.
    at_any_scale: bool


class GradientFlowProbe:
    """`shrink` is the lowest scale over the present one."""

    def __init__(self, loss: Tensor, shrink: float) -> None:
        self.peak = 0.0
        self.birth: FirstNonFinite | None = None
        self._shrink = shrink
        self._fed: set[Any] = set()
        self._starved: set[Any] = set()
        self._leaves: dict[Tensor, Any] = {}
        seen, waiting = set(), [loss.grad_fn]
        while waiting:
            node = waiting.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            if hasattr(node, "variable"):
                self._leaves[node.variable] = node
            else:
                node.register_hook(self._after_node)

    def is_starved(self, weight: Tensor) -> bool | None:
        """Whether all the gradient that reached it had flushed. None if none came its way."""
        node = self._leaves.get(weight)
        return False if node in self._fed else True if node in self._starved else None

    def _after_node(self, made: Gradients, given: Gradients) -> None:
        node = private.running_node()
        incoming = functools.reduce(_larger, map(_peak, given), 0.0)
        starved = node in self._starved and node not in self._fed
        for gradient, (target, _) in zip(made, node.next_functions, strict=False):
            peak, is_half = _peak(gradient), gradient is not None and gradient.dtype == torch.float16
            if not math.isfinite(peak):
                if self.birth is None and math.isfinite(incoming):
                    self.birth = FirstNonFinite(private.node_number(node), self._fails_at_floor(node, given))
            elif starved or (is_half and peak < STARVED_PEAK and (peak > 0 or 0 < incoming < _FRAIL)):
                self._starved.add(target)
            elif peak > 0:
                self._fed.add(target)
            if is_half and math.isfinite(peak):
                self.peak = max(self.peak, peak)

    def _fails_at_floor(self, node: Any, given: Gradients) -> bool:
        if self._shrink >= 1:
            return True
        try:
            again = node(*(None if each is None else each * self._shrink for each in given))
        except (RuntimeError, TypeError):
            # Custom and checkpointed nodes cannot run twice; the scaler will find out by backing off.
            return False
        return not all(math.isfinite(_peak(each)) for each in (again if isinstance(again, tuple) else (again,)))


def _peak(gradient: Tensor | None) -> float:
    return float(gradient.detach().abs().max()) if gradient is not None and has_values(gradient) else 0.0


def _larger(first: float, second: float) -> float:
    return second if math.isnan(second) or second > first else first
