"""Scales each backward pass of a script that has no scaler, and shows the script only true gradients."""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.identity import IdentitySet
from fp16doctor.listeners.skipping import skip_steps
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.recording.gradient_flow import leaves_of
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support.frames import is_our_hook
from fp16doctor.torch_support.tensors import HALF_DTYPES, widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in

_HALF_WEIGHTS = "--amp needs the trainable weights in FP32, and some are {}. Load them in FP32; frozen ones may stay."


class AddedScaling:
    """Each backward pass is a whole step of `scaler`: scaled, unscaled and checked before the script goes on.

    After an overflow the gradients are zero, so an update that is written by hand does nothing, and an optimizer's next
    step is skipped. All this is left out while `is_wanted` says no, as it does once the script has a scaler of its own.
    """

    def __init__(
        self, loop: Loop, scaler: Scaler, is_wanted: Callable[[], bool], refuse: Callable[[str], NoReturn]
    ) -> None:
        self._scaler, self._is_wanted, self._refuse = scaler, is_wanted, refuse
        # DDP averages scaled gradients, so all ranks must keep one scale. A pass that it does not share has its own.
        self._shared, self._unshared = scaler, Scaler(scaler.settings, "cpu")
        self._has_ddp = self._is_ddps_pass = False
        # The scale of the pass that is running.
        self._scale = 1.0
        # False under DDP's `no_sync`, where the other ranks would not hear of an overflow.
        self._is_synced = True
        # The script's hooks on accumulated gradients, which wait until those are unscaled.
        self._waiting: list[Callable[[], Any]] = []
        # A reentrant checkpoint hides its weights from the graph, so those of the models are taken too. The second
        # table has the weights whose gradients overflowed, each with the scaler of that pass.
        self._models, self._overflowed = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.Backward, self._on_backward)
        loop.on(events.Grad, self._on_grad)
        loop.on(events.GradientHook, self._on_hook)
        loop.on(events.AccumulationHook, self._on_accumulation_hook)
        loop.on(events.StepBegins, self._before_step)
        skip_steps(loop, self._overflowed.__contains__)
        loop.on(events.StepEnded, self._after_step)

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is not None:
            self._models[call.model] = None
        if isinstance(call.subject, DistributedDataParallel) and torch.is_grad_enabled():
            self._is_synced = call.subject.require_backward_grad_sync
            self._has_ddp = self._is_ddps_pass = True
        return call.proceed()

    def _on_backward(self, call: events.Backward) -> None:
        if not self._scales(call):
            call.proceed()
            return
        leaves = (leaf for output in tensors_in(call.outputs) for leaf in leaves_of(output))
        of_models = (weight for model in self._models for weight in model.parameters() if weight.requires_grad)
        weights = list(IdentitySet([*leaves, *of_models]))
        self._refuse_half_weights(weights)
        is_shared, self._is_ddps_pass = self._is_ddps_pass or not self._has_ddp, False
        self._scaler = self._shared if is_shared else self._unshared
        for weight in weights:
            if weight.grad is None or (is_shared and self._overflowed.get(weight) is self._unshared):
                self._overflowed.pop(weight, None)
        # What has accumulated takes the scale too. A power of two rounds nothing, and this needs no second copy.
        _multiply(weights, self._scaler.get_scale())
        self._scaled(call)
        if self._is_synced or not is_shared:
            self._unscale(weights, weights)
        else:
            # An overflow stays in the gradients until the pass that shares them.
            _multiply(weights, 1 / self._scaler.get_scale())
        while self._waiting:
            self._waiting.pop(0)()

    def _on_grad(self, call: events.Grad) -> Any:
        """A loop may get its weights' gradients this way. Those of an input, as for a penalty, need no scale."""
        inputs = list(tensors_in(call.argument(1, "inputs")))
        if not self._scales(call) or not all(isinstance(one, nn.Parameter) for one in inputs):
            return call.proceed()
        self._refuse_half_weights(inputs)
        self._scaler = self._unshared if self._has_ddp else self._shared
        # Copies, since two gradients may share their memory.
        gradients = map_tensors(torch.clone, self._scaled(call))
        holders = [gradient.detach() for gradient in tensors_in(gradients)]
        for holder in holders:
            holder.grad = holder.detach()
        self._unscale(holders, inputs)
        return gradients

    def _on_hook(self, call: events.GradientHook) -> Any:
        hook = call.argument(1, "hook")

        def on_true_gradient(gradient: Tensor | None) -> Any:
            if self._scale == 1 or gradient is None:
                return hook(gradient)
            true = widen(gradient) / self._scale
            changed = hook(true)
            # A hook that clamps must not hide an overflow from the scaler.
            scaled = ((true if changed is None else changed) * self._scale).to(gradient.dtype)
            return scaled if gradient.is_sparse else scaled.where(gradient.isfinite(), gradient)

        if not is_our_hook(hook):
            call.args, call.kwargs = (call.subject, on_true_gradient), {}
        return call.proceed()

    def _on_accumulation_hook(self, call: events.AccumulationHook) -> Any:
        hook = call.argument(1, "hook")

        def once_unscaled(weight: Tensor) -> None:
            if self._scale == 1:
                hook(weight)
            else:
                self._waiting.append(functools.partial(torch.no_grad()(hook), weight))

        call.args, call.kwargs = (call.subject, once_unscaled), {}
        return call.proceed()

    def _before_step(self, _: events.StepBegins) -> None:
        if self._scale != 1:
            self._refuse("--amp cannot unscale the gradients of an optimizer that steps inside the backward pass.")

    def _after_step(self, step: events.StepEnded) -> None:
        for weight in (weight for group in step.optimizer.param_groups for weight in group["params"]):
            self._overflowed.pop(weight, None)

    def _scales(self, call: events.Backward | events.Grad) -> bool:
        """Gradients that keep their graph are part of a later loss, which is scaled then."""
        is_plain = not call.argument(3 + isinstance(call, events.Grad), "create_graph")
        return is_plain and self._scale == 1 and self._scaler.is_enabled() and self._is_wanted()

    def _scaled(self, call: events.Backward | events.Grad) -> Any:
        outputs = call.argument(0, "tensors", "outputs")
        call.kwargs = {name: value for name, value in call.kwargs.items() if name not in ("tensors", "outputs")}
        call.args = (self._scaler.scale(map_tensors(widen, outputs)), *call.args[1:])
        self._scale = self._scaler.get_scale()
        try:
            # Scaled gradients overflow as a matter of course.
            with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled(), check_nan=False):
                return call.proceed()
        finally:
            self._scale = 1.0

    @torch.no_grad()
    def _unscale(self, holders: list[Tensor], weights: list[Tensor]) -> None:
        """Unscale and check the `.grad` of each holder, which is the gradient of one of the `weights`."""
        scale, skipped = self._scaler.get_scale(), self._scaler.skipped_steps
        # The scaler's kernel takes no 16-bit gradient, such as that of an activation which was made a leaf.
        _multiply((holder for holder in holders if holder.dtype in HALF_DTYPES), 1 / scale)
        wide = [holder for holder in holders if holder.dtype not in HALF_DTYPES]
        stand_in: Any = types.SimpleNamespace(param_groups=[{"params": wide}])
        self._scaler.unscale_(stand_in)
        self._scaler.update()
        if self._scaler.skipped_steps > skipped:
            self._overflowed.update((weight, self._scaler) for weight in weights)
            for gradient in (holder.grad for holder in holders if holder.grad is not None):
                gradient.zero_()

    def _refuse_half_weights(self, weights: list[Tensor]) -> None:
        for weight in weights:
            if isinstance(weight, nn.Parameter) and weight.dtype in HALF_DTYPES:
                self._refuse(_HALF_WEIGHTS.format(weight.dtype))


@torch.no_grad()
def _multiply(holders: Iterable[Tensor], factor: float) -> None:
    for gradient in (holder.grad for holder in holders if holder.grad is not None):
        gradient.mul_(factor)
