"""FP32 results from large 16-bit weights, which are widened a slice at a time. One table can be a third of a model."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp16doctor.torch_support.tensors import HALF_DTYPES, widen

# 8 MB in FP32, which also stays in the processor's cache between being widened and being used.
_SLICE = 2**21


def product_by_slices(op: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor | None:
    """`mm` or `addmm` in FP32. None for any other op, and unless the last operand is large and 16-bit."""
    if op not in ("mm", "addmm") or kwargs or args[-1].dtype not in HALF_DTYPES or args[-1].numel() <= _SLICE:
        return None
    first, second = widen(args[-2]), args[-1]
    if first.is_sparse or second.is_sparse:
        return None
    rows, columns = second.shape
    # Along whichever dimension keeps a slice in one piece of memory.
    if second.is_contiguous():
        result, step = first.new_zeros(len(first), columns), max(_SLICE // columns, 1)
        for start in range(0, rows, step):
            result.addmm_(first[:, start : start + step], second[start : start + step].float())
    else:
        result, step = first.new_empty(len(first), columns), max(_SLICE // rows, 1)
        for start in range(0, columns, step):
            result[:, start : start + step] = torch.mm(first, second[:, start : start + step].float())
    return result.add_(args[0]) if op == "addmm" else result
