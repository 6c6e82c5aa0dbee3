"""Follows a training loop from step to step."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.listeners.watch.arrays import ArrayProbe
from fp16doctor.listeners.watch.models import WatchedModels
from fp16doctor.listeners.watch.observations import Observations
from fp16doctor.listeners.watch.ops import ScriptTracer
from fp16doctor.listeners.watch.scaled_values import Scaled
from fp16doctor.listeners.watch.updates import UpdateProbe, total_of
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.recording.gradient_flow import GradientFlowProbe, leaves_of
from fp16doctor.recording.ops import eager
from fp16doctor.records.profile import Signal, Site
from fp16doctor.replay.half_storage import watching_step
from fp16doctor.replay.scaler_step import bfloat16_refusal
from fp16doctor.runtime.half_optimizer import HalfOptimizer
from fp16doctor.runtime.parallel import is_sharded_scaler
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values, storage_key, weights_of
from fp16doctor.torch_support.trees import are_finite, tensors_in

# Tracing costs several times the call itself, and an evaluation may be far longer than the steps around it.
_MOST_TRACED_CALLS = 32


class WatchListener:
    """Checks each step of a loop between `attach` and `detach`, and calls `on_step` after it."""

    def __init__(self, loop: Loop, on_step: Callable[[], None]) -> None:
        self.models = WatchedModels(loop)
        self.tracker = self.models.tracker
        self.tracer = ScriptTracer(loop, self.tracker)
        self.seen = Observations(self.tracker)
        self.has_trained = False
        # The loop's latest call of `unscale_` or `step` that no `update` has followed.
        self.awaits_update: Site | None = None
        # Where anomaly detection was last switched on, and whether the latest backward pass was a scaled one.
        self.anomaly_line, self.was_scaled = Site(), False
        self._loop, self._on_step = loop, on_step
        self._arrays = ArrayProbe(loop)
        self._updates, self._scaled = UpdateProbe(), self.tracer.scaled
        # A weak set, in the order they were made.
        self.optimizers = WeakIdKeyDictionary()
        # The optimizers that have been unscaled since the last `scaler.update()`.
        self._unscaled: list[Optimizer] = []
        # `_scaled_loss_waiting` holds from `scaler.scale` to that loss's backward pass. `_has_gradients` is whether the
        # optimizer that is stepping has gradients or a closure.
        self._has_scaler = self._scaled_loss_waiting = self._scaled_this_step = self._has_gradients = False
        self._stepping, self._attached, self._detached = (contextlib.ExitStack() for _ in range(3))
        self._step_signals: list[Signal] = []
        self._optimizer_depth = self._backwards = self._calls_without_grad = 0
        loop.on(events.AnomalyMode, self._on_anomaly_mode)
        loop.on(events.NewScaler, self._on_new_scaler)
        loop.on(events.NewOptimizer, self._on_new_optimizer)
        loop.on(events.GradientHook, self._on_hook)
        for context in (self.tracer, self.tracer.calls, self._detached, self._attached):
            loop.hold(context)
        self.attach()

    def attach(self) -> None:
        """Start checking, with nothing seen so far. A new listener is attached already."""
        self._detached.close()
        self.forget()
        handlers: dict[type, Callable[[Any], Any]] = {
            events.ModuleCall: self._on_call,
            events.Block: self._on_block,
            events.Printing: self._on_printing,
            events.SchedulerStep: self._on_scheduler_step,
            events.ScaleRead: self._on_scale_read,
            events.Scale: self._on_scale,
            events.Grad: self._on_grad,
            events.Backward: self._on_backward,
            events.Unscale: self._on_unscaling,
            events.ScalerStep: self._on_unscaling,
            events.ScalerUpdate: self._on_update,
            events.StepBegins: self._before_step,
            events.StepEnded: self._after_step,
        }
        for kind, handler in handlers.items():
            self._loop.on(kind, handler)
            self._attached.callback(self._loop.off, kind, handler)
        self._attached.enter_context(eager())
        self._attached.enter_context(self.models.kept_alive())
        self._attached.enter_context(self.tracker.tracking(self._on_output))

    def forget(self) -> None:
        """Drop all that has been observed, apart from the line that made the scaler."""
        scaler_line, self.seen = self.seen.scaler_line, Observations(self.tracker)
        self.seen.scaler_line, self._updates = scaler_line, UpdateProbe()

    def detach(self) -> None:
        """Stop checking and tracing, so that the loop runs at full speed."""
        self._attached.close()
        self._detached.enter_context(self._untraced())
        self._scaled.forget()
        self._updates = UpdateProbe()
        self._unscaled, self.awaits_update, self._optimizer_depth, self._backwards = [], None, 0, 0

    @contextlib.contextmanager
    def _untraced(self) -> Iterator[None]:
        with private.set_aside(self.tracer), private.set_aside(self.tracer.calls):
            yield

    def _on_call(self, call: events.ModuleCall) -> Any:
        """Trace only the first calls of a long evaluation. For the rest, only check that the results are finite."""
        if call.model is not None:
            self._calls_without_grad = 0 if torch.is_grad_enabled() else self._calls_without_grad + 1
        if call.model is None or self._calls_without_grad <= _MOST_TRACED_CALLS:
            return call.proceed()
        with self._untraced():
            result = call.proceed()
        if not are_finite(result) and are_finite((call.args, call.kwargs)):
            self.seen.untraced_failure = self.seen.untraced_failure or self.tracker.site(None)
        return result

    def _on_output(self, name: str, module: nn.Module, output: Any) -> None:
        if torch.is_grad_enabled():
            self.seen.on_output(name, module, output)
        if self._backwards and self.tracer.weight_writes and not self.optimizers and self.tracer.phase == "forward":
            # The loop updates its weights by hand.
            self._end_step(None)

    def _on_block(self, block: events.Block) -> None:
        self.seen.asked_for_fp16 |= block.dtype == torch.float16

    def _on_anomaly_mode(self, call: events.AnomalyMode) -> None:
        if call.subject and not torch.is_anomaly_enabled():
            self.anomaly_line = self.tracker.site(None)
        call.proceed()

    def _on_printing(self, call: events.Printing) -> Any:
        self._scaled.printed(call.subject, self.tracker.site(None))
        return call.proceed()

    def _on_hook(self, call: events.GradientHook) -> Any:
        """Wrap a tensor hook, so that the tracer knows when the script's code is working on a scaled gradient."""
        hook = call.argument(1, "hook")

        def followed(gradient: Tensor) -> Any:
            self.tracer.hooked_gradient = gradient if self.seen.ranges.scale > 1 else None
            try:
                return hook(gradient)
            finally:
                self.tracer.hooked_gradient = None

        call.args, call.kwargs = (call.subject, followed), {}
        return call.proceed()

    def _on_new_scaler(self, call: events.NewScaler) -> None:
        call.proceed()
        self.seen.scaler_line = self.tracker.site(None)

    def _on_new_optimizer(self, call: events.NewOptimizer) -> None:
        call.proceed()
        self.optimizers[call.subject] = None
        self.seen.on_new_optimizer()

    def _on_scheduler_step(self, call: events.SchedulerStep) -> Any:
        self._updates.scheduler_line = self.tracker.site(None)
        return call.proceed()

    def _on_scale_read(self, call: events.ScaleRead) -> Any:
        self._scaled.user_knows_scale |= not self._loop.is_unseen
        with self._loop.unseen():
            return call.proceed()

    def _on_scale(self, call: events.Scale) -> Any:
        if not call.subject.is_enabled():
            return call.proceed()
        self._has_scaler = self._scaled_loss_waiting = self.seen.asked_for_fp16 = True
        self._note_losses(losses := call.argument(1, "outputs"))
        with self._loop.unseen():
            result, self._scaled.scale = call.proceed(), call.subject.get_scale()
        for loss, scaled in zip(tensors_in(losses), tensors_in(result), strict=False):
            self._scaled.scaled(loss, scaled, self.tracker.site(None))
        return result

    def _on_grad(self, call: events.Grad) -> Any:
        """Follow `autograd.grad`. Its scaled gradients may overflow routinely, along with all that is made of them."""
        power = max(map(self._scaled.power_of, tensors_in(call.argument(0, "outputs"))), default=0.0)
        inputs = call.argument(1, "inputs")
        # Looking into an iterator would use it up, so it is taken for `model.parameters()`.
        is_of_weights = isinstance(inputs, Iterator) or any(isinstance(one, nn.Parameter) for one in tensors_in(inputs))
        if self.optimizers and is_of_weights:
            # The loop may set `.grad` from these, and never call `backward`.
            self._backwards, self.has_trained = self._backwards + 1, True
        if self.tracer.phase == "backward":
            return call.proceed()
        if not power:
            return self._unscaled_grad(call)
        self._scaled_loss_waiting, self._scaled_this_step = False, True
        with self._backward_pass(self._scaled.scale**power, []):
            gradients = call.proceed()
        with self._loop.unseen():
            # With `create_graph` the tracer does not see the backward ops.
            if not math.isfinite(total_of(list(tensors_in(gradients)))):
                self.seen.gradients_overflowed()
        for gradient in tensors_in(gradients):
            self._scaled.mark(gradient, Scaled(power, self.tracker.site("backward"), from_gradients=True))
        return gradients

    def _unscaled_grad(self, call: events.Grad) -> Any:
        """Run `autograd.grad` on an unscaled output, and report non-finite gradients that the tracer has not explained.

        The tracer sees only an op's first result, and a layer's backward gives its weight's gradient second.
        """
        gradients = call.proceed()
        with self._loop.unseen():
            if self.tracer.saw_fp16 and not math.isfinite(total_of(list(tensors_in(gradients)))):
                self.tracer.readings.flush()
                has_cause = any(signal.kind != "non-finite" for signal in self.tracer.causes.signals)
                if not has_cause and math.isfinite(total_of(list(tensors_in(call.argument(0, "outputs"))))):
                    self.tracer.causes.signals.append(Signal("inner-gradient", self.tracker.site("grad")))
        return gradients

    def _on_backward(self, call: events.Backward) -> Any:
        if self.tracer.phase == "backward":
            return call.proceed()
        losses, seeds = list(tensors_in(call.outputs)), list(tensors_in(call.seeds))
        loss = next(filter(None, map(self._scaled.of, losses + seeds)), Scaled(0.0))
        was_noted, self._scaled_loss_waiting = self._scaled_loss_waiting, False
        if not was_noted:
            self._note_losses(losses)
        self._scaled_this_step |= was_noted or loss.power > 0
        self.tracer.hand_scale.before_backward(losses, _gradients(self._weights()))
        self._backwards, self.has_trained = self._backwards + 1, True
        weights, leaves = self._weights(), [leaf for tensor in losses for leaf in leaves_of(tensor)]
        self.tracer.weights |= {storage_key(weight) for weight in weights if has_values(weight)}
        before = {weight: (_stamp(weight.grad), self._scaled.of(weight.grad)) for weight in (*weights, *leaves)}
        with self._backward_pass(self._scaled.scale if was_noted or loss.power else 1.0, losses):
            result = call.proceed()
        if self._has_scaler:
            loss = loss._replace(site=self.tracker.site("backward")) if loss.other_power is None else loss
            for weight, (stamp, known) in before.items():
                if _stamp(weight.grad) != stamp:
                    self._scaled.accumulated(weight.grad, known, loss)
        return result

    def _on_unscaling(self, call: events.Unscale | events.ScalerStep) -> Any:
        """Check the gradients at `scaler.unscale_`, or at `scaler.step`, which unscales them if that was not called."""
        if not call.subject.is_enabled():
            return call.proceed()
        optimizer, site = call.argument(1, "optimizer"), self.tracker.site(None)
        self._before_unscaling(optimizer, takes_fp16=is_sharded_scaler(call.subject))
        self.awaits_update = self.awaits_update or site
        with self._loop.unseen():
            if isinstance(call, events.ScalerStep):
                self._updates.offered(optimizer, self.models.weights(), site)
            try:
                return call.proceed()
            except RuntimeError as error:
                self.seen.add(*bfloat16_refusal(error, weights_of(optimizer), site))
                raise

    def _on_update(self, call: events.ScalerUpdate) -> None:
        with self._loop.unseen():
            call.proceed()
            scale = call.subject.get_scale()
        self._unscaled, self.awaits_update = [], None
        if call.subject.is_enabled() and self._backwards:
            self._end_step(scale)

    def _is_scalers_step(self) -> bool:
        """Whether a scaler that is switched on is stepping the optimizer."""
        return self._loop.is_inside(events.ScalerStep) and self.awaits_update is not None

    def _before_step(self, step: events.StepBegins) -> None:
        self._optimizer_depth += 1
        if self._optimizer_depth > 1:
            return
        weights, site = weights_of(step.optimizer), self.tracker.site(None)
        if not self._is_scalers_step():
            self._scaled.stepping(_gradients(weights), site)
            self.seen.add(*self.tracer.hand_scale.stepping(_gradients(weights)))
            with self._loop.unseen():
                self._updates.offered(step.optimizer, self.models.weights(), site)
        self._has_gradients = step.closure is not None or bool(_gradients(weights))
        if (closure := step.closure) is not None:
            step.closure = self._loop.unseen(False)(closure)
        # With a closure, as under Lightning, the forward pass is still to come.
        if self._backwards or step.closure is None:
            halves = [weight for weight in weights if weight.dtype == torch.float16]
            # An optimizer of the script's own may cast to FP16 by itself, as Muon does, so its ops are traced.
            is_traced = not halves and not type(step.optimizer).__module__.startswith(("torch.", "fp16doctor."))
            self._stepping.enter_context(self._loop.unseen(not is_traced))
            self.tracer.is_stepping = is_traced
            template = Signal("", self.tracer.casts.line_that_cast(halves) or site, {"optimizer": "plain"})
            self._step_signals = self._stepping.enter_context(watching_step(step.optimizer, halves, template))

    def _after_step(self, step: events.StepEnded) -> None:
        self._optimizer_depth -= 1
        if self._optimizer_depth:
            return
        self._stepping.close()
        self.tracer.is_stepping = False
        self.seen.samples += self._step_signals
        self._step_signals = []
        with self._loop.unseen():
            self._check_writes()
            self.seen.after_optimizer(self.tracer)
            # `--amp` skips a step by hiding its gradients.
            if not private.was_told_to_skip(step.optimizer) and (self._has_gradients or not self.seen.was_skipped):
                self._updates.taken(step.optimizer)
            if not math.isfinite(total_of(weights_of(step.optimizer))):
                was_refused = self._scaled_this_step or (self._has_scaler and not self._backwards)
                cause = "refused" if was_refused and not self._is_scalers_step() else "step"
                self.seen.weights_failed(self.tracer, self.tracker.site(None), cause)
        if not self._is_scalers_step() and self._backwards:
            self._end_step(None)

    def finish(self, has_crashed: bool) -> None:
        """Collect the signals from after the last step, and those that need the whole run, such as stuck weights."""
        self._check_writes()
        self.seen.finish(self.tracer, is_failing=has_crashed or not self.has_trained)
        self.seen.late_signals += self._updates.signals(self.models.weights()) if self.tracer.saw_fp16 else []

    def _weights(self) -> list[Tensor]:
        stepped = (weight for optimizer in self.optimizers for weight in weights_of(optimizer))
        return list(dict.fromkeys([*self.models.weights(), *stepped]))

    def _before_unscaling(self, optimizer: Optimizer, takes_fp16: bool) -> None:
        """Once a step for each optimizer, check the dtype and scale of the gradients that the scaler will divide."""
        if any(optimizer is done for done in self._unscaled):
            return
        self._unscaled.append(optimizer)
        weights, site = weights_of(optimizer), self.tracker.site(None)
        halves = [weight for weight in weights if weight.grad is not None and weight.grad.dtype == torch.float16]
        if halves and not takes_fp16 and not isinstance(optimizer, HalfOptimizer):
            cause = self.tracer.casts.line_that_cast(halves) or site
            self.seen.add(Signal("half-parameters", cause, {"count": len(halves)}, "optimizer"))
        self._scaled.unscaled(_gradients(weights), site)

    @contextlib.contextmanager
    def _backward_pass(self, scale: float, losses: list[Tensor]) -> Iterator[None]:
        """Trace a backward pass at this loss scale. `losses` is empty for `autograd.grad`."""
        self.seen.ranges.scale, self.was_scaled = scale, scale > 1
        probes = [GradientFlowProbe(loss) for loss in losses]
        self.tracer.phase = "backward"
        try:
            yield
        finally:
            self.tracer.phase = "forward"
            self.tracer.round_trips.after_backward()
            with self._loop.unseen():
                edges = [edge for probe in probes for edge in probe.edges]
                self.seen.after_backward(self.tracer, edges, self._scaled_this_step, is_whole=bool(losses))

    def _check_writes(self) -> None:
        """Collect the probes' faults, and check that the loop's own writes to weights left them finite."""
        writes, self.tracer.weight_writes = self.tracer.weight_writes, []
        self.seen.add(*self._arrays.signals, *self.tracer.casts.overflows, *self.tracer.faults, *self._scaled.signals)
        self.tracer.faults, self._scaled.signals = [], []
        flags = torch.stack([flag.to(writes[0][1].device) for _, flag in writes]).tolist() if writes else []
        if not all(flags):
            self.seen.weights_failed(self.tracer, writes[flags.index(False)][0], "write")

    def _end_step(self, scale: float | None) -> None:
        with self._loop.unseen():
            self._scaled.end_step()
            self._check_writes()
            self.seen.end_step(self.tracer, scale if self._scaled_this_step else None)
        self._backwards, self._scaled_this_step = 0, False
        self._on_step()

    def _note_losses(self, losses: Any) -> None:
        with self._loop.unseen():
            self._check_writes()
            self.seen.after_forward(self.tracer, [tensor.detach() for tensor in tensors_in(losses)])


def _gradients(weights: list[Tensor]) -> list[Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


def _stamp(gradient: Tensor | None) -> tuple[int, int] | None:
    """A value that changes whenever a backward pass adds to the gradient."""
    return None if gradient is None else (id(gradient), private.version(gradient))
