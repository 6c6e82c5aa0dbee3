"""Matrix products in FP32 of large 16-bit weights, widened a slice at a time to save memory.

One embedding table can be a third of a model.
"""

import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp16doctor.torch_support.tensors import HALF_DTYPES, widen

# 8 MB in FP32, which also stays in the processor's cache between being widened and being used.
_SLICE = 2**21
# Up to this size, an operand is cheap to widen whole.
_SMALL = 2**18
_scratch = threading.local()


def product_by_slices(
    op: str, args: Sequence[Any], kwargs: dict[str, Any], dtype: torch.dtype = torch.float32
) -> Tensor | None:
    """`mm` or `addmm`, summed in FP32 and stored as `dtype`. None for other ops, or with no large 16-bit operand."""
    if op not in ("mm", "addmm") or kwargs or args[-2].is_sparse or args[-1].is_sparse:
        return None
    first: Tensor = args[-2]
    second: Tensor = args[-1]
    by_rows = first.dtype in HALF_DTYPES and first.numel() > max(second.numel(), _SLICE)
    is_large = by_rows or (second.dtype in HALF_DTYPES and second.numel() > _SMALL)
    if not is_large or (first.dim(), second.dim()) != (2, 2) or first.shape[1] != len(second):
        return None
    (rows, inner), columns = first.shape, second.shape[1]
    bias = widen(args[0]).expand(rows, columns) if op == "addmm" else None
    if not by_rows and second.numel() <= 2 * _SLICE:
        return _product(widen(first), _widened_briefly(second), bias).to(dtype)
    # Slice along whichever dimension keeps each slice of the weight contiguous.
    if not by_rows and second.is_contiguous():
        total = first.new_zeros(rows, columns, dtype=torch.float32)
        for part in _slices(inner, columns):
            total.addmm_(widen(first[:, part]), _widened_briefly(second[part]))
        return (total if bias is None else total.add_(bias)).to(dtype)
    result = first.new_empty(rows, columns, dtype=dtype)
    if by_rows:
        second = widen(second)
        for part in _slices(rows, max(inner, columns)):
            result[part] = _product(_widened_briefly(first[part]), second, None if bias is None else bias[part])
    else:
        first = widen(first)
        for part in _slices(columns, inner):
            result[:, part] = _product(
                first, _widened_briefly(second[:, part]), None if bias is None else bias[:, part]
            )
    return result


def _widened_briefly(matrix: Tensor) -> Tensor:
    """Widen a matrix to FP32. On a CPU the result is in a scratch buffer, and valid only until the next call.

    The C allocator seldom reuses blocks of this size, so new ones would add up to a copy of the weight.
    """
    if matrix.device.type != "cpu" or matrix.numel() > 2 * _SLICE:
        return widen(matrix)
    if not hasattr(_scratch, "values"):
        _scratch.values = np.empty(2 * _SLICE, np.float32)
    room = torch.from_numpy(_scratch.values[: matrix.numel()])
    is_transposed = matrix.stride(0) < matrix.stride(1)
    return (room.view(matrix.shape[::-1]).t() if is_transposed else room.view(matrix.shape)).copy_(matrix.detach())


def _slices(length: int, width: int) -> list[slice]:
    step = max(_SLICE // width, 1)
    return [slice(start, start + step) for start in range(0, length, step)]


def _product(first: Tensor, second: Tensor, bias: Tensor | None) -> Tensor:
    return torch.mm(first, second) if bias is None else torch.addmm(bias, first, second)
