"""FP32 results from large 16-bit weights, which are widened a slice at a time. One table can be a third of a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp16doctor.torch_support.tensors import HALF_DTYPES, widen

# 8 MB in FP32, which also stays in the processor's cache between being widened and being used.
_SLICE = 2**21
# Up to this size, slicing costs more in copies than it saves.
_LARGEST_WHOLE = 2 * _SLICE


def product_by_slices(
    op: str, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype = torch.float32
) -> Tensor | None:
    """`mm` or `addmm`, summed in FP32 and stored as `dtype`. None for other ops, or with no large 16-bit operand."""
    if op not in ("mm", "addmm") or kwargs or args[-2].is_sparse or args[-1].is_sparse:
        return None
    first: Tensor = args[-2]
    second: Tensor = args[-1]
    if not (_is_large(first) or _is_large(second)) or first.dim() != 2 or first.shape[1:] != second.shape[:1]:
        return None
    (rows, inner), columns = first.shape, second.shape[1]
    bias = widen(args[0]).expand(rows, columns) if op == "addmm" else None
    # Along whichever dimension keeps a slice of the weight in one piece of memory.
    if _is_large(second) and second.is_contiguous():
        total = (
            first.new_zeros(rows, columns, dtype=torch.float32)
            if bias is None
            else bias.clone(memory_format=torch.contiguous_format)
        )
        for part in _slices(inner, max(rows, columns)):
            total.addmm_(widen(first[:, part]), widen(second[part]))
        return total.to(dtype)
    result = first.new_empty(rows, columns, dtype=dtype)
    if _is_large(second):
        first = widen(first)
        for part in _slices(columns, inner):
            result[:, part] = _product(first, widen(second[:, part]), None if bias is None else bias[:, part])
    else:
        second = widen(second)
        for part in _slices(rows, max(inner, columns)):
            result[part] = _product(widen(first[part]), second, None if bias is None else bias[part])
    return result


def _is_large(operand: Tensor) -> bool:
    return operand.dtype in HALF_DTYPES and operand.numel() > _LARGEST_WHOLE


def _slices(length: int, width: int) -> list[slice]:
    step = max(_SLICE // width, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _product(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(first, second) if bias is None else torch.addmm(bias, first, second)
