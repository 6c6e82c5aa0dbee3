"""Makes any optimizer skip chosen weights, by hiding their gradients during its step."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop


def skip_steps(loop: Loop, is_skipped: Callable[[Tensor], bool]) -> None:
    """Keep the loop's optimizers from updating the weights for which `is_skipped` is true.

    It is asked about each weight when a step begins, and again after each call of the step's closure.
    """
    hidden = contextlib.ExitStack()

    def hide(step: events.StepBegins) -> None:
        # Torch's optimizers skip a weight with no gradient. A custom one may not, so it loses the weight too.
        is_unknown = not type(step.optimizer).__module__.startswith("torch.") and step.closure is None
        for group in step.optimizer.param_groups:
            for weight in filter(is_skipped, weights := group["params"]):
                hidden.callback(setattr, weight, "grad", weight.grad)
                weight.grad = None
            if is_unknown:
                hidden.callback(group.update, params=weights)
                group["params"] = [weight for weight in weights if not is_skipped(weight)]

    def before_step(step: events.StepBegins) -> None:
        hide(step)
        if (closure := step.closure) is not None:

            def then_hide() -> Any:
                hidden.close()
                loss = closure()
                hide(step)
                return loss

            step.closure = then_hide

    loop.on(events.StepBegins, before_step)
    loop.on(events.StepEnded, lambda _: hidden.close())
