"""Makes any optimizer's step pass over some weights, by hiding their gradients from it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop


def skip_steps(loop: Loop, is_skipped: Callable[[Tensor], bool]) -> None:
    """`is_skipped` is asked about each weight as its optimizer steps, and again after a closure has run."""
    hidden: list[tuple[Tensor, Tensor]] = []

    def hide(optimizer: Optimizer) -> None:
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if weight.grad is not None and is_skipped(weight):
                hidden.append((weight, weight.grad))
                weight.grad = None

    def show(_: object = None) -> None:
        while hidden:
            weight, gradient = hidden.pop()
            weight.grad = gradient

    def before_step(step: events.StepBegins) -> None:
        hide(step.optimizer)
        if (closure := step.closure) is not None:

            def then_hide() -> Any:
                show()
                loss = closure()
                hide(step.optimizer)
                return loss

            step.closure = then_hide

    loop.on(events.StepBegins, before_step)
    loop.on(events.StepEnded, show)
