"""Tells a Loop when the script calls backward, its scaler or its optimizer."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support.patching import wrapped
from fp16doctor.watch.probes.loop import Loop


@contextlib.contextmanager
def installed(loop: Loop) -> Iterator[None]:
    scaler = torch.amp.GradScaler
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (torch.autograd, "backward", loop.around_backward),
        (torch.autocast, "__init__", loop.around_autocast),
        (scaler, "scale", loop.around_scale),
        (scaler, "unscale_", loop.around_unscale),
        (scaler, "step", loop.around_scaler_step),
        (scaler, "update", loop.around_update),
        # Ours has work of its own in these two.
        (Scaler, "scale", loop.around_scale),
        (Scaler, "update", loop.around_update),
    ]
    with contextlib.ExitStack() as undo:
        for owner, name, around in wrappers:
            undo.enter_context(wrapped(owner, name, around))
        undo.enter_context(register_optimizer_step_pre_hook(loop.before_optimizer_step))
        undo.enter_context(register_optimizer_step_post_hook(loop.after_optimizer_step))
        undo.enter_context(loop.tracker.tracking(loop.on_output))
        undo.enter_context(loop.tracer)
        yield
