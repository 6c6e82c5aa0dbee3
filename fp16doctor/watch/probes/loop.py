"""Follows a training loop from step to step."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fp16doctor.execution.half_storage import watching_step
from fp16doctor.recording.gradient_flow import GradientFlowProbe
from fp16doctor.records.profile import Signal
from fp16doctor.runtime.half_optimizer import HalfOptimizer
from fp16doctor.torch_support.tensors import has_values, storage_key
from fp16doctor.torch_support.trees import tensors_in
from fp16doctor.watch.observations import Observations
from fp16doctor.watch.probes.models import DiscoveringTracker
from fp16doctor.watch.probes.ops import ScriptTracer

Original = Callable[..., Any]


class Enough(BaseException):
    """Ends the script. It is no Exception, so that the script's own handlers let it by."""


class Loop:
    """Each `around_` method stands in for the torch function that it is given first."""

    def __init__(self, most_steps: int) -> None:
        self.tracker = DiscoveringTracker()
        self.tracer = ScriptTracer(self.tracker)
        self.seen = Observations(self.tracker)
        self._most_steps = most_steps
        self._scaler: torch.amp.GradScaler | None = None
        self._scaled_loss_waiting = self._scaled_this_step = False
        self._stepping = contextlib.ExitStack()
        self._step_signals: list[Signal] = []
        self._inside_scaler = False
        self._optimizer_depth = 0
        self._backwards = 0

    def on_output(self, name: str, module: nn.Module, output: Any) -> None:
        if torch.is_grad_enabled():
            self.seen.on_output(name, module, output)

    def around_autocast(self, original: Original, autocast: Any, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(("device_type", "dtype", "enabled"), args, strict=False)) | kwargs
        default = torch.float16 if given.get("device_type") == "cuda" else None
        self.seen.asked_for_fp16 |= (
            bool(given.get("enabled", True)) and (given.get("dtype") or default) == torch.float16
        )
        original(autocast, *args, **kwargs)

    def around_scale(self, original: Original, scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        if scaler.is_enabled() and not self._inside_scaler:
            self._scaler, self._scaled_loss_waiting, self.seen.asked_for_fp16 = scaler, True, True
            self._note_losses(outputs)
        with self._as_scaler():
            return original(scaler, outputs)

    def around_backward(self, original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self.tracer.phase == "backward":
            # A reentrant checkpoint's inner pass.
            return original(tensors, *args, **kwargs)
        scaled, self._scaled_loss_waiting = self._scaled_loss_waiting, False
        if not scaled:
            self._note_losses(tensors)
        self._scaled_this_step |= scaled
        self._backwards += 1
        self.seen.ranges.scale = self._scaler.get_scale() if scaled and self._scaler else 1.0
        probes = [GradientFlowProbe(loss) for loss in tensors_in(tensors) if scaled]
        self.tracer.phase = "backward"
        try:
            return original(tensors, *args, **kwargs)
        finally:
            self.tracer.phase = "forward"
            with self._as_scaler():
                self.seen.after_backward(self.tracer, [edge for probe in probes for edge in probe.edges], scaled)
            if scaled and self.seen.ranges.scale != 1:
                weights = (weight for root in self.tracker.roots for weight in root.parameters())
                self.tracer.scaled_gradients = _gradient_storages(weights)

    def around_unscale(self, original: Original, scaler: torch.amp.GradScaler, optimizer: Optimizer) -> None:
        weights = _weights(optimizer)
        halves = [weight for weight in weights if weight.grad is not None and weight.grad.dtype == torch.float16]
        if halves and scaler.is_enabled() and not isinstance(optimizer, HalfOptimizer):
            self.seen.add(Signal("half-parameters", self.tracker.site(None), {"count": len(halves)}, "optimizer"))
        self.tracer.scaled_gradients -= _gradient_storages(weights)
        with self._as_scaler():
            original(scaler, optimizer)

    def around_scaler_step(self, original: Original, scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> Any:
        if not scaler.is_enabled():
            return original(scaler, *args, **kwargs)
        self._note_uses()
        with self._as_scaler():
            return original(scaler, *args, **kwargs)

    def around_update(self, original: Original, scaler: torch.amp.GradScaler, *args: Any, **kwargs: Any) -> None:
        with self._as_scaler():
            original(scaler, *args, **kwargs)
        if scaler.is_enabled() and self._backwards:
            self._end_step(scaler.get_scale())

    def before_optimizer_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizer_depth += 1
        # With a closure, as under Lightning, the forward pass is still to come.
        if self._optimizer_depth > 1 or not self._backwards:
            return
        weights = _weights(optimizer)
        still_scaled = _gradient_storages(weights) & self.tracer.scaled_gradients
        if still_scaled and not self._inside_scaler:
            self.seen.add(
                Signal("past-scaler", self.tracker.site(None), {"scale": self.seen.ranges.scale}, "optimizer")
            )
        self._stepping.enter_context(self._paused())
        halves = [weight for weight in weights if weight.dtype == torch.float16]
        template = Signal("", self.tracker.site(None), {"optimizer": "plain"})
        self._step_signals = self._stepping.enter_context(watching_step(optimizer, halves, template))

    def after_optimizer_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        self._optimizer_depth -= 1
        if self._optimizer_depth:
            return
        self._stepping.close()
        self.seen.samples += self._step_signals
        self._step_signals = []
        if not self._inside_scaler and self._backwards:
            self._end_step(None)

    def finish(self) -> None:
        """Take in what the last, unfinished step showed."""
        self._note_uses()
        self.seen.after_forward(self.tracer, [], unfinished=True)

    def _end_step(self, scale: float | None) -> None:
        self._note_uses()
        self.tracer.scaled_gradients = set()
        with self._paused():
            self.seen.end_step(self.tracer, scale if self._scaled_this_step else None)
        self._backwards, self._scaled_this_step = 0, False
        if self.seen.steps >= self._most_steps:
            raise Enough

    def _note_losses(self, losses: Any) -> None:
        with self._paused():
            self.seen.after_forward(self.tracer, [tensor.detach() for tensor in tensors_in(losses)])

    def _note_uses(self) -> None:
        for site, action in self.tracer.uses.items():
            self.seen.add(
                Signal("scaled-gradients", site, {"action": action, "scale": self.seen.ranges.scale}, "optimizer")
            )
        self.tracer.uses.clear()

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


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _gradient_storages(weights: Iterable[Tensor]) -> set[torch.UntypedStorage]:
    gradients = (weight.grad for weight in weights)
    return {storage_key(gradient) for gradient in gradients if gradient is not None and has_values(gradient)}
