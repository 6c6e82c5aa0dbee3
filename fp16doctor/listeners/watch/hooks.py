"""Tells a Loop when the script calls backward, its scaler, its optimizer or its scheduler."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fp16doctor.listeners.watch.listener import Loop
from fp16doctor.loop.patching import wrapped
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support import private


@contextlib.contextmanager
def installed(loop: Loop) -> Iterator[None]:
    scaler, casts = torch.amp.GradScaler, loop.tracer.casts
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.autograd, "backward", loop.around_backward),
        (torch.autograd, "grad", loop.around_grad),
        (torch.Tensor, "__repr__", loop.around_repr),
        (torch.autocast, "__init__", loop.around_autocast),
        (torch.autocast, "__enter__", casts.around_enter),
        (torch.autocast, "__exit__", casts.around_exit),
        (*private.MODULE_CONVERSION, casts.around_conversion),
        (torch.optim.Optimizer, "__init__", loop.around_new_optimizer),
        (torch.optim.lr_scheduler.LRScheduler, "step", loop.around_scheduler_step),
        (torch.Tensor, "register_hook", loop.around_register_hook),
        (scaler, "__init__", loop.around_new_scaler),
        (scaler, "unscale_", loop.around_unscale),
        (scaler, "step", loop.around_scaler_step),
        # Ours has work of its own in these.
        *((owner, "scale", loop.around_scale) for owner in (scaler, Scaler)),
        *((owner, "update", loop.around_update) for owner in (scaler, Scaler)),
        *((owner, "get_scale", loop.around_get_scale) for owner in (scaler, Scaler)),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, around in wrappers:
            undo.enter_context(wrapped(owner, name, around))
        undo.enter_context(register_optimizer_step_pre_hook(loop.before_optimizer_step))
        undo.enter_context(register_optimizer_step_post_hook(loop.after_optimizer_step))
        undo.enter_context(loop.tracker.tracking(loop.on_output))
        undo.enter_context(loop.tracer)
        undo.enter_context(loop.tracer.calls)
        undo.callback(loop.early_exits.stop)
        yield
