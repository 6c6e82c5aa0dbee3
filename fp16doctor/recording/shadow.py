"""The thorough recorder: reruns each FP16 op in FP32, to find the op that made a bad value."""

import math
from collections.abc import Collection
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fp16doctor.formats import FP16
from fp16doctor.recording import hazards
from fp16doctor.recording.hazards import Hazard
from fp16doctor.recording.ops import (
    CASTS,
    PRODUCTS,
    OpInfo,
    OpRecorder,
    extremes,
    first_output,
    has_values,
    storage_key,
)
from fp16doctor.recording.peaks import Peak, keep_largest, peak_without_masks
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.trees import map_tensors, tensors_in, widen

# Their slope is infinite at zero.
SINGULAR = frozenset({"sqrt", "rsqrt", "pow", "log", "div", "reciprocal", "linalg_vector_norm", "std", "atan2"})
LOGS = frozenset({"log", "log2", "log10", "log1p", "logit", "xlogy"})
# Of a gradient's norm: less than this lost in one op is the ordinary cost of FP16.
_NOTABLE_LOSS = 0.2


class Lineage(NamedTuple):
    """What is known of a tensor from the op that wrote it."""

    site: Site
    peak: float = 0.0
    hazards: tuple[Hazard, ...] = ()
    # If it is non-finite, the cause.
    origin: Signal | None = None
    # Dropout's mask, which only rescales what it multiplies.
    noise: bool = False
    # Whether it depends on the batch, as opposed to being a weight's FP16 copy.
    activation: bool = True
    # How many activations its op read.
    operands: int = 0


class ShadowFp32Mode(OpRecorder):
    """With `repair`, an overflowed result goes on in FP32, as a cure would leave it, so later sites show too.

    `excused` are sites that are non-finite in FP32 as well. `live` leaves the user's own step untouched.
    """

    def __init__(
        self, tracker: ModuleTracker, live: bool = False, repair: bool = False, excused: Collection[Site] = ()
    ):
        super().__init__(tracker, equal_draws=not live)
        self.signals: list[Signal] = []
        self.peaks: dict[Site, Peak] = {}
        self.node_sites: dict[int, Site] = {}
        # Nodes at a zero or a NaN that FP16 had no part in: FP32's gradient is non-finite there too.
        self.singular_nodes: set[int] = set()
        # Ops whose input had a guard that FP16 undid.
        self.lost_guards: dict[Site, Hazard] = {}
        self.last_op: str | None = None
        self._repair, self._excused, self._widened = repair, excused, False
        self._patched: set[str] = set()
        self._lineage: WeakKeyDictionary[torch.UntypedStorage, Lineage] = WeakKeyDictionary()

    def origin_of(self, tensor: Tensor) -> Signal | None:
        lineage = self._lineage.get(storage_key(tensor)) if has_values(tensor) else None
        return lineage.origin if lineage else None

    def site(self, info: OpInfo) -> Site:
        node = private.running_node() if self.phase == "backward" and not self.recomputing else None
        known = self.node_sites.get(private.node_number(node)) if node is not None else None
        return known or super().site(info)

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        site, self.last_op = self.site(info), info.name
        if self.phase == "forward" or self.recomputing:
            self.node_sites.setdefault(private.latest_node_number(), site)
        inputs = [each for each in tensors_in((args, kwargs)) if has_values(each)]
        if self._widened and info.name in PRODUCTS and any(each.dtype == torch.float32 for each in inputs):
            # Autocast asked for FP16, and a repair has since put FP32 there.
            args = map_tensors(widen, args)
        # An in-place op destroys the evidence.
        before = map_tensors(torch.clone, args) if info.mutates else args
        result = self.run(op, info, args, kwargs)
        output = first_output(result)
        if self.recomputing or not has_values(output) or "out" in kwargs:
            self.last_op = None
            return result
        exact = self._exact(op, info, before, kwargs, result)
        replacement = self._inspect(site, info, before, inputs, output, exact)
        self.last_op = None
        return result if replacement is None or result is not output else replacement

    def _exact(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any], result: Any) -> Tensor | None:
        if first_output(result).dtype != torch.float16:
            return None
        if info.once_only:
            # A GPU's fused dropout returns its mask, so it need not draw again.
            return args[0].float() * result[1] / (1 - args[1]) if info.name == "native_dropout" else None
        wide = map_tensors(lambda each: widen(each).clone() if info.mutates else widen(each), args)
        options = kwargs | {"dtype": torch.float32} if kwargs.get("dtype") == torch.float16 else kwargs
        try:
            exact = first_output(op(*wide, **map_tensors(widen, options)))
        except RuntimeError:
            # A few ops, such as softmax's backward, name their dtype in an argument of their own.
            return None
        return exact if has_values(exact) and exact.dtype == torch.float32 else None

    def _inspect(
        self, site: Site, info: OpInfo, args: Any, inputs: list[Tensor], output: Tensor, exact: Tensor | None
    ) -> Tensor | None:
        known = [self._lineage[key] for key in map(storage_key, inputs) if key in self._lineage]
        carried = [] if info.name in PRODUCTS else [hazard for each in known for hazard in each.hazards]
        low, high = map(float, extremes(output))
        origin = replacement = None
        activation = info.name not in CASTS or not any(isinstance(each, torch.nn.Parameter) for each in inputs)
        if not (math.isfinite(low) and math.isfinite(high)):
            overflow = self._overflow(site, known, output, exact)
            if overflow is not None and overflow.kind == "mask-overflow":
                carried.append(Hazard(overflow.kind, site, overflow.values))
            else:
                origin = overflow or self._birth(site, args, known, output, hazards.passed_on(carried))
                replacement = self._repaired(info, origin, output, exact)
                if replacement is not None:
                    output, origin, (low, high) = replacement, None, map(float, extremes(replacement))
        elif exact is not None and activation:
            # Narrowing a softmax's result saturates it just as computing it in FP16 would.
            squash = info.name in CASTS and known and known[-1].site.op in hazards.SQUASHES
            carried += self._roundings(site._replace(op=known[-1].site.op) if squash else site, args, output, exact)
        for hazard in carried:
            if hazard.kind in ("rounded-bound", "lost-constant") and self.phase == "forward":
                self.lost_guards.setdefault(site, hazard)
        at_zero = info.name in SINGULAR and not carried and any((each == 0).any() for each in inputs[-1:])
        if at_zero or (origin is not None and origin.kind in ("bad-values", "non-finite")):
            self.singular_nodes.add(private.latest_node_number())

        peak = peak_without_masks(info.name, low, high)
        if _is_dropout(site, known):
            peak = max((each.peak for each in known), default=0.0)
        elif self.phase == "forward" and output.dtype == torch.float16:
            halves = (self._lineage.get(storage_key(each)) for each in inputs if each.dtype == torch.float16)
            keep_largest(self.peaks, site, Peak(peak, max((each.peak for each in halves if each), default=0.0)))
        noise = info.name == "bernoulli" or (info.mutates and len(inputs) == 1 and any(each.noise for each in known))
        lineage = Lineage(site, peak, hazards.passed_on(carried), origin, noise, activation, _operands(known))
        self._lineage[storage_key(output)] = lineage
        self.inspected(lineage, inputs, output)
        return replacement

    def inspected(self, lineage: Lineage, inputs: list[Tensor], output: Tensor) -> None:
        """For subclasses that want to know more of each op."""

    def _roundings(self, site: Site, args: Any, output: Tensor, exact: Tensor) -> list[Hazard]:
        if self.phase == "forward":
            hazard = hazards.find(site, args, output, exact)
            return [hazard] if hazard else []
        # A bias's gradient is a sum that may truly be near zero. A real flush shows in its terms first.
        if self.last_op == "sum":
            return []
        lost = float((output - exact).double().norm() / exact.double().norm())
        if lost > _NOTABLE_LOSS and float(exact.abs().max()) < 1:
            self._emit("flushed", site, {"peak": float(exact.abs().max()), "share": lost, "effect": "it is lost"})
        return []

    def _overflow(self, site: Site, known: list[Lineage], output: Tensor, exact: Tensor | None) -> Signal | None:
        if exact is None:
            return None
        lost = exact[exact.isfinite() & ~output.isfinite()]
        if not lost.numel():
            return None
        peak = float(lost.abs().max())
        if self.phase == "forward" and peak_without_masks(site.op, float(lost.min()), float(exact.max())) < peak:
            return Signal("mask-overflow", site, {"peak": peak})
        if known and _is_dropout(site, known):
            source = max(known, key=lambda each: each.peak)
            return self._emit(
                "overflow", source.site, {"peak": peak, "activations": source.operands, "when": " after dropout"}
            )
        return self._emit("overflow", site, {"peak": peak, "activations": _operands(known)})

    def _birth(
        self, site: Site, args: Any, known: list[Lineage], output: Tensor, upstream: tuple[Hazard, ...]
    ) -> Signal | None:
        """The cause of a non-finite result that is no overflow of this op; None for a deliberate infinity."""
        inherited = next((each.origin for each in known if each.origin), None)
        if inherited is not None:
            return inherited
        bad = [each for each in tensors_in(args) if has_values(each) and not each.isfinite().all()]
        given = [each for each in bad if storage_key(each) not in self._lineage and (each != -math.inf).all()]
        if (given and site.op in PRODUCTS | CASTS) or any(each.isnan().any() for each in given):
            return Signal("bad-values", site, {"holder": "the data or the weights"}, self.phase)
        asked_for = any(isinstance(each, float) and not math.isfinite(each) for each in args)
        if asked_for or (bad and not output.isnan().any()) or any(each.isnan().any() for each in bad):
            return None
        if site in self._excused:
            return None
        causes = [each for each in upstream if (each.kind == "mask-overflow") == bool(bad)]
        if not causes or self.phase == "backward":
            return self._emit("non-finite", site, {})
        return self._blame(site, causes)

    def _blame(self, consumer: Site, causes: list[Hazard]) -> Signal:
        cause, others = causes[0], tuple(each.site for each in causes)
        squash = next((each for each in causes if each.kind == "saturated"), None)
        guard_in_log = cause.kind == "lost-constant" and cause.site[1:] == consumer[1:] and consumer.op in LOGS
        if squash is not None and (cause is squash or guard_in_log):
            values = {"producer": str(squash.site.op).strip("_"), "effect": "the result is NaN or infinite"}
            return self._emit("saturated", consumer, values, others)
        if cause.kind == "mask-overflow" and not reads_masks(consumer):
            return self._emit("overflow", cause.site, cause.values | {"activations": 1})
        effect = {"effect": f"the {str(consumer.op).strip('_')} after it gives NaN or infinity"}
        return self._emit(cause.kind, cause.site, cause.values | effect, (consumer, *others))

    def _repaired(self, info: OpInfo, origin: Signal | None, output: Tensor, exact: Tensor | None) -> Tensor | None:
        if not self._repair or origin is None or origin.kind in ("bad-values", "non-finite"):
            return None
        if origin.kind != "overflow" or exact is None or exact.isnan().any():
            # The true value is unknown. Zeros at least let the same fault show in later layers.
            self._patched.add(origin.kind)
            return output.nan_to_num_(0.0, 0.0, 0.0)
        if info.mutates:
            return output.copy_(exact.clamp(-FP16.largest, FP16.largest))
        self._widened = True
        return exact

    def _emit(self, kind: str, site: Site, values: dict[str, Any], related: tuple[Site, ...] = ()) -> Signal:
        signal = Signal(kind, site, values, self.phase, related=related)
        # Any other kind of fault may be the doing of our own zeros.
        if not self._patched or kind in self._patched:
            self.signals.append(signal)
        return signal


def _is_dropout(site: Site, known: list[Lineage]) -> bool:
    """Dropout only rescales, so its peak or overflow belongs to the op before it."""
    return site.op == "native_dropout" or any(each.noise for each in known)


def _operands(known: list[Lineage]) -> int:
    return sum(each.activation for each in known)


def reads_masks(site: Site) -> bool:
    return any(word in str(site.op) for word in ("softmax", "attention", "logsumexp"))
