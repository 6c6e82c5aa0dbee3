"""Tapes what a script computes between its backward passes."""

import contextlib
import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp16doctor.listeners.capture.sources import Source, Sources
from fp16doctor.listeners.capture.tape import Call, Constant, Tape
from fp16doctor.listeners.capture.templates import tensors_within
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.recording.state import ModelState
from fp16doctor.runtime.trainer_autocast import call_without_accelerates_autocast, has_accelerates_autocast
from fp16doctor.torch_support import frames
from fp16doctor.torch_support.random_draws import RandomState
from fp16doctor.torch_support.tensors import HALF_DTYPES
from fp16doctor.torch_support.wrappers import without_wrappers

Function = Callable[..., Any]

# With more calls than this in a row under `no_grad`, the script is evaluating, and their batches are not worth keeping.
_MOST_CALLS_WITHOUT_GRAD = 64
# They give no tensor, and are called far more often than all the rest.
_QUESTIONS = frozenset({"size", "dim", "numel", "item", "tolist", "__len__", "__bool__", "__repr__", "__format__"})
_VIEWS_BY_ATTRIBUTE = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_WRITES = frozenset(
    {
        "__setitem__",
        "__set__",
        "register_hook",
        "__iadd__",
        "__isub__",
        "__imul__",
        "__idiv__",
        "__itruediv__",
        "__ipow__",
        "__iand__",
        "__ior__",
    }
)


class TapeRecorder(TorchFunctionMode):
    """Tapes the loop while `is_on`. `on_tape` is given each tape, its loss, and the backward call to make."""

    def __init__(self, loop: Loop, on_tape: Callable[[Tape, Tensor, Callable[[], None]], None]) -> None:
        self.is_on = False
        self._loop, self._on_tape, self._sources = loop, on_tape, Sources()
        # The taped call that is running. Nothing inside it is taped.
        self._running: Call | None = None
        self._is_paused = self._step_has_begun = False
        self._latest_fp16_block: events.Block | None = None
        self._inner_calls: Counter[int] = Counter()
        self._calls_without_grad = 0
        loop.on(events.ModuleCall, self._on_module)
        loop.on(events.InnerCall, self._on_inner_call)
        loop.on(events.CustomFunction, self._on_custom_function)
        loop.on(events.Block, self._on_block)
        loop.on(events.Backward, self._on_backward)
        loop.hold(self)

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _QUESTIONS or not self._is_outermost():
            return func(*args, **kwargs)
        if name == "__get__" and (attribute := getattr(func.__self__, "__name__", "")) not in _VIEWS_BY_ATTRIBUTE:  # type: ignore[attr-defined]
            if attribute == "dtype":
                self._sources.note_dtype_read(args[0])
            return func(*args, **kwargs)
        is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        written = list(tensors_within(kwargs.get("out", args[:1] if is_in_place else ())))
        for tensor in written:
            self._sources.before_write(tensor)
        # A deep copy's other argument is its memo, which holds all that has been copied so far.
        taped, given = (copy.deepcopy, args[:1]) if name == "__deepcopy__" else (func, args)
        if not self._is_part_of_the_step(name, given, kwargs):
            return func(*args, **kwargs)
        call = self._new_call(taped, given, kwargs)
        for tensor in written:
            self._sources.before_write(tensor)
        result = self._run(call, lambda: func(*args, **kwargs))
        for tensor in written:
            self._sources.written(tensor, call)
        return result

    def _is_outermost(self) -> bool:
        return self.is_on and not self._is_paused and self._running is None and self._loop.is_on_its_thread()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _is_part_of_the_step(self, name: str, args: Any, kwargs: dict[str, Any]) -> bool:
        """Whatever is not, such as loading a batch, reaches the tape as a constant."""
        tensors, with_grad = list(tensors_within((args, kwargs))), torch.is_grad_enabled()
        is_detaching = name.startswith("detach") or name == "__get__" or not with_grad
        if is_detaching and any(map(self._sources.is_from_an_earlier_step, tensors)):
            # As with a hidden state that is carried from step to step.
            return False
        if any(self._sources.is_computed(one) or (with_grad and isinstance(one, nn.Parameter)) for one in tensors):
            return True
        is_narrowing = name in ("half", "bfloat16") or any(
            one is dtype for one in (*args, *kwargs.values()) for dtype in HALF_DTYPES
        )
        return self._step_has_begun or self._block() is not None or (is_narrowing and with_grad)

    def _block(self) -> events.Block | None:
        """The innermost open block, unless it is for bfloat16, which says nothing of where FP16 would begin and end."""
        return next((block for block in self._loop.blocks[-1:] if block.dtype in (None, torch.float16)), None)

    def _new_call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Call:
        template, inputs = self._sources.template((args, kwargs))
        state = RandomState([value for value in kwargs.values() if isinstance(value, torch.Generator)])
        line, step = frames.calling_line(), self._sources.step
        return Call(function, template, inputs, line, self._block(), torch.is_grad_enabled(), state, step)

    def _run(self, call: Call, make: Callable[[], Any]) -> Any:
        self._running, self._inner_calls = call, Counter()
        try:
            result = make()
            for position, tensor in enumerate(tensors_within(result)):
                self._sources.made(tensor, Source(call, position))
        finally:
            self._running = None
        return result

    def _on_custom_function(self, event: events.CustomFunction) -> Any:
        if not self._is_outermost():
            return event.proceed()
        with self._paused():
            call = self._new_call(functools.partial(_apply, event.subject), event.args[1:], event.kwargs)
        return self._run(call, event.proceed)

    def _on_block(self, block: events.Block) -> None:
        if block.dtype == torch.float16:
            self._latest_fp16_block = block

    def _on_inner_call(self, event: events.Call[nn.Module]) -> Any:
        """Note a result from inside a taped call, which the script may take with a forward hook."""
        result, module = event.proceed(), event.subject
        if self._running is not None and not self._is_paused:
            for position, tensor in enumerate(tensors_within(result)):
                key = ("output", id(module), self._inner_calls[id(module)], position)
                self._sources.made(tensor, Source(self._running, key, module))
            self._inner_calls[id(module)] += 1
        return result

    def _on_module(self, event: events.ModuleCall) -> Any:
        if not self._is_outermost():
            if self._running is not None and event.model is not None:
                self._running.models.append(event.model)
            return self._on_inner_call(event)
        module, args = without_wrappers(event.subject), event.args[1:]
        event.args = (module, *args)
        with self._paused():
            if event.model is not None:
                self._calls_without_grad = 0 if torch.is_grad_enabled() else self._calls_without_grad + 1
            is_wanted = event.model is not None or self._is_part_of_the_step("", args, event.kwargs)
            if not is_wanted or self._calls_without_grad > _MOST_CALLS_WITHOUT_GRAD:
                self._step_has_begun = False
                return event.proceed()
            call = self._module_call(module, event.model, args, event.kwargs)
        self._latest_fp16_block = None
        result = self._run(call, event.proceed)
        if has_accelerates_autocast(module):
            call.function = functools.partial(call_without_accelerates_autocast, module)
            call.block = self._latest_fp16_block or call.block
        return result

    def _module_call(self, module: nn.Module, model: nn.Module | None, args: Any, kwargs: dict[str, Any]) -> Call:
        call = self._new_call(module, args, kwargs)
        for constant in (one.function for one in call.inputs if isinstance(one.function, Constant)):
            # The module may work in place.
            constant.keep()
        call.state = state = ModelState(module)
        call.frozen = [weight for weight in module.parameters() if not weight.requires_grad]
        if state.holds_graph and (earlier := self._sources.module_calls.get(id(module))) is not None:
            # It carries a result from call to call, and on replay that must be the replay's own.
            call.state = RandomState()
            call.inputs.append(earlier[1])
        if call.with_grad:
            self._sources.module_calls[id(module)] = module, call
        if model is not None:
            call.models.append(model)
            self._step_has_begun = True
        return call

    def _on_backward(self, event: events.Backward) -> None:
        if not self._is_outermost():
            event.proceed()
            return
        outputs, seeds = list(event.outputs), list(event.seeds)
        with self._paused():
            tape = Tape(self._new_call(_as_one_loss, (outputs, seeds), {}))
            tape.calls[-1].with_grad = True
            self._sources.end_step()
            self._step_has_begun = False
            self._on_tape(tape, _as_one_loss(outputs, seeds).detach(), event.proceed)


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.apply(*args, **kwargs)


def _as_one_loss(outputs: list[Any], seeds: list[Tensor | None]) -> Tensor:
    """The scalar whose gradient `torch.autograd.backward(outputs, seeds)` computes."""
    pairs = zip(outputs, [*seeds, *[None] * len(outputs)], strict=False)
    terms: list[Tensor] = [output if seed is None else (output.float() * seed.detach()).sum() for output, seed in pairs]
    return functools.reduce(torch.add, terms)
