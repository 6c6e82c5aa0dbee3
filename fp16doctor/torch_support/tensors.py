"""Small questions about a tensor, and conversions between FP16 and FP32."""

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
    """The same for a tensor and all its views. As a weak key, it keeps no activation alive."""
    return tensor.untyped_storage()


def in_memory_order(tensor: Tensor) -> Tensor:
    """Reducing or flattening a transposed tensor would otherwise copy it first."""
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


def widest_known(values: Tensor, originals: Tensor | None) -> Tensor:
    """In FP32: each original where the value is still its rounding, and the value itself where it has been changed."""
    if originals is None or originals.shape != values.shape or values.dtype != torch.float16:
        return values.float()
    originals = originals.to(values.device, torch.float32)
    return torch.where(originals.half() == values, originals, values)


def brief_cast(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """On a CPU it gets pages of its own. The C allocator would hold on to them, and end up with a copy of the model."""
    if weight.device.type != "cpu" or not weight.is_contiguous() or not weight.numel():
        return weight.to(dtype)
    pages = mmap.mmap(-1, weight.numel() * dtype.itemsize)
    return torch.frombuffer(pages, dtype=dtype).view(weight.shape).copy_(weight)
