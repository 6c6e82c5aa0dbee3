"""Turns the calls that a training loop makes into events."""

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from fp16doctor.loop import events, points
from fp16doctor.loop.models import Models
from fp16doctor.loop.patching import Point, once_imported, wrapped
from fp16doctor.torch_support import frames, private

Event = TypeVar("Event")
Function = Callable[..., Any]

_POINTS: dict[type, tuple[Point, ...]] = {
    events.Conversion: (points.MODULE_CONVERSION,),
    events.Pickling: (points.MODULE_PICKLING,),
    events.CustomFunction: (points.CUSTOM_FUNCTION,),
    events.Checkpoint: (points.CHECKPOINT,),
    events.Backward: points.BACKWARD,
    events.Grad: (points.GRAD,),
    events.GradientHook: (points.REGISTER_HOOK,),
    events.AccumulationHook: (points.ACCUMULATION_HOOK,),
    events.ModuleGradientHooks: (points.MODULE_GRADIENT_HOOKS,),
    events.RetainGradient: (points.RETAIN_GRADIENT,),
    events.Interpolation: points.INTERPOLATION,
    events.AnomalyMode: (points.ANOMALY_MODE,),
    events.Printing: (points.TENSOR_REPR,),
    events.ToNumpy: (points.LEAVING_TORCH["numpy"],),
    events.NewDdp: (points.DDP_INIT,),
    events.JoinEnds: (points.DDP_JOIN_END,),
    events.NewOptimizer: (points.OPTIMIZER_INIT,),
}
_METHODS: dict[type, tuple[type, str]] = {
    events.Scale: (torch.amp.GradScaler, "scale"),
    events.Unscale: (torch.amp.GradScaler, "unscale_"),
    events.ScalerStep: (torch.amp.GradScaler, "step"),
    events.ScalerUpdate: (torch.amp.GradScaler, "update"),
    events.ScaleRead: (torch.amp.GradScaler, "get_scale"),
    events.SchedulerStep: (torch.optim.lr_scheduler.LRScheduler, "step"),
}
# Each child of a module is a call of its own. Any other call inside one of its kind is a part of that one, as
# `super().step()` and a reentrant checkpoint's backward pass are.
_MAY_NEST = (events.Conversion, events.Pickling)


class Loop:
    """The training loop on this thread, or on `thread`, until `close`. A listener that has seen enough calls `stop`."""

    def __init__(self, stop: Callable[[], NoReturn], thread: int | None = None) -> None:
        self.stop = stop
        self.models = Models()
        # The autocast blocks that are open, outermost first.
        self.blocks: list[events.Block] = []
        self.is_in_model = self._hears_inner_calls = False
        # Set while torch's calls are no part of the script's own code: see `unseen`.
        self.is_unseen = False
        self._listeners: defaultdict[type, list[Function]] = defaultdict(list)
        self._heard: set[type] = set()
        self._running: set[type] = set()
        self._patched: set[Point] = set()
        self._swaps: list[contextlib.ExitStack] = []
        self._thread, self._undo = thread or threading.get_ident(), contextlib.ExitStack()
        self._patch(points.MODULE_CALL, self._call_module)
        self._patch(points.AUTOCAST_ENTER, self._enter_block)
        self._patch(points.AUTOCAST_EXIT, self._exit_block)
        self._patch(points.SCALER_INIT, self._init_scaler)
        self._patch(points.WEIGHT_SWAP, self._swap_weights)

    def on(self, kind: type[Event], listener: Callable[[Event], Any]) -> None:
        """Tell `listener` of each event of this kind. Torch is patched only where somebody listens."""
        is_new = kind not in self._heard
        self._heard.add(kind)
        if kind is events.InnerCall:
            self._hears_inner_calls = True
            points.MODULE_CALL.bypass(None)
        if is_new and kind is events.StepBegins:
            self.hold(register_optimizer_step_pre_hook(self._begin_step))
        if is_new and kind is events.StepEnded:
            self.hold(register_optimizer_step_post_hook(lambda optimizer, *_: self._tell(events.StepEnded(optimizer))))
        for module, *method in points.TRAINERS_LOGS if is_new and kind is events.LogRow else ():
            self.hold(once_imported(module, functools.partial(self._step_into, kind, *method)))
        # A new list, since the old one may be hearing of an event right now.
        self._listeners[kind] = [*self._listeners[kind], listener]
        self._patch_for(kind)

    def off(self, kind: type[Event], listener: Callable[[Event], Any]) -> None:
        """Undo `on`."""
        self._listeners[kind] = [other for other in self._listeners[kind] if other != listener]

    @contextlib.contextmanager
    def unseen(self, is_unseen: bool = True) -> Iterator[None]:
        """Have every recorder pass over what torch does inside this, such as a listener's own measurements."""
        before, self.is_unseen = self.is_unseen, is_unseen
        try:
            yield
        finally:
            self.is_unseen = before

    def hold(self, context: Any) -> None:
        """Enter a context or a torch mode, and leave it when the loop is closed."""
        self._undo.enter_context(private.leavable_anywhere(context))

    def is_inside(self, kind: type[events.Call[Any]]) -> bool:
        """Whether a call of this kind is running."""
        return kind in self._running

    def is_on_its_thread(self) -> bool:
        """Whether the loop's own thread is running, and not one of DataParallel's or a data loader's, or Dynamo."""
        return not torch.compiler.is_compiling() and threading.get_ident() == self._thread

    def close(self) -> None:
        """Put torch back as it was. This may happen in the middle of a step, which must then never go on."""
        for block in reversed([one for one in self.blocks if not one.is_ours and self.is_on_its_thread()]):
            block.autocast.__exit__(None, None, None)
        while self._swaps:
            self._swaps[-1].close()
        self._listeners.clear()
        points.MODULE_CALL.bypass(None)
        self._undo.close()

    def _patch(self, point: Point, around: Function) -> None:
        if point not in self._patched:
            self._patched.add(point)
            self.hold(point.around(around, is_outermost=True))

    def _patch_for(self, kind: type) -> None:
        for point in points.methods(*_METHODS[kind]) if kind in _METHODS else _POINTS.get(kind, ()):
            self._patch(point, functools.partial(self._call, kind))

    def _step_into(self, kind: type, cls: str, method: str, module: Any) -> contextlib.AbstractContextManager[None]:
        return wrapped(getattr(module, cls), method, functools.partial(self._call, kind))

    def _tell(self, event: object) -> None:
        for listener in self._listeners[type(event)]:
            listener(event)

    def _made(self, call: events.Call[Any]) -> Any:
        call.listeners = iter(self._listeners[type(call)])
        return call.proceed()

    def _call(self, kind: type[events.Call[Any]], original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or kind in self._running:
            return original(*args, **kwargs)
        self._running |= set() if kind in _MAY_NEST else {kind}
        try:
            return self._made(kind(original, args, kwargs))
        finally:
            self._running.discard(kind)

    def _call_module(self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_on_its_thread():
            return original(module, *args, **kwargs)
        # In a backward pass, a checkpoint is running some part of a model again.
        if self.is_in_model or private.running_node() is not None:
            return self._made(events.InnerCall(original, (module, *args), kwargs))
        call = events.ModuleCall(original, (module, *args), kwargs)
        call.model = self.models.of(module)
        self.is_in_model = call.model is not None
        for block in self.blocks:
            block.calls_a_model |= self.is_in_model
        # Nearly all calls are inside a model, where seldom anyone listens.
        points.MODULE_CALL.bypass(self._call_module if self.is_in_model and not self._hears_inner_calls else None)
        try:
            return self._made(call)
        finally:
            self.is_in_model = False
            points.MODULE_CALL.bypass(None)

    def _enter_block(self, original: Function, autocast: torch.autocast) -> Any:
        if not self.is_on_its_thread():
            return original(autocast)
        dtype = autocast.fast_dtype if private.is_enabled(autocast) else None
        block = events.Block(autocast, dtype, frames.calling_line(), frames.is_called_by_us())
        depth = len(self.blocks)
        self._tell(block)
        # Below any block of its stand-in.
        self.blocks.insert(depth, block)
        return original(autocast) if block.stand_in is None else autocast

    def _exit_block(self, original: Function, autocast: torch.autocast, *error: Any) -> Any:
        blocks = [block for block in self.blocks if block.autocast is autocast] if self.is_on_its_thread() else []
        if blocks:
            self._tell(events.BlockEnds(blocks[-1]))
            self.blocks.remove(blocks[-1])
            if (stand_in := blocks[-1].stand_in) is not None:
                return stand_in.__exit__(*error)
        return original(autocast, *error)

    @contextlib.contextmanager
    def _swap_weights(self, original: Function, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Let `close` give a model its own weights back, if the script is stopped inside `functional_call`."""
        with contextlib.ExitStack() as swap:
            swap.enter_context(original(*args, **kwargs))
            self._swaps.append(swap)
            swap.callback(lambda: self._swaps.remove(swap))
            yield

    def _init_scaler(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        # Its class may have been imported only now, with overrides of its own.
        for kind in _METHODS:
            if self._listeners[kind]:
                self._patch_for(kind)
        self._call(events.NewScaler, original, *args, **kwargs)

    def _begin_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        given = args[1] if len(args) > 1 else kwargs.get("closure")
        self._tell(step := events.StepBegins(optimizer, given if callable(given) else None))
        if step.closure in (None, given):
            return None
        if len(args) > 1:
            return (args[0], step.closure, *args[2:]), kwargs
        return args, kwargs | {"closure": step.closure}
