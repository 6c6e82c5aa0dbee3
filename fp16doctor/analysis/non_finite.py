"""Follows NaN and infinity back to the op that is at fault."""

import dataclasses
import math
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from fp16doctor.analysis.hazards import Hazard, find_hazard, passed_on
from fp16doctor.analysis.peaks import PeakTracker, is_weight_cast, peak_without_masks
from fp16doctor.analysis.underflow import gradient_flush
from fp16doctor.records.facts import BufferName, Extremes, NonFiniteResult, OpFact, Repair, TensorId
from fp16doctor.records.op_kinds import CASTS, LOGS, PRODUCTS, SINGULAR, SQUASHES, reads_masks
from fp16doctor.records.profile import Signal, Site

# The kinds of signal with no FP16 rounding upstream. FP32 may be non-finite there too.
UNEXPLAINED = ("bad-values", "non-finite")


class _History(NamedTuple):
    """What is known of a tensor from the ops that led to it."""

    op: str | None
    hazards: tuple[Hazard, ...]
    # If it is non-finite, the cause.
    origin: Signal | None


class NonFiniteCauses:
    """An OpObserver that emits a signal for each op that creates NaN or infinity, and none for those that pass it on.

    With `repair`, an overflowed result is replaced by its FP32 value, as a cure would leave it, so that later faults
    show too. `excused` are sites that are non-finite in FP32 as well, and do no harm there.
    """

    def __init__(self, repair: bool = False, excused: Collection[Site] = ()) -> None:
        self.signals: list[Signal] = []
        self.sizes = PeakTracker()
        # Autograd nodes whose gradient is non-finite in FP32 too: their op met a zero or a NaN that FP16 did not cause.
        self.singular_nodes: set[int] = set()
        self._singular_ops: dict[Site, Site] = {}
        self._lost_guards: dict[Site, Hazard] = {}
        self._under_autocast: dict[Site, bool] = {}
        self._repair, self._excused = repair, excused
        self._zeroed_kinds: set[str] = set()
        self._histories: WeakKeyDictionary[TensorId, _History] = WeakKeyDictionary()

    def observe(self, fact: OpFact) -> Repair | None:
        if fact.phase == "forward" and fact.under_autocast is not None:
            self._under_autocast[fact.site.whole_line] = fact.under_autocast
        sources = (operand.source for operand in fact.inputs)
        inputs = [self._histories[source] for source in sources if source is not None and source in self._histories]
        # A product mixes many values, so one zero or one among them means nothing after it.
        hazards = [] if fact.op in PRODUCTS else [hazard for history in inputs for hazard in history.hazards]
        origin = None
        if fact.non_finite is None:
            hazards += self._roundings(fact, inputs)
        elif (mask := _overflowed_mask(fact, fact.non_finite)) is not None:
            hazards.append(mask)
        else:
            origin = self._overflow(fact, fact.non_finite) or self._cause(fact, fact.non_finite, inputs, hazards)
            if fact.store is not None:
                self._name_store(fact.site, fact.store)
            if self._repair and origin is not None and origin.kind not in UNEXPLAINED:
                return self._repair_for(origin, fact.non_finite)
        self._note_for_backward(fact, hazards, origin)
        self.sizes.add(fact)
        self._histories[fact.output] = _History(fact.site.op, passed_on(hazards), origin)
        return None

    def origin_of(self, tensor: TensorId | None) -> Signal | None:
        """Why this tensor is non-finite, if it is."""
        history = None if tensor is None else self._histories.get(tensor)
        return history.origin if history else None

    def hazards_of(self, tensor: TensorId) -> tuple[Hazard, ...]:
        return self._histories[tensor].hazards

    def with_autocast_state(self, signal: Signal) -> Signal:
        """The signal, marked with whether its line runs under autocast, which decides what would cure it."""
        state = self._under_autocast.get(signal.site.whole_line)
        return (
            signal if state is None else dataclasses.replace(signal, values=signal.values | {"under_autocast": state})
        )

    def take_signals(self, phase: str) -> list[Signal]:
        """Return the signals of `phase` and forget those of every phase, ready for the next step."""
        signals, self.signals = self.signals, []
        return [signal for signal in signals if signal.phase == phase]

    def forward_faults(self) -> list[Signal]:
        """The signals of the forward pass, without exceptions that may only follow from an earlier fault."""
        signals = [signal for signal in self.signals if signal.phase == "forward"]
        # Such an exception may come from the model's own check for NaN, or from a repaired value.
        certain = ("constant", "refused")
        return signals[:1] + [one for one in signals[1:] if one.kind != "raises" or one.values["cause"] in certain]

    def backward_fault(self) -> Signal:
        """Why the gradients are non-finite, when the forward pass is not."""
        faults = (signal for signal in self.signals if signal.phase == "backward" and signal.kind != "flushed")
        first = next(faults, Signal("non-finite", phase="backward"))
        if first.kind == "raises":
            return first
        # Match by line: an op that ran in FP32 has its gradient overflow in the cast on the same line.
        if (guard := self._lost_guards.get(first.site.whole_line)) is not None:
            values = guard.values | {"reader": first.site.op}
            return self.with_autocast_state(Signal(guard.kind, guard.site, values, "backward", 0, (first.site,)))
        return self.with_autocast_state(dataclasses.replace(first, kind="non-finite", values={}))

    def steep_op(self) -> Signal | None:
        """The first overflow of the backward pass, if it is on a line that divides or takes a root or a norm."""
        fault = self.backward_fault()
        site = fault.site if fault.site.op in SINGULAR else self._singular_ops.get(fault.site.whole_line)
        return dataclasses.replace(fault, site=site) if site is not None and fault.kind == "non-finite" else None

    def _roundings(self, fact: OpFact, inputs: list[_History]) -> list[Hazard]:
        if (flush := gradient_flush(fact)) is not None:
            self._emit(flush)
        if fact.rounding is None or is_weight_cast(fact):
            return []
        # Narrowing a softmax's result saturates it just as computing it in FP16 would.
        narrows_squash = fact.op in CASTS and inputs and inputs[-1].op in SQUASHES
        hazard = find_hazard(fact.site._replace(op=inputs[-1].op) if narrows_squash else fact.site, fact.rounding)
        return [hazard._replace(values=hazard.values | _origin(fact))] if hazard else []

    def _note_for_backward(self, fact: OpFact, hazards: list[Hazard], origin: Signal | None) -> None:
        if fact.phase == "forward":
            for hazard in hazards:
                if hazard.kind in ("rounded-bound", "lost-constant"):
                    self._lost_guards.setdefault(fact.site.whole_line, hazard)
            if fact.op in SINGULAR:
                self._singular_ops.setdefault(fact.site.whole_line, fact.site)
        if (fact.reads_zero and not hazards) or (origin is not None and origin.kind in UNEXPLAINED):
            self.singular_nodes.add(fact.node)

    def _overflow(self, fact: OpFact, result: NonFiniteResult) -> Signal | None:
        if result.overflowed is None:
            return None
        values: dict[str, Any] = {"peak": result.overflowed.magnitude}
        if (source := self.sizes.before_dropout(fact)) is not None:
            values |= {"activations": source.activations_read, "dropout": True}
            return self._emit(Signal("overflow", source.site, values, fact.phase))
        values |= _origin(fact) | {"activations": self.sizes.activations_read(fact)}
        return self._emit(Signal("overflow", fact.site, values, fact.phase))

    def _cause(
        self, fact: OpFact, result: NonFiniteResult, inputs: list[_History], hazards: list[Hazard]
    ) -> Signal | None:
        """The cause of a non-finite result that is no overflow of this op; None for a deliberate infinity."""
        inherited = next((history.origin for history in inputs if history.origin), None)
        if inherited is not None:
            return inherited
        # -inf from outside is a mask. +inf may be a sentinel too, until a layer reads it.
        given = [bad for bad in result.inputs if not bad.was_recorded and not bad.has_minus_inf]
        if (given and fact.site.op in PRODUCTS | CASTS) or any(bad.has_nan for bad in given):
            return Signal("bad-values", fact.site, {}, fact.phase)
        passes_infinity_on = result.inputs and not math.isnan(fact.extremes.low)
        if result.from_constant or passes_infinity_on or any(bad.has_nan for bad in result.inputs):
            return None
        if fact.site in self._excused:
            return None
        # An overflowed mask explains a NaN made from infinities; the other hazards, one made from finite values.
        causes = [one for one in passed_on(hazards) if (one.kind == "mask-overflow") == bool(result.inputs)]
        if not causes or fact.phase == "backward":
            return self._emit(Signal("non-finite", fact.site, {}, fact.phase))
        return self._emit(_blame(fact.site, causes))

    def _repair_for(self, origin: Signal, result: NonFiniteResult) -> Repair:
        if origin.kind == "overflow" and result.fp32 is not None and not math.isnan(result.fp32.low):
            return Repair.USE_FP32
        # The true value is unknown. Zeros at least let the same fault show in later layers.
        self._zeroed_kinds.add(origin.kind)
        return Repair.USE_ZEROS

    def _emit(self, signal: Signal) -> Signal:
        # After a repair with zeros, any other kind of fault may be caused by those zeros.
        if not self._zeroed_kinds or signal.kind in self._zeroed_kinds:
            self.signals.append(self.with_autocast_state(signal))
        return signal

    def _name_store(self, site: Site, store: str) -> None:
        """Mark the line's latest overflows with `store`, the FP16 tensor that their result is written into.

        Running the op in FP32 is no cure while its result must fit that tensor, so the advice differs.
        """
        for at in reversed(range(len(self.signals))):
            signal = self.signals[at]
            if signal.kind != "overflow" or signal.site.whole_line != site.whole_line:
                break
            self.signals[at] = dataclasses.replace(signal, values=signal.values | {"store": store})


def hidden_overflows(signals: Iterable[Signal], error: float, parameter: str | None = None) -> list[Signal]:
    """Restate forward overflows as "hidden-overflow" signals, for a step whose loss stayed finite.

    `error` is the relative error that was measured, and `parameter` is where.
    """
    harm = {"error": error} | ({"parameter": parameter} if parameter else {})
    return [
        dataclasses.replace(signal, kind="hidden-overflow", values=_without_counts(signal.values) | harm)
        for signal in signals
        if signal.kind == "overflow" and signal.phase == "forward"
    ]


def poisoned_buffer(non_finite: list[BufferName], regardless: Collection[BufferName]) -> list[Signal]:
    """A signal for the first buffer that FP16 has made non-finite. Later ones follow from that one.

    `regardless` are the buffers that were non-finite before the step, or are so in FP32 too.
    """
    return [
        Signal(
            "poisoned", Site("batch_norm" if buffer.is_norm_statistic else None, buffer.module), {"buffer": buffer.key}
        )
        for buffer in non_finite
        if buffer not in regardless
    ][:1]


def _origin(fact: OpFact) -> dict[str, bool]:
    """Flags that select the advice: the op is a cast that autocast did not make, or part of an inner gradient."""
    origins = {
        "own_cast": fact.is_users_cast,
        "zero_dim": fact.is_zero_dim_cast,
        "inner_gradient": fact.is_inner_gradient,
    }
    return {name: True for name, holds in origins.items() if holds}


def _without_counts(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key != "activations"}


def _overflowed_mask(fact: OpFact, result: NonFiniteResult) -> Hazard | None:
    """A hazard, if the overflow is a mask's becoming -inf. That does no harm while each row keeps a finite score."""
    if fact.phase != "forward" or result.overflowed is None or result.fp32 is None:
        return None
    peak = result.overflowed.magnitude
    is_mask = peak_without_masks(fact.site.op, Extremes(result.overflowed.low, result.fp32.high)) < peak
    return Hazard("mask-overflow", fact.site, {"peak": peak}) if is_mask else None


def _blame(reader: Site, causes: list[Hazard]) -> Signal:
    """The signal for a NaN that the op `reader` made from values with these hazards, given likeliest cause first."""
    cause, sites = causes[0], tuple(hazard.site for hazard in causes)
    squash = next((hazard for hazard in causes if hazard.kind == "saturated"), None)
    # In log(1 - p + eps) the eps is lost, but the cure is to work from logits.
    guard_in_log = cause.kind == "lost-constant" and cause.site.whole_line == reader.whole_line and reader.op in LOGS
    if squash is not None and (cause is squash or guard_in_log):
        return Signal("saturated", reader, {"producer": str(squash.site.op).strip("_")}, related=sites)
    if cause.kind == "mask-overflow" and not reads_masks(reader.op):
        return Signal("overflow", cause.site, cause.values | {"activations": 1})
    return Signal(cause.kind, cause.site, cause.values | {"reader": reader.op}, related=(reader, *sites))
