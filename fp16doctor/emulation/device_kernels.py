"""CUDA's FP16 arithmetic, as replacements for the CPU's kernels."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp16doctor.emulation import cuda_policy
from fp16doctor.emulation.dtypes import is_emulated
from fp16doctor.formats import FP16
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in
from fp16doctor.torch_support.wide_products import product_by_slices

Kernel = Callable[..., Any]

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def replacements() -> list[tuple[str, str, Callable[[Op, Any], Kernel]]]:
    """The op, the dispatch key, and what makes the new kernel from the op and its stock kernel."""
    groups = [
        (cuda_policy.FP32_INSIDE, "CPU", _fp32_inside),
        (cuda_policy.FP32_BOUNDS, "CPU", _fp32_bounds),
        (cuda_policy.ATOMIC_SUMS, "CPU", _atomic_sum),
        (cuda_policy.NO_KERNEL, "CPU", _missing),
        (frozenset({"native_batch_norm"}), "CPU", _norm_with_fp32_statistics),
        (frozenset({"native_batch_norm_backward"}), "CPU", _norm_backward),
        (frozenset({"scalar_tensor"}), "CPU", _checked_scalar),
        (frozenset({"_amp_foreach_non_finite_check_and_unscale_"}), "CPU", _unscale_without_bfloat16),
        # Above autograd, so that recorders see the cast as an op of its own.
        (cuda_policy.CASTS_ZERO_DIM, "AutogradCPU", _casting_zero_dim),
    ]
    return [(name, key, make) for names, key, make in groups for name in sorted(names)]


def _fp32_inside(op: Op, stock: Any) -> Kernel:
    """Compute in FP32 and round once, as tensor cores do."""
    name = op.overloadpacket.__name__

    def run(keys: private.KeySet, *args: Any, **kwargs: Any) -> Any:
        if not _is_half(name, args):
            return stock.call_boxed(keys, *args, **kwargs)
        narrow = _like(args[0])
        if (result := product_by_slices(name, args, kwargs, args[0].dtype)) is not None:
            return result
        widened = map_tensors(widen, args)
        result = stock.call_boxed(keys, *widened, **map_tensors(widen, kwargs))
        if "out" in kwargs:
            return kwargs["out"].resize_(result.shape).copy_(result)
        if name == "rrelu_with_noise":
            args[1].copy_(widened[1])
        if name == _ATTENTION:
            # The second result, the log-sum-exp, is FP32 on every device.
            return narrow(result[0]), result[1]
        return map_tensors(narrow, result)

    return run


def _norm_with_fp32_statistics(op: Op, stock: Any) -> Kernel:
    """Save a norm's mean and deviation in FP32. Without FP32 weights, as in InstanceNorm, the CPU would use FP16."""

    def run(keys: private.KeySet, *args: Any) -> Any:
        if not _is_half("", args):
            return stock.call_boxed(keys, *args)
        widened = map_tensors(widen, args)
        output, *statistics = stock.call_boxed(keys, *widened)
        for running, updated in zip(args[3:5], widened[3:5], strict=True):
            if running is not None:
                running.copy_(updated)
        return _like(args[0])(output), *statistics

    return run


def _norm_backward(op: Op, stock: Any) -> Kernel:
    def run(keys: private.KeySet, *args: Any) -> Any:
        # The weight and the running statistics come after the gradient and the input.
        if not _is_half("", args[:5]):
            return stock.call_boxed(keys, *args)
        return map_tensors(_like(args[0]), stock.call_boxed(keys, *map_tensors(widen, args)))

    return run


def _fp32_bounds(op: Op, stock: Any) -> Kernel:
    def run(keys: private.KeySet, values: Tensor, *bounds: Any, **kwargs: Any) -> Any:
        if values.dtype != torch.float16 or not any(map(_is_too_large, (*bounds, *kwargs.values()))):
            return stock.call_boxed(keys, values, *bounds, **kwargs)
        result = stock.call_boxed(keys, values.float(), *bounds, **kwargs)
        return values.copy_(result) if private.mutates(op) else result.half()

    return run


def _checked_scalar(op: Op, stock: Any) -> Kernel:
    """Raise for a number out of the dtype's range, as CUDA does in `torch.where(mask, half, -1e9)`."""

    def run(keys: private.KeySet, number: Any, **kwargs: Any) -> Any:
        if kwargs.get("dtype") == torch.float16 and _is_too_large(number):
            raise RuntimeError("value cannot be converted to type c10::Half without overflow")
        return stock.call_boxed(keys, number, **kwargs)

    return run


def _is_too_large(value: Any) -> bool:
    return isinstance(value, (int, float)) and FP16.largest < abs(value) < math.inf


def _atomic_sum(op: Op, stock: Any) -> Kernel:
    """Adds the terms one at a time, in index order. A GPU's order is arbitrary, and its totals stall just the same."""
    by_rows = op.overloadpacket.__name__.startswith("index_add")

    def run(
        keys: private.KeySet, base: Tensor, dim: int, index: Tensor, terms: Tensor, *rest: Any, **kwargs: Any
    ) -> Any:
        start = base.clone() if base.dtype == torch.float16 and private.mutates(op) else base
        # The stock kernel checks the arguments, and its result stands if no total has several terms.
        result = stock.call_boxed(keys, base, dim, index, terms, *rest, **kwargs)
        is_sum = rest in ((), ("sum",)) and kwargs.get("include_self", True) and kwargs.get("reduce") != "multiply"
        if base.dtype != torch.float16 or not is_sum or not base.dim() or not index.numel():
            return result
        if by_rows:
            if len(index.unique()) == index.numel():
                return result
            shape = [-1 if axis == dim % base.dim() else 1 for axis in range(base.dim())]
            index, terms = index.long().view(shape).expand_as(terms), terms * kwargs.get("alpha", 1)
        places = torch.arange(base.numel()).view(base.shape).gather(dim, index)
        totals = start.detach().flatten().clone()
        used = terms.detach()[tuple(slice(size) for size in index.shape)]
        with np.errstate(all="ignore"):
            np.add.at(totals.numpy(), places.flatten().numpy(), used.resolve_neg().flatten().numpy())
        return result.copy_(totals.view(base.shape))

    return run


def _casting_zero_dim(op: Op, stock: Any) -> Kernel:
    with_number = getattr(op.overloadpacket, "Scalar_mode" if op.__name__.endswith("_mode") else "Scalar")

    def run(keys: private.KeySet, first: Any, second: Any, **kwargs: Any) -> Any:
        # A Python kernel is handed a Python number as such, and the stock kernel takes only tensors.
        if not isinstance(first, Tensor):
            first = torch.scalar_tensor(first, dtype=torch.result_type(first, second))
        if not isinstance(second, Tensor) and private.mutates(op) and is_emulated(first.dtype):
            # The in-place form for a number would round that to 16 bits first. No device's own kernel does.
            return stock.call_boxed(keys, first, torch.scalar_tensor(second, dtype=torch.float32), **kwargs)
        if not isinstance(second, Tensor):
            return with_number(first, second, **kwargs)
        is_mixed = first.dtype != second.dtype and 0 in (first.dim(), second.dim())
        if is_mixed and is_emulated(dtype := torch.result_type(first, second)):
            second = second if second.dim() else second.to(dtype)
            first = first if first.dim() or private.mutates(op) else first.to(dtype)
        return stock.call_boxed(keys, first, second, **kwargs)

    return run


def _missing(op: Op, stock: Any) -> Kernel:
    def run(keys: private.KeySet, *args: Any, **kwargs: Any) -> Any:
        if all(tensor.dtype == torch.float16 for tensor in tensors_in(args)):
            raise NotImplementedError(f"\"{op.overloadpacket.__name__}_cuda\" not implemented for 'Half'")
        return stock.call_boxed(keys, *args, **kwargs)

    return run


def _unscale_without_bfloat16(op: Op, stock: Any) -> Kernel:
    """Refuse bfloat16 in GradScaler's kernel. CUDA's is built for FP16, FP32 and FP64 alone (AmpKernels.cu)."""

    def run(keys: private.KeySet, gradients: list[Tensor], *rest: Tensor) -> Any:
        if any(gradient.dtype == torch.bfloat16 for gradient in gradients):
            raise NotImplementedError(f"\"{op.overloadpacket.__name__}cuda\" not implemented for 'BFloat16'")
        return stock.call_boxed(keys, gradients, *rest)

    return run


def _like(operand: Tensor) -> Callable[[Tensor], Tensor]:
    return lambda result: result.to(operand.dtype) if result.dtype == torch.float32 else result


def _is_half(name: str, args: tuple[Any, ...]) -> bool:
    if not is_emulated(args[0].dtype):
        return False
    # Mixed types go to the stock kernel, which refuses them as CUDA does.
    operands = args[:3] if name.startswith(_ATTENTION) else args
    return not any(
        isinstance(value, Tensor) and value.is_floating_point() and value.dtype != args[0].dtype for value in operands
    )
