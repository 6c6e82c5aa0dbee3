"""Runs bitsandbytes' 4- and 8-bit linear layers as plain matrix products of their dequantised weights.

Their own kernels compute in a dtype that is fixed at loading, or always in FP16, and no recorder can see into them.
"""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.torch_support import private


def is_quantised(module: nn.Module) -> bool:
    layers = sys.modules.get("bitsandbytes.nn")
    if layers is None or not isinstance(module, (layers.Linear4bit, layers.Linear8bitLt)):
        return False
    # A layer is quantised only as it is moved to its device.
    return _state_4bit(module) is not None or module.weight.dtype == torch.int8


@contextlib.contextmanager
def as_plain_products(modules: Iterable[nn.Module], dtype: torch.dtype | None = None) -> Iterator[None]:
    """Have each quantised layer among `modules` compute a plain matrix product inside the block.

    The product is in `dtype`, or without one, in the dtype that the layer's own kernel would use.
    """
    with contextlib.ExitStack() as undo:
        for layer in filter(is_quantised, modules):
            # A `device_map` hook has moved `forward` here, and must go on running before it.
            name = "_old_forward" if "_old_forward" in vars(layer) else "forward"
            earlier = vars(layer).get(name)
            undo.callback(
                functools.partial(vars(layer).__setitem__, name, earlier)
                if earlier
                else functools.partial(vars(layer).pop, name)
            )
            vars(layer)[name] = functools.partial(_forward, layer, dtype)
        yield


def _forward(layer: Any, dtype: torch.dtype | None, x: Tensor) -> Tensor:
    inner = x.to(dtype) if dtype else _as_its_kernel_casts(layer, x)
    with torch.autocast(x.device.type, torch.get_autocast_dtype(x.device.type), enabled=False):
        result: Tensor = _Product.apply(inner, layer)  # type: ignore[no-untyped-call]
        result = result if layer.bias is None else result + layer.bias.to(result.dtype)
    return result if dtype else result.to(x.dtype)


def _as_its_kernel_casts(layer: Any, x: Tensor) -> Tensor:
    """Cast the input as the layer's own kernel would.

    An 8-bit layer computes in FP16. A 4-bit one casts to its compute dtype and then calls `F.linear`. Autocast acts on
    that call as on any other, so a compute dtype of FP32 or bfloat16 does not keep it out of FP16.
    """
    if _state_4bit(layer) is None:
        return x.half()
    x, device = x.to(layer.compute_dtype or x.dtype), x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


class _Product(torch.autograd.Function):
    """`x @ weight.T` for a quantised layer. Backward dequantises the weight again, so that no copy of it is kept."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Any) -> Tensor:
        ctx.layer = layer
        return x @ _values(layer, x.dtype).T

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ _values(ctx.layer, gradient.dtype), None


def _state_4bit(layer: Any) -> Any:
    return getattr(layer.weight, "quant_state", None) or getattr(layer, "quant_state", None)


def _values(layer: Any, dtype: torch.dtype) -> Tensor:
    """The layer's dequantised weight."""
    values: Tensor
    with contextlib.nullcontext() if torch.compiler.is_compiling() else private.without_modes():
        if (state := _state_4bit(layer)) is None:
            scales = layer.state.SCB if layer.weight.SCB is None else layer.weight.SCB
            values = layer.weight.data.float().mul_(scales[:, None] / 127)
            return torch.as_tensor(values, dtype=dtype)
        if getattr(state, "packing_format_for_cpu", False):
            # Saving is the public way to undo the layout that a CPU's evaluation kernel leaves behind.
            layer.state_dict()
        values = sys.modules["bitsandbytes.functional"].dequantize_4bit(layer.weight.data, _state_4bit(layer))
        return torch.as_tensor(values, dtype=dtype)


@contextlib.contextmanager
def outlier_thresholds_divided(modules: Iterable[nn.Module], factor: float) -> Iterator[None]:
    """For a call whose input is divided by `factor`: have each 8-bit layer pick the same outliers as without it.

    Such a layer keeps the features above its threshold in FP16, and rounds the others against their row's largest. An
    outlier that fell below the threshold would become that largest, and the other features would round to zero.
    """
    states: list[Any] = [layer.state for layer in filter(is_quantised, modules) if _state_4bit(layer) is None]
    thresholds = [state.threshold for state in states]
    try:
        for state in states:
            state.threshold /= factor
        yield
    finally:
        for state, threshold in zip(states, thresholds, strict=True):
            state.threshold = threshold
