"""The tracer for a live script. It also passes each op outside the backward pass to the loop's probes."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from fp16doctor.analysis.non_finite import NonFiniteCauses
from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.formats import FP16
from fp16doctor.listeners.watch.averages import AverageProbe
from fp16doctor.listeners.watch.casts import CastProbe
from fp16doctor.listeners.watch.hand_scale import HandScaleProbe
from fp16doctor.listeners.watch.round_trips import RoundTripProbe
from fp16doctor.listeners.watch.scaled_values import Scaled, ScaledValues
from fp16doctor.loop.loop import Loop
from fp16doctor.recording.ops import OpInfo
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.op_kinds import CASTS
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values, storage_key
from fp16doctor.torch_support.trees import are_finite, tensors_in

# Until a model is first called, a larger tensor is taken for a weight. Tracing an op takes several FP32 copies.
_MOST_VALUES_AT_LOADING = 2**16


class ScriptTracer(ShadowFp32Mode):
    """Records a whole script, in which the optimizer, evaluation and data loading run between the steps."""

    def __init__(self, loop: Loop, tracker: ModuleTracker) -> None:
        self.causes = NonFiniteCauses()
        super().__init__(tracker, self.causes, live=True)
        self.scaled, self.casts = ScaledValues(), CastProbe(loop)
        self.saw_fp16 = False
        self.hand_scale, self._loop = HandScaleProbe(), loop
        # Set while an optimizer is traced. Its gradients have passed the scaler.
        self.is_stepping = False
        # Where that optimizer last cast to FP16.
        self.cast_in_optimizer: Site | None = None
        # The storages of the weights that the models and optimizers hold.
        self.weights: WeakSet[torch.UntypedStorage] = WeakSet()
        # The loop's own writes to those weights, each with an is-finite flag that stays on the device until read.
        self.weight_writes: list[tuple[Site, Tensor]] = []
        # Where FP16 ops ran that no gradient passes through, as in evaluation.
        self.sites_without_grad: set[Site] = set()
        # The scaled gradient that one of the script's own hooks is working on.
        self.hooked_gradient: Tensor | None = None
        # Stale reads of autocast's cache, and this step's measurements of lost updates. The listener collects both.
        self.faults: list[Signal] = []
        self.averages: list[Signal] = []
        self._average_probe, self.round_trips = AverageProbe(), RoundTripProbe()

    def wants(self, op: Op, info: OpInfo) -> bool:
        return info.computes or info.name == "_local_scalar_dense"

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        written = [one for one in tensors_in(kwargs.get("out", args[:1])) if has_values(one)] if info.mutates else []
        self.casts.after_write(written)
        if self._loop.is_unseen or (self.phase == "backward" and not info.computes):
            return op(*args, **kwargs)
        inputs = [tensor for tensor in tensors_in(args) if has_values(tensor)]
        if not self.tracker.called and (info.sampler or any(one.numel() > _MOST_VALUES_AT_LOADING for one in inputs)):
            result = op(*args, **kwargs)
            # A cast can be made again, under the tracer, if it has overflowed.
            if info.name not in CASTS or are_finite(result):
                return result
        has_fp16 = kwargs.get("dtype") == torch.float16 or any(tensor.dtype == torch.float16 for tensor in inputs)
        self.saw_fp16 = self.saw_fp16 or has_fp16
        if self.phase == "backward":
            if info.name.startswith("clamp") and args[0] is self.hooked_gradient and _has_small_bound(args[1:]):
                self.scaled.clamped_in_a_hook(self.tracker.site(None))
            return super().record(op, info, args, kwargs)
        with_grad = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        is_scaled = self.scaled.touches(inputs)
        if has_fp16 and info.computes:
            self._before_fp16_op(op, info, args, kwargs, inputs, with_grad)
        # Loading data is no part of a step, and scaled gradients overflow as a matter of course.
        may_overflow = is_scaled and not self.is_stepping
        is_beside = not with_grad and (may_overflow or not (has_fp16 or torch.is_grad_enabled() or self.tracker.depth))
        result = op(*args, **kwargs) if is_beside or not info.computes else super().record(op, info, args, kwargs)
        with private.without_modes():
            self.round_trips.after_op(info, args, result)
            if not self.tracker.depth:
                self.hand_scale.after_op(info, args, result, self.tracker.site)
            if self.is_stepping and self.calls.is_users_cast and kwargs.get("dtype") == torch.float16:
                self.cast_in_optimizer = self.site(info)
            self._after_op(info, args, result, inputs, written, is_scaled)
        return result

    def forget_step(self) -> None:
        self.causes.sizes.peaks, self.causes.singular_nodes = {}, set()
        self.node_sites, self.averages = {}, []
        self.round_trips.forget_step()

    def _before_fp16_op(
        self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], with_grad: bool
    ) -> None:
        """Check an FP16 op for a stale cached cast and, if no gradient passes through it, for a lost update."""
        if (stale := self.casts.stale_read(inputs)) is not None:
            self.faults.append(stale)
        if not with_grad and not (torch.is_grad_enabled() and self.tracker.depth):
            self.sites_without_grad.add(self.site(info))
            # Inside a model, an addition that changes nothing is a residual stream's, and no average.
            if info.mutates or not self.tracker.depth:
                with private.without_modes():
                    share = self._average_probe.lost_share(op, info, args, kwargs)
                    stuck = self.round_trips.lost_share(info, args)
                if stuck is not None:
                    values = {"share": stuck, "optimizer": "plain"}
                    self.averages.append(Signal("small-update", self.site(info).whole_line, values, "optimizer"))
                self.averages += [] if share is None else [Signal("small-average", self.site(info), {"share": share})]

    def _after_op(
        self, info: OpInfo, args: Any, result: Any, inputs: list[Tensor], written: list[Tensor], is_scaled: bool
    ) -> None:
        """Track writes to weights, the loss scale and autocast's casts through an op."""
        if weights := [tensor for tensor in written if storage_key(tensor) in self.weights]:
            self.weight_writes += [(self.site(info).whole_line, weight.isfinite().all()) for weight in weights]
            if is_scaled:
                self.scaled.stepping(inputs, self.site(info))
        elif is_scaled:
            self.scaled.after_op(info, args, result, self.site(info))
        elif info.name == "_to_copy" and inputs and not self.calls.is_users_cast:
            self.casts.after_cast(inputs[0], result)
        elif inputs and self.scaled.multiplies_by_scale(info, args):
            self.scaled.mark(result, Scaled(1.0, self.site(info).whole_line))


def _has_small_bound(bounds: Any) -> bool:
    """Whether a clamp's bound is small enough to clip gradients. One near FP16's limit only guards against overflow."""
    return any(isinstance(bound, (int, float)) and abs(bound) < FP16.largest / DEFAULT_HEADROOM for bound in bounds)
