"""Tapes what a script computes between its backward passes."""

import contextlib
import functools
import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp16doctor.listeners.capture.sources import Source, Sources
from fp16doctor.listeners.capture.tape import Block, Call, Constant, Tape
from fp16doctor.listeners.capture.templates import tensors_within
from fp16doctor.loop.patching import replaced, wrapped
from fp16doctor.loop.points import autocast_left_off
from fp16doctor.recording.state import ModelState
from fp16doctor.runtime.trainer_autocast import call_without_accelerates_autocast, has_accelerates_autocast
from fp16doctor.torch_support import frames, private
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


class Owner(Protocol):
    """Whoever the taping is for."""

    def is_taping(self) -> bool: ...

    def model_of(self, module: nn.Module) -> nn.Module | None: ...

    def on_backward(self, tape: Tape, loss: Tensor, backward: Callable[[], None]) -> None:
        """It must call `backward`, which is the script's own."""


class Taper(TorchFunctionMode):
    """While its owner is taping, the script's autocast blocks are noted, and left switched off."""

    def __init__(self, owner: Owner) -> None:
        self._owner, self._sources, self._thread = owner, Sources(), threading.get_ident()
        self._blocks: list[Block | None] = []
        # The taped call that is running. Nothing inside it is taped.
        self._running: Call | None = None
        self._is_paused = self._is_in_model = self._step_has_begun = self._saw_fp16_inside = False
        self._inner_calls: Counter[int] = Counter()
        self._calls_without_grad = 0

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        # A class method, written in Python or in C according to torch's version.
        apply = inspect.getattr_static(torch.autograd.Function, "apply")

        def around_apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
            return self._around_custom_function(apply.__get__(None, cls), args, kwargs)

        with (
            wrapped(nn.Module, "__call__", self._around_module),
            wrapped(torch.autocast, "__enter__", self._enter_autocast),
            wrapped(torch.autocast, "__exit__", self._exit_autocast),
            replaced(torch.autograd.Function, "apply", classmethod(around_apply)),
            self,
        ):
            yield
        # The script may have kept `apply = MyFunction.apply`.
        self._is_paused = True

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _QUESTIONS or not self._is_outermost():
            return func(*args, **kwargs)
        if name == "__get__" and (attribute := getattr(func.__self__, "__name__", "")) not in _VIEWS_BY_ATTRIBUTE:  # type: ignore[attr-defined]
            if attribute == "dtype":
                self._sources.note_dtype_read(args[0])
            return func(*args, **kwargs)
        if func in (Tensor.backward, torch.autograd.backward):
            return self._backward(func, args, kwargs)
        is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        written = list(tensors_within(kwargs.get("out", args[:1] if is_in_place else ())))
        for tensor in written:
            self._sources.before_write(tensor)
        if not self._is_part_of_the_step(name, args, kwargs):
            return func(*args, **kwargs)
        call = self._new_call(func, args, kwargs)
        for tensor in written:
            self._sources.before_write(tensor)
        result = self._run(call, func, args, kwargs)
        for tensor in written:
            self._sources.written(tensor, call)
        return result

    def _is_outermost(self) -> bool:
        is_ours = self._is_paused or self._running is not None or threading.get_ident() != self._thread
        return not is_ours and self._owner.is_taping()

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

    def _block(self) -> Block | None:
        return self._blocks[-1] if self._blocks else None

    def _new_call(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Call:
        template, inputs = self._sources.template((args, kwargs))
        state = RandomState([value for value in kwargs.values() if isinstance(value, torch.Generator)])
        line, step = frames.calling_line(), self._sources.step
        return Call(function, template, inputs, line, self._block(), torch.is_grad_enabled(), state, step)

    def _run(self, call: Call, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        self._running, self._inner_calls = call, Counter()
        try:
            result = function(*args, **kwargs)
            for position, tensor in enumerate(tensors_within(result)):
                self._sources.made(tensor, Source(call, position))
        finally:
            self._running = None
        return result

    def _around_custom_function(self, apply: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._is_outermost():
            return apply(*args, **kwargs)
        with self._paused():
            call = self._new_call(apply, args, kwargs)
        return self._run(call, apply, args, kwargs)

    def _around_module(self, original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._is_paused or threading.get_ident() != self._thread:
            return original(module, *args, **kwargs)
        with self._paused():
            model = None if self._is_in_model else self._owner.model_of(module)
        if self._running is not None and model is not None:
            self._running.models.append(model)
        before, self._is_in_model = self._is_in_model, self._is_in_model or model is not None
        try:
            if self._running is not None:
                return self._inner_call(self._running, module, original(module, *args, **kwargs))
            if before or not self._is_outermost():
                return original(module, *args, **kwargs)
            return self._outermost_call(without_wrappers(module), original, model, args, kwargs)
        finally:
            self._is_in_model = before

    def _inner_call(self, call: Call, module: nn.Module, result: Any) -> Any:
        """The script may take this result with a forward hook."""
        for position, tensor in enumerate(tensors_within(result)):
            self._sources.made(
                tensor, Source(call, ("output", id(module), self._inner_calls[id(module)], position), module)
            )
        self._inner_calls[id(module)] += 1
        return result

    def _outermost_call(
        self, module: nn.Module, original: Function, model: nn.Module | None, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        with self._paused():
            if model is not None:
                self._calls_without_grad = 0 if torch.is_grad_enabled() else self._calls_without_grad + 1
            is_wanted = model is not None or self._is_part_of_the_step("", args, kwargs)
            if not is_wanted or self._calls_without_grad > _MOST_CALLS_WITHOUT_GRAD:
                self._step_has_begun = False
                return original(module, *args, **kwargs)
            call = self._module_call(module, model, args, kwargs)
        self._saw_fp16_inside = False
        result = self._run(call, functools.partial(original, module), args, kwargs)
        if has_accelerates_autocast(module):
            call.function = functools.partial(call_without_accelerates_autocast, module)
            call.block = Block(is_fp16=True) if self._saw_fp16_inside else call.block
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
            for block in filter(None, self._blocks):
                block.calls_a_model = True
        return call

    def _backward(self, func: Function, args: Any, kwargs: dict[str, Any]) -> None:
        seeds = args[1] if len(args) > 1 else kwargs.get("gradient", kwargs.get("grad_tensors"))
        outputs, seeds = ([*given] if isinstance(given, (list, tuple)) else [given] for given in (args[0], seeds))
        with self._paused():
            tape = Tape(self._new_call(_as_one_loss, (outputs, seeds), {}))
            tape.calls[-1].with_grad = True
            self._sources.end_step()
            self._step_has_begun = False
            self._owner.on_backward(tape, _as_one_loss(outputs, seeds).detach(), lambda: func(*args, **kwargs))

    def _enter_autocast(self, original: Function, autocast: torch.autocast) -> Any:
        with autocast_left_off() if self._owner.is_taping() else contextlib.nullcontext():
            result, is_on = original(autocast), private.is_enabled(autocast)
        is_fp16 = is_on and autocast.fast_dtype == torch.float16
        if threading.get_ident() == self._thread:
            # A bfloat16 block says nothing of where FP16 would begin and end.
            self._blocks.append(Block(is_fp16) if is_fp16 or not is_on else None)
            self._saw_fp16_inside |= is_fp16
        return result

    def _exit_autocast(self, original: Function, autocast: torch.autocast, *error: Any) -> Any:
        if threading.get_ident() == self._thread:
            del self._blocks[-1:]
        return original(autocast, *error)


def _as_one_loss(outputs: list[Any], seeds: list[Tensor | None]) -> Tensor:
    """The scalar whose gradient `torch.autograd.backward(outputs, seeds)` computes."""
    pairs = zip(outputs, [*seeds, *[None] * len(outputs)], strict=False)
    terms: list[Tensor] = [output if seed is None else (output.float() * seed.detach()).sum() for output, seed in pairs]
    return functools.reduce(torch.add, terms)
