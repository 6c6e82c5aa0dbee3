"""Predicates on tensors, and casts between 16-bit formats and FP32."""

import mmap
from typing import Any

import torch
from torch import Tensor

from fp16doctor.torch_support import private

HALF_DTYPES = (torch.float16, torch.bfloat16)


def is_plain(value: Any) -> bool:
    """Whether this is a dense tensor that holds its own values. MONAI's MetaTensor is; a DTensor is not."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta or torch.nn.parameter.is_lazy(value))
        and not (private.is_transformed(value) or private.is_lazy_zero(value))
    )


def has_values(value: Any) -> bool:
    """Whether this is a floating-point tensor that statistics can be taken of. Torch has none for 8-bit floats."""
    return is_plain(value) and value.is_floating_point() and value.element_size() > 1 and value.numel() > 0


def storage_key(tensor: Tensor) -> torch.UntypedStorage:
    """A key that a tensor shares with all its views. Held weakly, it keeps no activation alive."""
    return tensor.untyped_storage()


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view with its dimensions sorted by stride, so that reducing or flattening it needs no copy."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def min_and_max(tensor: Tensor) -> tuple[Tensor, Tensor]:
    low, high = torch.aminmax(in_memory_order(tensor))
    return low, high


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype in HALF_DTYPES else tensor


def narrow(tensor: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    return tensor.to(dtype) if tensor.dtype in (torch.float32, *HALF_DTYPES) else tensor


def restore_fp32(values: Tensor, originals: Tensor | None) -> Tensor:
    """Widen FP16 `values` to FP32, restoring the lost bits from the FP32 `originals` where they still apply.

    An element takes its original if it still equals that original's rounding, and otherwise keeps its own value.
    """
    if originals is None or originals.shape != values.shape or values.dtype != torch.float16:
        return values.float()
    originals = originals.to(values.device, torch.float32)
    return torch.where(originals.half() == values, originals, values)


def temporary_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast a weight for short-lived use.

    On a CPU the copy is memory-mapped, so that freeing it returns the memory. The C allocator would keep the pages, and
    end up holding a copy of the model.
    """
    if weight.device.type != "cpu" or not weight.is_contiguous() or not weight.numel():
        return weight.to(dtype)
    pages = mmap.mmap(-1, weight.numel() * dtype.itemsize)
    return torch.frombuffer(pages, dtype=dtype).view(weight.shape).copy_(weight)


def weights_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    """The weights of all the optimizer's groups, in order."""
    return [weight for group in optimizer.param_groups for weight in group["params"]]
