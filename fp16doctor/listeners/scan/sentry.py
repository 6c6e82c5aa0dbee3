"""Tells a fault from a routine overflow, cheaply enough to stay on for a whole run."""

import math
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from fp16doctor.analysis.thresholds import COLLAPSED_SCALE, COLLAPSED_SKIPS, FEWEST_SETTLED_STEPS, SUNKEN_SCALE_FACTOR
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.profile import Site
from fp16doctor.records.scaling import DEFAULT_SCALE
from fp16doctor.torch_support import frames, private
from fp16doctor.torch_support.tensors import weights_of


class Sentry:
    """Checks losses and gradients for non-finite values that a GradScaler will not recover from.

    While `is_on`, it calls `on_fault` for such gradients, before the optimizer has changed any weight.
    """

    def __init__(self, loop: Loop, on_fault: Callable[[], None]) -> None:
        self.is_on = False
        # The scale of the latest scaled loss, and where an optimizer last stepped.
        self.scale, self.step_line = 1.0, Site()
        self._loop, self._on_fault = loop, on_fault
        self._scaler: torch.amp.GradScaler | None = None
        # Those that a scaler steps. One backward pass may serve several, and an overflow in any lowers the scale.
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._overflows_in_a_row = 0
        # The latest scale with the number of steps that it has held, and the highest that has held for long.
        self._steady, self._settled = (0.0, 0), 0.0
        # Whether the step has taken scaled gradients with `autograd.grad`, and whether it has had a backward pass.
        self._has_scaled_slopes = self._has_gradients = self._has_scaled_a_loss = False
        loop.on(events.Scale, self._on_scale)
        loop.on(events.Grad, self._on_grad)
        loop.on(events.Unscale, self._on_unscaling)
        loop.on(events.ScalerStep, self._on_unscaling)
        loop.on(events.StepBegins, self._before_step)

    @property
    def has_scaler(self) -> bool:
        return self._scaler is not None

    def is_fault(self, loss: float, models: Iterable[nn.Module]) -> bool:
        """Whether this loss is non-finite for a reason other than the loss scale. Call it before each backward pass.

        A gradient penalty or SAM's second loss is computed from scaled gradients, and may overflow routinely.
        """
        has_scaled_slopes, has_gradients = self._has_scaled_slopes, self._has_gradients
        self._has_scaled_slopes, self._has_scaled_a_loss, self._has_gradients = False, False, True
        if self._scaler is not None:
            with self._loop.unseen():
                self.scale = self._scaler.get_scale()
        if math.isfinite(loss) or self.scale <= 1:
            return not math.isfinite(loss)
        weights = (weight for model in models for weight in model.parameters())
        return not has_scaled_slopes and not (has_gradients and not _gradients_are_finite(weights))

    def _on_scale(self, call: events.Scale) -> Any:
        if call.subject.is_enabled():
            self._scaler, self._has_scaled_a_loss = call.subject, True
        return call.proceed()

    def _on_grad(self, call: events.Grad) -> Any:
        self._has_scaled_slopes |= self._has_scaled_a_loss
        return call.proceed()

    def _on_unscaling(self, call: events.Unscale | events.ScalerStep) -> Any:
        optimizer = call.argument(1, "optimizer")
        # `--amp` passes a stand-in for all the weights that its pass has reached.
        if isinstance(optimizer, torch.optim.Optimizer):
            self._optimizers.add(optimizer)
        if self.is_on and self._has_gradients and call.subject.is_enabled():
            self._check_overflow(weight for one in (optimizer, *self._optimizers) for weight in weights_of(one))
        self._has_gradients &= not call.subject.is_enabled()
        return call.proceed()

    def _check_overflow(self, weights: Iterable[Tensor]) -> None:
        """Report a scale that has collapsed. To save a device sync, gradients are read only once the scale is low."""
        latest, steps = self._steady
        self._steady = self.scale, steps + 1 if self.scale == latest else 0
        if steps >= FEWEST_SETTLED_STEPS:
            self._settled = max(self._settled, min(latest, DEFAULT_SCALE))
        has_sunk = self.scale < max(COLLAPSED_SCALE, self._settled / SUNKEN_SCALE_FACTOR)
        has_overflowed = (has_sunk or self.scale <= 1) and not _gradients_are_finite(weights)
        self._overflows_in_a_row = self._overflows_in_a_row + 1 if has_overflowed else 0
        if has_overflowed and (has_sunk or self._overflows_in_a_row >= COLLAPSED_SKIPS):
            self._on_fault()

    def _before_step(self, step: events.StepBegins) -> None:
        if self.is_on and self._has_gradients and not _gradients_are_finite(weights_of(step.optimizer)):
            self._on_fault()
        self._has_gradients, self.step_line = False, Site(None, None, *frames.calling_line())


def _gradients_are_finite(weights: Iterable[Tensor]) -> bool:
    with private.without_modes():
        gradients = [one.grad for one in weights if one.grad is not None and not one.grad.is_sparse]
        # The norm is the cheap test, but that of finite FP16 gradients can itself overflow.
        return bool(nn.utils.get_total_norm(gradients, 2.0).isfinite()) or all(g.isfinite().all() for g in gradients)
