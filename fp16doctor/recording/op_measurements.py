"""Compares one op's 16-bit result with its FP32 result, and reduces the difference to a fact.

Each measurement has two halves: 0-dim tensors, which stay on the device, and a function that makes the fact from their
values. The function must hold no tensor, since it may wait for a whole step.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fp16doctor.formats import HALF
from fp16doctor.records.facts import Extremes, GradientRounding, NonFiniteInput, NonFiniteResult, Rounding
from fp16doctor.records.op_kinds import (
    CASTS,
    CLAMPS,
    INDEXED_WRITES,
    SCATTERED_SUMS,
    SHIFTS,
    SQUASHES,
    is_fused_attention,
)
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values, min_and_max, storage_key
from fp16doctor.torch_support.trees import tensors_in

Fact = TypeVar("Fact")


class Measurement(NamedTuple, Generic[Fact]):
    """0-dim tensors on the device, and the function that makes a fact of their values.

    `fact` takes the values in order, from an iterator that may hold others after them.
    """

    tensors: list[Tensor]
    fact: Callable[[Iterator[float]], Fact]


def extremes_of(tensor: Tensor) -> Extremes:
    return Extremes(*map(float, min_and_max(tensor)))


def measure_rounding(op: str, args: Any, result: Tensor, fp32: Tensor) -> Measurement[Rounding]:
    """Measure what a forward op lost in FP16: flushed values, saturation, a lost constant or a stalled sum."""
    flushed = fp32 * (result == 0)
    tensors = [flushed.count_nonzero(), fp32.count_nonzero(), flushed.abs_().max()]
    may_saturate = op in SQUASHES | CASTS
    tensors += [((result.abs() == 1) & (fp32.abs() != 1)).any() & (result.abs().max() == 1)] if may_saturate else []
    given = [value for value in args[1:] if _is_constant(value)] if op in CLAMPS | SHIFTS else []
    tensors += [value.reshape(()).clone() for value in given if isinstance(value, Tensor)]
    numbers = [None if isinstance(value, Tensor) else value for value in given]
    if op in CLAMPS:
        bounds = (value.to(result.dtype) if isinstance(value, Tensor) else HALF.rounded(value) for value in given)
        tensors += [(result == bound).any() for bound in bounds]
    elif op in SCATTERED_SUMS:
        tensors.append((result - fp32).norm() / fp32.norm())
    elif given:
        tensors += [~result.all(), (result == args[0]).any()]

    def fact(values: Iterator[float]) -> Rounding:
        count, total, peak = next(values), next(values), next(values)
        rounding = Rounding(count / total if count else 0.0, peak, may_saturate and bool(next(values)))
        constants = tuple(next(values) if number is None else number for number in numbers)
        if op in CLAMPS:
            return rounding._replace(
                constants=constants, constants_in_result=tuple(bound for bound in constants if next(values))
            )
        if op in SCATTERED_SUMS:
            return rounding._replace(sum_error=next(values))
        return (
            rounding._replace(constants=constants, has_zero=bool(next(values)), has_unchanged=bool(next(values)))
            if constants
            else rounding
        )

    return Measurement(tensors, fact)


def measure_gradient_rounding(result: Tensor, fp32: Tensor) -> Measurement[GradientRounding]:
    """Measure a backward op's relative error, and the true size of its result."""
    # In FP64, since the squares of gradients that flush are below FP32's range too.
    norms = [torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in (result - fp32, fp32)]
    return Measurement(
        [norms[0] / norms[1], fp32.abs().max()], lambda values: GradientRounding(next(values), next(values))
    )


def measure_non_finite(args: Any, recorded: list[bool], fp32: Tensor | None) -> Measurement[NonFiniteResult]:
    """Measure whether an op's inputs were non-finite already, and how large its result is in FP32.

    `recorded` says, for each floating-point tensor in `args`, whether a recorded op wrote it.
    """
    inputs = list(zip(filter(has_values, tensors_in(args)), recorded, strict=False))
    tensors = [end for tensor, _ in inputs for end in min_and_max(tensor)]
    tensors += [] if fp32 is None else [*min_and_max(fp32), *min_and_max(fp32.nan_to_num(0.0, 0.0, 0.0))]
    from_constant = any(isinstance(value, float) and not math.isfinite(value) for value in args)
    were_recorded, has_fp32 = [was_recorded for _, was_recorded in inputs], fp32 is not None

    def fact(values: Iterator[float]) -> NonFiniteResult:
        given = [(was_recorded, Extremes(next(values), next(values))) for was_recorded in were_recorded]
        bad = tuple(
            NonFiniteInput(was_recorded, math.isnan(ends.low), ends.low == -math.inf)
            for was_recorded, ends in given
            if not ends.are_finite
        )
        if not has_fp32:
            return NonFiniteResult(bad, from_constant)
        exact, finite = Extremes(next(values), next(values)), Extremes(next(values), next(values))
        beyond = [end for end in finite if abs(end) >= HALF.rounds_to_infinity]
        # A kernel's running total can overflow though its FP32 result is in range.
        overflowed = Extremes(min(beyond), max(beyond)) if beyond else exact if exact.are_finite else None
        return NonFiniteResult(bad, from_constant, exact, overflowed)

    return Measurement(tensors, fact)


def measure_store(op: str, destination: Tensor, modules: Mapping[nn.Module, str]) -> Measurement[str | None]:
    """Name the tensor that an in-place op writes into. The fact is None for a passing value, as in `h += x`."""
    storage = weakref.ref(storage_key(destination))

    def fact(_: Iterator[float]) -> str | None:
        for module, owner in modules.items():
            tables = {"buffer": private.own_buffers(module), "weight": private.own_parameters(module)}
            for kind, table in (tables | {"tensor": vars(module)}).items():
                for key, tensor in table.items():
                    if has_values(tensor) and storage_key(tensor) is storage():
                        return f"the {kind} {owner}.{key}" if owner else f"the {kind} {key}"
        return "a tensor that was made earlier" if op in CASTS | INDEXED_WRITES else None

    return Measurement([], fact)


def measure_attention_logit(op: str, inputs: list[Tensor]) -> float | None:
    """The largest logit that wins a row of this attention op, or None for any other op."""
    if is_fused_attention(op) and inputs[0].dtype == HALF.dtype:
        queries, keys = inputs[0].float(), inputs[1].float()
        keys = keys.repeat_interleave(queries.shape[-3] // keys.shape[-3], -3)
        logits = queries @ keys.mT / math.sqrt(queries.shape[-1])
    elif op == "_safe_softmax":
        logits = inputs[0]
    else:
        return None
    return float(logits.amax(-1).nan_to_num(0.0, 0.0, 0.0).abs().max())


def _is_constant(value: Any) -> bool:
    return isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1)
