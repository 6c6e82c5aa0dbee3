"""CUDA's FP16 autocast rules, as replacements for the CPU's autocast kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp16doctor.emulation import cuda_policy
from fp16doctor.emulation.dtypes import is_emulated
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in

Rule = Callable[[Op, tuple[Any, ...], dict[str, Any]], Any]


def rules() -> dict[str, Rule]:
    """CUDA's autocast rule for each op that the installed torch has one for."""
    autocast: list[tuple[frozenset[str], Rule]] = [
        (cuda_policy.NARROWED, _narrowed),
        (cuda_policy.WIDENED, _widened),
        (cuda_policy.WIDENED_BY_DEFAULT, _widened_by_default),
        (cuda_policy.PROMOTED, _promoted),
        (cuda_policy.REFUSED, _refused),
    ]
    installed = set(private.ops_with_kernel("AutocastCUDA"))
    libraries = dict.fromkeys(cuda_policy.RECURRENT, _recurrent) | dict.fromkeys(cuda_policy.FOURIER, _fourier)
    return {name: rule for names, rule in autocast for name in names & installed} | libraries


def kernel(op: Op, rule: Rule | None, stock: Any) -> Callable[..., Any]:
    """Make an op's CPU autocast kernel, which follows CUDA's `rule` for an emulated dtype, and else calls `stock`.

    `rule` is None if CUDA's autocast leaves the op alone, and `stock` is None if the CPU's does.
    """

    def run(keys: private.KeySet, *args: Any, **kwargs: Any) -> Any:
        is_ours = is_emulated(torch.get_autocast_dtype("cpu"))
        if is_ours and rule is not None:
            with private.cpu_autocast_excluded():
                return rule(op, args, kwargs)
        if not is_ours and stock is not None:
            return stock.call_boxed(keys, *args, **kwargs)
        # Autocast stays on for the ops that this one is made of.
        if (result := private.run_as_parts(op, args, kwargs)) is not NotImplemented:
            return result
        with private.cpu_autocast_excluded():
            return op(*args, **kwargs)

    return run


def _cast(dtype: torch.dtype, value: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible else tensor

    return map_tensors(cast, value)


def _narrowed(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dtype = torch.get_autocast_dtype("cpu")
    return op(*_cast(dtype, args), **_cast(dtype, kwargs))


def _widened(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return op(*_cast(torch.float32, args), **_cast(torch.float32, kwargs))


def _widened_by_default(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    chose_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return op(*args, **kwargs) if chose_dtype else _widened(op, args, kwargs)


def _promoted(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    any_fp32 = any(tensor.dtype == torch.float32 for tensor in tensors_in((args, kwargs)))
    return _widened(op, args, kwargs) if any_fp32 else op(*args, **kwargs)


def _refused(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    raise RuntimeError(
        "binary_cross_entropy and BCELoss are unsafe to autocast, and CUDA refuses them. "
        "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )


def _recurrent(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    dtype = torch.get_autocast_dtype("cpu")
    return _cast(dtype, op(*map_tensors(widen, _cast(dtype, args)), **kwargs))


def _fourier(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    signal = args[0]
    if signal.dtype not in (torch.float16, torch.complex32):
        return op(*args, **kwargs)
    result = op(signal.to(torch.complex64 if signal.is_complex() else torch.float32), *args[1:], **kwargs)
    lengths = _transform_lengths(op, dict(zip(private.argument_names(op), args, strict=False)) | kwargs, result)
    if any(length & (length - 1) for length in lengths):
        raise RuntimeError(f"cuFFT only supports sizes that are powers of two in half precision, but got {lengths}")
    return result.to(torch.complex32 if result.is_complex() else torch.float16)


def _transform_lengths(op: Op, given: dict[str, Any], result: Tensor) -> list[int]:
    name = op.overloadpacket.__name__
    sizes = [given["n"]] if given.get("n") else given.get("s")
    if sizes:
        return list(sizes)
    default = range(result.dim()) if name.endswith("n") else (-2, -1) if name.endswith("2") else -1
    dims = default if given.get("dim") is None else given["dim"]
    # A one-sided spectrum is shorter than the signal, on whichever side it lies.
    signal = given["self"] if result.is_complex() else result
    return [signal.shape[dim] for dim in ([dims] if isinstance(dims, int) else dims)]
