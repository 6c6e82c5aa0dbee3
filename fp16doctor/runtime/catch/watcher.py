"""Tells every Catcher whose model had a part in a step how that step went."""

import functools
import math

from torch import Tensor

from fp16doctor.runtime.catch.catcher import Catcher, StepEnd, catchers
from fp16doctor.runtime.catch.replay import is_replaying
from fp16doctor.runtime.factor_check import check_that_factors_cancel
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support import private


class StepWatcher:
    """The watcher of one scaler. Until some model with catch has run, it only checks gradient factors."""

    def __init__(self, scaler: Scaler, own: Catcher | None) -> None:
        self._scaler, self._own = scaler, own
        # For each loss of the step: zero if it is finite, and else NaN.
        self.losses: list[Tensor] = []
        # How many of them there were when scaled gradients were first taken with `autograd.grad`.
        self._losses_before_grad: int | None = None

    def saw_loss(self, loss: Tensor, scaled: Tensor) -> None:
        """Check a loss that has just been scaled, and tell the Catchers of it."""
        check_that_factors_cancel(loss)
        if is_replaying() or not (concerned := self._concerned()):
            return
        with private.without_modes():
            zeros = loss.detach() * 0
            self.losses.append(zeros.sum() if zeros.dim() else zeros)
        for catcher in concerned:
            catcher.saw_loss(loss, self._scaler)
        if scaled.requires_grad and self._losses_before_grad is None:
            scaled.register_hook(functools.partial(self._before_backward, len(self.losses)))

    def end_step(self, skipped: bool, loss_failed: bool) -> bool:
        """Tell the Catchers how the step ended. Gives whether one of them has cured it."""
        losses, count = self.losses, self._losses_before_grad
        self.losses, self._losses_before_grad = [], None
        # At the lowest scale, nothing more can be put down to the scale.
        depends_on_scale = count is not None and self._scaler.get_scale() > self._scaler.settings.lowest_useful
        failed = [math.isnan(one) for one in losses[: count if depends_on_scale else None]] if loss_failed else []
        end = StepEnd(self._scaler, skipped, failed, depends_on_scale)
        is_cured = False
        for catcher in self._concerned():
            is_cured |= catcher.end_step(end._replace(is_cured=is_cured))
        return is_cured

    def _concerned(self) -> list[Catcher]:
        """The Catchers whose models ran, in the same order on every rank. Ours is last, to hear of others' cures."""
        ran = [catcher for catcher in list(catchers) if catcher.has_run() and catcher is not self._own]
        return [*ran, self._own] if self._own is not None else ran

    def _before_backward(self, count: int, _gradient: Tensor) -> None:
        if not private.is_whole_backward() and self._losses_before_grad is None:
            self._losses_before_grad = count
            if self._scaler.get_scale() > self._scaler.settings.lowest_useful:
                for catcher in self._concerned():
                    catcher.stop_tracing()
