"""Compares one op's FP16 result with its FP32 result, and reduces the difference to a fact."""

import math
from typing import Any

import torch
from torch import Tensor

from fp16doctor.formats import HALF
from fp16doctor.records.facts import Extremes, GradientRounding, NonFiniteInput, NonFiniteResult, Rounding
from fp16doctor.records.op_kinds import CLAMPS, SCATTERED_SUMS, SHIFTS, is_fused_attention
from fp16doctor.torch_support.tensors import has_values, min_and_max
from fp16doctor.torch_support.trees import tensors_in


def extremes_of(tensor: Tensor) -> Extremes:
    return Extremes(*map(float, min_and_max(tensor)))


def measure_rounding(op: str, args: Any, result: Tensor, fp32: Tensor, extremes: Extremes) -> Rounding:
    flushed = (result == 0) & (fp32 != 0)
    share = peak = 0.0
    if count := int(flushed.sum()):
        share, peak = count / int(fp32.count_nonzero()), float(torch.where(flushed, fp32.abs(), 0).max())
    became_one = extremes.magnitude == 1 and bool(((result.abs() == 1) & (fp32.abs() != 1)).any())
    constants = _constants(args[1:]) if op in CLAMPS | SHIFTS else ()
    if op in CLAMPS:
        reached = tuple(bound for bound in constants if (result == HALF.rounded(bound)).any())
        return Rounding(share, peak, became_one, constants, reached)
    if op in SCATTERED_SUMS:
        return Rounding(share, peak, became_one, sum_error=float((result - fp32).norm() / fp32.norm()))
    if constants:
        return Rounding(share, peak, became_one, constants, (), not result.all(), bool((result == args[0]).any()))
    return Rounding(share, peak, became_one)


def measure_gradient_rounding(result: Tensor, fp32: Tensor) -> GradientRounding:
    return GradientRounding(float((result - fp32).double().norm() / fp32.double().norm()), float(fp32.abs().max()))


def measure_non_finite(args: Any, recorded: list[bool], result: Tensor, fp32: Tensor | None) -> NonFiniteResult:
    """`recorded` says, for each floating-point tensor in `args`, whether a recorded op wrote it."""
    inputs = tuple(
        NonFiniteInput(was_recorded, bool(tensor.isnan().any()), bool(tensor.isneginf().any()))
        for tensor, was_recorded in zip(filter(has_values, tensors_in(args)), recorded, strict=False)
        if not tensor.isfinite().all()
    )
    from_constant = any(isinstance(value, float) and not math.isfinite(value) for value in args)
    if fp32 is None:
        return NonFiniteResult(inputs, from_constant)
    overflowed = fp32[fp32.isfinite() & ~result.isfinite()]
    return NonFiniteResult(
        inputs, from_constant, extremes_of(fp32), extremes_of(overflowed) if overflowed.numel() else None
    )


def measure_attention_logit(op: str, inputs: list[Tensor]) -> float | None:
    if is_fused_attention(op) and inputs[0].dtype == HALF.dtype:
        queries, keys = inputs[0].float(), inputs[1].float()
        keys = keys.repeat_interleave(queries.shape[-3] // keys.shape[-3], -3)
        logits = queries @ keys.mT / math.sqrt(queries.shape[-1])
    elif op == "_safe_softmax":
        logits = inputs[0]
    else:
        return None
    return float(logits.amax(-1).nan_to_num(0.0, 0.0, 0.0).abs().max())


def _constants(args: Any) -> tuple[float, ...]:
    return tuple(
        value if isinstance(value, float) else float(value.detach())
        for value in args
        if isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)
    )
