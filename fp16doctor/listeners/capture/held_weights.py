"""Keeps a script's optimizers, schedulers and scalers from acting, so that its captured steps share their weights."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fp16doctor.identity import IdentityDict
from fp16doctor.loop.patching import wrapped
from fp16doctor.torch_support import private

Function = Callable[..., Any]


class HeldWeights:
    """Until `is_on` is set it only counts `steps`: those of the busiest optimizer, skipped ones included."""

    def __init__(self) -> None:
        self.is_on = False
        # Set only once training is under way, since a scheduler steps as it is made.
        self.holds_schedules = False
        self._counts: IdentityDict[Any, int] = IdentityDict()
        self._hidden: list[tuple[Tensor, Tensor]] = []
        self._is_in_scaler = False

    @property
    def steps(self) -> int:
        return max(self._counts.values(), default=0)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for name in ("scale", "unscale_", "update", "get_scale"):
                undo.enter_context(wrapped(torch.amp.GradScaler, name, self._around_scaler))
            undo.enter_context(wrapped(torch.amp.GradScaler, "step", self._around_scaler_step))
            for scheduler in vars(torch.optim.lr_scheduler).values():
                if isinstance(scheduler, type) and issubclass(scheduler, LRScheduler) and "step" in vars(scheduler):
                    undo.enter_context(wrapped(scheduler, "step", self._around_schedule))
            undo.enter_context(register_optimizer_step_pre_hook(self._before_step))
            undo.enter_context(register_optimizer_step_post_hook(self._after_step))
            yield

    def _around_schedule(self, original: Function, scheduler: Any, *args: Any, **kwargs: Any) -> None:
        if not self.holds_schedules or not private.has_stepped(scheduler):
            original(scheduler, *args, **kwargs)

    def _around_scaler(self, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        with private.scaler_switched_off(scaler) if self.is_on else contextlib.nullcontext():
            return original(scaler, *args, **kwargs)

    def _around_scaler_step(self, original: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        self._count(optimizer)
        self._is_in_scaler = True
        try:
            return self._around_scaler(original, scaler, optimizer, *args, **kwargs)
        finally:
            self._is_in_scaler = False

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        self._hide_gradients(optimizer)
        if not callable(closure):
            return None

        def then_hide() -> Any:
            self._show_gradients()
            loss = closure()
            self._hide_gradients(optimizer)
            return loss

        return ((args[0], then_hide, *args[2:]), kwargs) if len(args) > 1 else (args, kwargs | {"closure": then_hide})

    def _after_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> None:
        self._show_gradients()
        if not self._is_in_scaler:
            self._count(optimizer)

    def _count(self, optimizer: Optimizer) -> None:
        self._counts[optimizer] = self._counts.get(optimizer, 0) + 1

    def _hide_gradients(self, optimizer: Optimizer) -> None:
        """Every optimizer passes over a weight that has no gradient."""
        for weight in (weight for group in optimizer.param_groups for weight in group["params"] if self.is_on):
            if weight.grad is not None:
                self._hidden.append((weight, weight.grad))
                weight.grad = None

    def _show_gradients(self) -> None:
        for weight, gradient in self._hidden:
            weight.grad = gradient
        self._hidden = []
