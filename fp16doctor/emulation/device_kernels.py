"""CUDA's FP16 arithmetic, as replacements for the CPU's kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import narrow, widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in

_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def fp32_inside(op: Op, stock: Any) -> Callable[..., Any]:
    """Tensor cores read FP16, accumulate in FP32 and round once."""
    name = op.overloadpacket.__name__

    def run(keys: private.KeySet, *args: Any, **kwargs: Any) -> Any:
        if not _is_half(name, args):
            return stock.call_boxed(keys, *args, **kwargs)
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


def missing(op: Op, stock: Any) -> Callable[..., Any]:
    def run(keys: private.KeySet, *args: Any, **kwargs: Any) -> Any:
        if all(tensor.dtype == torch.float16 for tensor in tensors_in(args)):
            raise NotImplementedError(f"\"{op.overloadpacket.__name__}_cuda\" not implemented for 'Half'")
        return stock.call_boxed(keys, *args, **kwargs)

    return run


def _is_half(name: str, args: tuple[Any, ...]) -> bool:
    if args[0].dtype != torch.float16:
        return False
    # Mixed types go to the stock kernel, which refuses them as CUDA does.
    operands = args[:3] if name.startswith(_ATTENTION) else args
    return not any(isinstance(value, Tensor) and value.dtype == torch.float32 for value in operands)
