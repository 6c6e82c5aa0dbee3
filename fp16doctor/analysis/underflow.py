"""Gradients that flush to zero on their way back, and the modules that are left without any."""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from fp16doctor.analysis.errors_from_fp32 import Deviation, worst_by_module
from fp16doctor.analysis.thresholds import (
    FRAIL_PEAK,
    NOTABLE_GRADIENT_LOSS,
    STARVED_PEAK,
    TOLERANCE,
)
from fp16doctor.formats import HALF
from fp16doctor.records.facts import GradientEdge, OpFact, is_output
from fp16doctor.records.op_kinds import CASTS
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.resolution import is_within


def gradient_flush(fact: OpFact) -> Signal | None:
    """A "flushed" signal if this op of the backward pass lost much of its result to underflow."""
    rounding = fact.gradient_rounding
    # A bias's gradient is a sum that may truly be near zero. A real flush shows in its terms first.
    if rounding is None or fact.op == "sum" or not (rounding.error > NOTABLE_GRADIENT_LOSS and rounding.fp32_peak < 1):
        return None
    return Signal("flushed", fact.site, {"peak": rounding.fp32_peak, "share": rounding.error}, "backward")


def flushes_among(signals: Iterable[Signal]) -> list[Signal]:
    return [signal for signal in signals if signal.kind == "flushed" and signal.phase == "backward"]


def starved_modules(
    edges: Iterable[GradientEdge], parameters: Mapping[str, Iterable[int]], at_the_loss: bool = False
) -> list[str]:
    """The modules whose parameters got only gradients that had flushed. This needs no FP32 run.

    `edges` are in the order of the backward pass, and `parameters` has the `id` of each module's own. With
    `at_the_loss`, a flush counts only if the gradient had not yet been whole in FP16 on its way there.
    """
    fed: set[int] = set()
    starved: set[int] = set()
    fed_in_fp16: set[int] = set()
    for edge in (edge for edge in edges if math.isfinite(edge.peak)):
        flushes = edge.is_half and edge.peak < STARVED_PEAK and (edge.peak > 0 or 0 < edge.incoming_peak < FRAIL_PEAK)
        is_cut_off = edge.node in starved and edge.node not in fed
        if (flushes and not (at_the_loss and edge.node in fed_in_fp16)) or is_cut_off:
            starved.add(edge.target)
        elif edge.peak > 0:
            fed.add(edge.target)
            if edge.node in fed_in_fp16 or (edge.is_half and edge.peak >= FRAIL_PEAK):
                fed_in_fp16.add(edge.target)
    owned = {name: set(ids) for name, ids in parameters.items()}
    return [name for name, ids in owned.items() if ids & starved and not ids & fed]


def cut_off_modules(edges: list[GradientEdge], parameters: Mapping[str, Iterable[int]]) -> list[str]:
    """The starved modules that call for a cure: those behind a loss term that is too small, or most of the model.

    Deep inside a healthy model, a few layers can start out with next to no gradient, and grow out of it.
    """
    starved, reached = starved_modules(edges, parameters), {edge.target for edge in edges}
    trained = sum(not reached.isdisjoint(ids) for ids in parameters.values())
    return starved if 2 * len(starved) > trained else starved_modules(edges, parameters, at_the_loss=True)


def room_to_scale_up(edges: Iterable[GradientEdge]) -> float:
    """How many times larger the loss scale could be before a gradient overflows; infinite if all are zero."""
    peak = max((edge.peak for edge in edges if edge.is_half and math.isfinite(edge.peak)), default=0.0)
    return HALF.largest / peak if peak else math.inf


def lost_on_the_way_back(
    deviations: list[Deviation], parameters: list[str], flushes: list[Signal], scale: float
) -> list[Signal]:
    """Signals for deviations from FP32 that no rounding of the forward pass accounts for.

    They are "underflow" if the backward pass had `flushes` to explain them, and "unfaithful" otherwise.
    """
    # If an output is wrong, the fault is in the forward pass whatever flushes after it.
    gradients = [deviation for deviation in deviations if not is_output(deviation.parameter)]
    output = next((deviation for deviation in deviations if is_output(deviation.parameter)), None)
    if output is not None and (output.error > TOLERANCE or not gradients):
        return [Signal("unfaithful", Site(module=output.parameter.rpartition(".")[0]), deviations[0].values())]
    signals = []
    for module, worst in worst_by_module(gradients, parameters).items():
        if not flushes:
            return [Signal("unfaithful", Site(module=module), worst.values(), "backward")]
        first = flushes[0].site
        inside = (one.site for one in flushes if one.site.module is not None and is_within(one.site.module, module))
        site = first if first.module is None else next(inside, first)
        origin = "loss" if site.module is None and site.op not in CASTS else "model"
        values = worst.values() | {"scale": scale, "origin": origin}
        signals.append(Signal("underflow", site._replace(module=module), values, "backward", related=(site,)))
    return signals


def beside_flips(signal: Signal, flip_error: float) -> Signal:
    """Mark an underflow as no fault if flipped discrete choices alone change the gradient by more than the tolerance.

    `flip_error` is that change. Such a model has not yet learnt to tell its candidates apart. Its loss is large and its
    inner gradients tiny, and both change within the first steps.
    """
    if signal.kind != "underflow" or flip_error <= TOLERANCE:
        return signal
    return dataclasses.replace(signal, values=signal.values | {"origin": "choices"})
