"""Follows a training loop from step to step."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fp16doctor.launch.script import Stop
from fp16doctor.listeners.watch.early_exits import EarlyExits
from fp16doctor.listeners.watch.models import DiscoveringTracker
from fp16doctor.listeners.watch.observations import Observations
from fp16doctor.listeners.watch.ops import ScriptTracer
from fp16doctor.listeners.watch.scaled_values import Scaled
from fp16doctor.listeners.watch.updates import UpdateProbe, total_of, weights_of
from fp16doctor.recording.gradient_flow import GradientFlowProbe, graph_nodes
from fp16doctor.records.profile import Signal
from fp16doctor.replay.half_storage import watching_step
from fp16doctor.runtime.half_optimizer import HalfOptimizer
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values, storage_key
from fp16doctor.torch_support.trees import tensors_in

Original = Callable[..., Any]


class Loop:
    """Each `around_` method stands in for the torch function that it is given first."""

    def __init__(self, most_steps: int) -> None:
        self.tracker = DiscoveringTracker()
        self.tracer = ScriptTracer(self.tracker)
        self.seen = Observations(self.tracker)
        self.early_exits = EarlyExits()
        self.has_trained = False
        self._updates, self._scaled = UpdateProbe(), self.tracer.scaled
        self._most_steps = most_steps
        self._optimizers: list[Optimizer] = []
        self._unscaled: list[Optimizer] = []
        self._scaler: torch.amp.GradScaler | None = None
        self._scaled_loss_waiting = self._scaled_this_step = self._inside_scaler = False
        self._stepping = contextlib.ExitStack()
        self._step_signals: list[Signal] = []
        self._optimizer_depth = self._backwards = 0

    def on_output(self, name: str, module: nn.Module, output: Any) -> None:
        if torch.is_grad_enabled():
            self.seen.on_output(name, module, output)
        if self._backwards and self.tracer.weight_writes and not self._optimizers and self.tracer.phase == "forward":
            # The loop updates its weights by hand.
            self._end_step(None)

    def around_autocast(self, original: Original, autocast: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("device_type", "dtype", "enabled"), args, strict=False)) | kwargs
        default = torch.float16 if given.get("device_type") == "cuda" else None
        is_fp16 = (given.get("dtype") or default) == torch.float16
        self.seen.asked_for_fp16 |= bool(given.get("enabled", True)) and is_fp16
        original(autocast, *args, **kwargs)

    def around_repr(self, original: Original, tensor: Tensor, **kwargs: Any) -> Any:
        self._scaled.printed(tensor, self.tracker.site(None))
        return original(tensor, **kwargs)

    def around_register_hook(self, original: Original, tensor: Tensor, hook: Original) -> Any:
        def followed(gradient: Tensor) -> Any:
            self.tracer.hooked_gradient = gradient if self.seen.ranges.scale > 1 else None
            try:
                return hook(gradient)
            finally:
                self.tracer.hooked_gradient = None

        return original(tensor, followed)

    def around_new_scaler(self, original: Original, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self.seen.scaler_line = self.tracker.site(None)

    def around_new_optimizer(self, original: Original, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.append(optimizer)

    def around_scheduler_step(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        self._updates.scheduler_line = self.tracker.site(None)
        return original(*args, **kwargs)

    def around_get_scale(self, original: Original, scaler: torch.amp.GradScaler) -> Any:
        self._scaled.user_knows_scale |= not self.tracer.paused
        with self._paused():
            return original(scaler)

    def around_scale(self, original: Original, scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        if not scaler.is_enabled() or self._inside_scaler:
            return original(scaler, outputs)
        self._scaler, self._scaled_loss_waiting, self.seen.asked_for_fp16 = scaler, True, True
        self._note_losses(outputs)
        with self._as_scaler():
            result, self._scaled.scale = original(scaler, outputs), scaler.get_scale()
        for loss, scaled in zip(tensors_in(outputs), tensors_in(result), strict=False):
            self._scaled.scaled(loss, scaled, self.tracker.site(None))
        return result

    def around_grad(self, original: Original, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Scaled gradients from here may overflow, and whatever the step computes from them is then non-finite too."""
        power = max(map(self._scaled.power_of, tensors_in(outputs)), default=0.0)
        if self._optimizers and any(
            isinstance(one, nn.Parameter) for one in tensors_in(args[:1] or kwargs.get("inputs"))
        ):
            # The loop may set `.grad` from these, and never call `backward`.
            self._backwards, self.has_trained = self._backwards + 1, True
        if self.tracer.phase == "backward" or not power:
            return original(outputs, *args, **kwargs)
        self._scaled_loss_waiting, self._scaled_this_step = False, True
        with self._backward_pass(self._scaled.scale**power, []):
            gradients = original(outputs, *args, **kwargs)
        for gradient in tensors_in(gradients):
            self._scaled.mark(gradient, Scaled(power, self.tracker.site("backward"), from_gradients=True))
        return gradients

    def around_backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.tracer.phase == "backward":
            # A reentrant checkpoint's inner pass, or this call again from inside a torch function mode.
            return original(tensors, *args, **kwargs)
        losses, seeds = list(tensors_in(tensors)), list(tensors_in(args[:1] or kwargs.get("grad_tensors")))
        loss = next(filter(None, map(self._scaled.of, losses + seeds)), Scaled(0.0))
        was_noted, self._scaled_loss_waiting = self._scaled_loss_waiting, False
        if not was_noted:
            self._note_losses(losses)
        self._scaled_this_step |= was_noted or loss.power > 0
        self._backwards, self.has_trained = self._backwards + 1, True
        weights, leaves = self._weights(), [leaf for tensor in losses for leaf in _leaves_of(tensor)]
        self.tracer.weights |= {storage_key(weight) for weight in weights if has_values(weight)}
        before = {weight: (_stamp(weight.grad), self._scaled.of(weight.grad)) for weight in (*weights, *leaves)}
        with self._backward_pass(self._scaled.scale if was_noted or loss.power else 1.0, losses):
            result = original(tensors, *args, **kwargs)
        if self._scaler is not None:
            loss = loss._replace(site=self.tracker.site("backward")) if loss.other_power is None else loss
            for weight, (stamp, known) in before.items():
                if _stamp(weight.grad) != stamp:
                    self._scaled.accumulated(weight.grad, known, loss)
        return result

    def around_unscale(self, original: Original, scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
        if scaler.is_enabled():
            self._before_unscaling(optimizer)
            self.early_exits.start()
        with self._as_scaler():
            original(scaler, optimizer)

    def around_scaler_step(
        self, original: Original, scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> Any:
        if not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        # A fused optimizer unscales for itself.
        self._before_unscaling(optimizer)
        self.early_exits.start()
        with self._as_scaler():
            self._updates.offered(optimizer, self.tracker.weights(), self.tracker.site(None))
            return original(scaler, optimizer, *args, **kwargs)

    def around_update(self, original: Original, scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
        with self._as_scaler():
            original(scaler, *args, **kwargs)
            scale = scaler.get_scale()
        self.early_exits.forget()
        self._unscaled = []
        if scaler.is_enabled() and self._backwards:
            self._end_step(scale)

    def before_optimizer_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizer_depth += 1
        if self._optimizer_depth > 1:
            return
        weights, site = weights_of(optimizer), self.tracker.site(None)
        if not self._inside_scaler:
            self._scaled.stepping(_gradients(weights), site)
            with self._paused():
                self._updates.offered(optimizer, self.tracker.weights(), site)
        # With a closure, as under Lightning, the forward pass is still to come.
        if self._backwards or not any(map(callable, (*args[1:], *kwargs.values()))):
            self._stepping.enter_context(self._paused())
            halves = [weight for weight in weights if weight.dtype == torch.float16]
            template = Signal("", self.tracer.casts.line_that_cast(halves) or site, {"optimizer": "plain"})
            self._step_signals = self._stepping.enter_context(watching_step(optimizer, halves, template))

    def after_optimizer_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizer_depth -= 1
        if self._optimizer_depth:
            return
        self._stepping.close()
        self.seen.samples += self._step_signals
        self._step_signals = []
        with self._paused():
            self._check_writes()
            if not private.was_told_to_skip(optimizer):
                self._updates.taken(optimizer)
            if not math.isfinite(total_of(weights_of(optimizer))):
                was_refused = self._scaled_this_step or (self._scaler is not None and not self._backwards)
                self.seen.weights_failed(
                    self.tracer,
                    self.tracker.site(None),
                    "refused" if was_refused and not self._inside_scaler else "step",
                )
        if not self._inside_scaler and self._backwards:
            self._end_step(None)

    def finish(self, has_crashed: bool) -> None:
        """Take in what came after the last step, and what takes the whole run to see."""
        self._check_writes()
        self.seen.finish(self.tracer, is_failing=has_crashed or not self.has_trained)
        self.seen.late_signals += self._updates.signals(self.tracker.weights()) if self.tracer.saw_fp16 else []

    def _weights(self) -> list[Tensor]:
        stepped = (weight for optimizer in self._optimizers for weight in weights_of(optimizer))
        return list(dict.fromkeys([*self.tracker.weights(), *stepped]))

    def _before_unscaling(self, optimizer: Optimizer) -> None:
        if any(optimizer is done for done in self._unscaled):
            return
        self._unscaled.append(optimizer)
        weights, site = weights_of(optimizer), self.tracker.site(None)
        halves = [weight for weight in weights if weight.grad is not None and weight.grad.dtype == torch.float16]
        if halves and not isinstance(optimizer, HalfOptimizer):
            cause = self.tracer.casts.line_that_cast(halves) or site
            self.seen.add(Signal("half-parameters", cause, {"count": len(halves)}, "optimizer"))
        self._scaled.unscaled(_gradients(weights), site)

    @contextlib.contextmanager
    def _backward_pass(self, scale: float, losses: list[Tensor]) -> Iterator[None]:
        self.seen.ranges.scale = scale
        probes = [GradientFlowProbe(loss) for loss in losses]
        self.tracer.phase = "backward"
        try:
            yield
        finally:
            self.tracer.phase = "forward"
            with self._as_scaler():
                edges = [edge for probe in probes for edge in probe.edges]
                self.seen.after_backward(self.tracer, edges, self._scaled_this_step, is_whole=bool(losses))

    def _check_writes(self) -> None:
        """Take in the faults that the tracer has seen in the loop's own code."""
        writes, self.tracer.weight_writes = self.tracer.weight_writes, []
        self.seen.add(*self.tracer.faults, *self._scaled.signals)
        self.tracer.faults, self._scaled.signals = [], []
        are_finite = torch.stack([flag.to(writes[0][1].device) for _, flag in writes]).tolist() if writes else []
        if not all(are_finite):
            self.seen.weights_failed(self.tracer, writes[are_finite.index(False)][0], "write")

    def _end_step(self, scale: float | None) -> None:
        with self._paused():
            self._scaled.end_step()
            self._check_writes()
            self.seen.end_step(self.tracer, scale if self._scaled_this_step else None)
        self._backwards, self._scaled_this_step = 0, False
        if self.seen.steps >= self._most_steps:
            raise Stop

    def _note_losses(self, losses: Any) -> None:
        with self._paused():
            self._check_writes()
            self.seen.after_forward(self.tracer, [tensor.detach() for tensor in tensors_in(losses)])

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        before, self.tracer.paused = self.tracer.paused, True
        try:
            yield
        finally:
            self.tracer.paused = before

    @contextlib.contextmanager
    def _as_scaler(self) -> Iterator[None]:
        before, self._inside_scaler = self._inside_scaler, True
        try:
            with self._paused():
                yield
        finally:
            self._inside_scaler = before


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    """It changes whenever a backward pass adds to the gradient."""
    return None if gradient is None else (id(gradient), private.version(gradient))


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    targets = (target for node in graph_nodes(loss) for target, _ in node.next_functions)
    return (target.variable for target in targets if hasattr(target, "variable"))
