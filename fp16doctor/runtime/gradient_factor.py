"""The autograd node that multiplies a gradient by a map's factor, and a record of where such nodes may be."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import widen

# The nodes that some autograd graph still holds.
live_nodes: weakref.WeakSet[Any] = weakref.WeakSet()
# Dynamo's graphs that have such a node in them, by compilation, until `factor_check` takes them.
traced_graphs: dict[str, torch.fx.Graph] = {}


class _GradientFactor(torch.autograd.Function):
    """The identity, whose gradient is multiplied in FP32."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor, factor: float, copies: bool) -> Tensor:
        return tensor.clone() if copies else tensor.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.factor = inputs[1]
        if not torch.compiler.is_compiling():
            live_nodes.add(ctx)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # A gradient penalty differentiates this product. Its derivative must be 1, or the factor would count twice.
        return scaled(widen(gradient) * ctx.factor, 1 / ctx.factor).to(gradient.dtype), None, None


def scaled(tensor: Tensor, factor: float, copies: bool = True) -> Tensor:
    """The same values, whose gradient is multiplied by `factor` on its way back.

    An activation is copied, as the module may change it in place. A weight's memory is shared.
    """
    return with_node(tensor, factor, copies) if tensor.requires_grad else tensor


def with_node(tensor: Tensor, factor: float, copies: bool) -> Tensor:
    """Dynamo runs this whole, so its fake tensors get the node that real ones would, and `factor_check` can see it."""
    if torch.compiler.is_compiling() and (tracing := private.graph_being_fused(tensor)) is not None:
        traced_graphs[tracing[0]] = tracing[1]
    apply: Callable[..., Tensor] = _GradientFactor.apply
    return apply(tensor, factor, copies)


def factor_of(node: Any) -> float:
    """What a node of the autograd graph multiplies gradients by on behalf of an entry."""
    return float(node.factor) if type(node).__name__ == "_GradientFactorBackward" else 1.0
