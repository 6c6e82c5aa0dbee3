"""Shows true gradients to the script's own hooks, which run in the middle of a scaled backward pass."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.torch_support.frames import is_our_hook
from fp16doctor.torch_support.tensors import widen
from fp16doctor.torch_support.trees import map_tensors

Hook = Callable[..., Any]


class GradientHooks:
    """Wraps each hook as it is registered. `scale` is that of the running pass, and None between passes."""

    def __init__(self, loop: Loop) -> None:
        self.scale: float | None = None
        self._are_muted = False
        # The tensors that `retain_grad()` was called on.
        self.retained = WeakIdKeyDictionary()
        # Hooks on accumulated gradients, which wait until those are unscaled.
        self._waiting: list[Callable[[], Any]] = []
        loop.on(events.GradientHook, self._on_tensor_hook)
        loop.on(events.AccumulationHook, self._on_accumulation_hook)
        loop.on(events.ModuleGradientHooks, self._on_module_hooks)
        loop.on(events.RetainGradient, self._on_retain)

    @contextlib.contextmanager
    def at(self, scale: float) -> Iterator[None]:
        """For the length of a pass at this scale."""
        self.scale = scale
        try:
            # Scaled gradients overflow as a matter of course.
            with torch.autograd.set_detect_anomaly(torch.is_anomaly_enabled(), check_nan=False):
                yield
        finally:
            self.scale = None

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """For passes of our own, of which the script must see nothing."""
        before, self._are_muted = [(tensor, tensor.grad) for tensor in self.retained], True
        try:
            with self.at(1.0):
                yield
        finally:
            self._are_muted = False
            for tensor, gradient in before:
                tensor.grad = gradient

    def run_waiting(self) -> None:
        """Call this once the accumulated gradients are true again."""
        while self._waiting:
            self._waiting.pop(0)()

    def _on_tensor_hook(self, call: events.GradientHook) -> Any:
        if not is_our_hook(hook := call.argument(1, "hook")):
            call.args, call.kwargs = (call.subject, self._unscaling(hook)), {}
        return call.proceed()

    def _on_module_hooks(self, call: events.ModuleGradientHooks) -> None:
        hooks = ([one if is_our_hook(one) else self._unscaling(one) for one in given] for given in call.args[2:])
        call.args = (*call.args[:2], *hooks)
        call.proceed()

    def _on_accumulation_hook(self, call: events.AccumulationHook) -> Any:
        hook = call.argument(1, "hook")

        def once_unscaled(weight: Tensor) -> None:
            if self.scale is None:
                hook(weight)
            else:
                self._waiting.append(functools.partial(torch.no_grad()(hook), weight))

        call.args, call.kwargs = (call.subject, once_unscaled), {}
        return call.proceed()

    def _on_retain(self, call: events.RetainGradient) -> None:
        call.proceed()
        if not call.subject.is_leaf:
            self.retained[call.subject] = None

    def _unscaling(self, hook: Hook) -> Hook:
        """Wrap a tensor's hook, which may replace its argument, or a module's, which may replace its second one."""

        def on_true_gradients(*given: Any) -> Any:
            if self._are_muted:
                return None
            if (scale := self.scale) is None or scale == 1:
                return hook(*given)
            true = map_tensors(lambda gradient: widen(gradient) / scale, given)
            changed = hook(*true)
            if len(given) == 1:
                return _rescaled(true[0] if changed is None else changed, given[0], scale)
            if changed is None:
                return None
            return tuple(_rescaled(new, old, scale) for new, old in zip(changed, given[1], strict=True))

        return on_true_gradients


def _rescaled(true: Tensor | None, given: Tensor | None, scale: float) -> Tensor | None:
    if true is None or given is None:
        return true
    scaled = (true * scale).to(given.dtype)
    # A hook that clamps must not hide an overflow from the scaler.
    return scaled if given.is_sparse else scaled.where(given.isfinite(), given)
