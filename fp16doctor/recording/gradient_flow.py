"""Follows one backward pass through hooks on its graph, which die with the graph."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp16doctor.errors import errors_to
from fp16doctor.formats import HALF
from fp16doctor.recording.readings import Readings
from fp16doctor.records.facts import FirstNonFinite, GradientEdge
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values

Gradients = Sequence[Tensor | None]


def graph_nodes(loss: Tensor) -> Iterator[Any]:
    """Every autograd node behind `loss`, apart from those that only accumulate into a leaf."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and not hasattr(node, "variable"):
            seen.add(node)
            waiting += [target for target, _ in node.next_functions]
            yield node


class GradientFlowProbe:
    """Records the size of each gradient on its way from `loss` to the parameters. Make it before `backward`.

    With `min_scale_ratio`, the scaler's lowest scale over its present one, the first node to give a non-finite
    gradient is run again at that scale, to see whether backing off can help. That takes a read from the device
    for every node. With `on_error`, an error in measuring goes there, and the backward pass goes on.
    """

    def __init__(
        self, loss: Tensor, min_scale_ratio: float | None = None, on_error: Callable[[Exception], None] | None = None
    ) -> None:
        self.first_non_finite: FirstNonFinite | None = None
        self._edges: list[GradientEdge] = []
        self._readings = Readings()
        self._min_scale_ratio, self._on_error = min_scale_ratio, on_error
        self._handles = [node.register_hook(self._after_node) for node in graph_nodes(loss)]

    @property
    def edges(self) -> list[GradientEdge]:
        self._readings.flush()
        return self._edges

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _after_node(self, made: Gradients, given: Gradients) -> None:
        with errors_to(self._on_error), private.without_modes():
            self._measure(made, given)

    def _measure(self, made: Gradients, given: Gradients) -> None:
        node = private.running_node()
        number, targets = private.node_number(node), []
        for gradient, (target, _) in zip(made, node.next_functions, strict=False):
            if target is not None:
                key = id(target.variable) if hasattr(target, "variable") else private.node_number(target)
                targets.append((key, gradient is not None and gradient.dtype == HALF.dtype, has_values(gradient)))
        outgoing = [
            gradient for gradient, (target, _) in zip(made, node.next_functions, strict=False) if target is not None
        ]
        peaks = [
            gradient.detach().abs().max()
            for gradient in (*outgoing, *given)
            if gradient is not None and has_values(gradient)
        ]
        first_new = len(self._edges)
        self._readings.later(peaks, functools.partial(self._add_edges, number, targets))
        if self._min_scale_ratio is not None and self.first_non_finite is None:
            # The node can be run again only now, while it has its tensors.
            new = self.edges[first_new:]
            if any(math.isinf(edge.peak) and math.isfinite(edge.incoming_peak) for edge in new):
                self.first_non_finite = FirstNonFinite(number, self._fails_at_min_scale(node, given))

    def _add_edges(self, node: int, targets: list[tuple[int, bool, bool]], numbers: list[float]) -> None:
        values = (math.inf if math.isnan(number) else number for number in numbers)
        peaks = [next(values) if was_measured else 0.0 for _, _, was_measured in targets]
        incoming = max(values, default=0.0)
        self._edges += [
            GradientEdge(node, key, incoming, peak, is_half)
            for (key, is_half, _), peak in zip(targets, peaks, strict=True)
        ]

    def _fails_at_min_scale(self, node: Any, given: Gradients) -> bool:
        """Whether this node's gradient is still non-finite at the scaler's lowest scale."""
        ratio = self._min_scale_ratio
        if ratio is None or ratio >= 1:
            return ratio is not None
        if private.runs_users_code(node):
            # The scaler will find out by backing off.
            return False
        with torch.no_grad():
            again = node(*(None if gradient is None else gradient * ratio for gradient in given))
        return any(math.isinf(peak_of(gradient)) for gradient in (again if isinstance(again, tuple) else (again,)))


def peak_of(gradient: Tensor | None) -> float:
    """The gradient's largest magnitude: infinite if it holds NaN, and 0 if there is no gradient."""
    peak = float(gradient.detach().abs().max()) if gradient is not None and has_values(gradient) else 0.0
    return math.inf if math.isnan(peak) else peak


def leaves_of(loss: Tensor) -> Iterator[Tensor]:
    """The tensors whose `.grad` a backward pass from this loss adds to, apart from those in a reentrant checkpoint."""
    targets = (target for node in graph_nodes(loss) for target, _ in node.next_functions)
    return (target.variable for target in targets if hasattr(target, "variable"))
