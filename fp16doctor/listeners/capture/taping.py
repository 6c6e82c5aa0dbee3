"""Tapes what a script computes between its backward passes."""

import contextlib
import copy
import enum
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp16doctor.analysis.thresholds import FEW_VALUES
from fp16doctor.listeners.capture.hooks import TapedHook
from fp16doctor.listeners.capture.sources import Source, Sources
from fp16doctor.listeners.capture.tape import Call, Constant, Tape
from fp16doctor.listeners.capture.templates import tensors_within
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.recording.state import ModelState
from fp16doctor.runtime import roles
from fp16doctor.runtime.trainer_autocast import (
    call_without_accelerates_autocast,
    has_accelerates_autocast,
    lacks_accelerates_autocast,
)
from fp16doctor.torch_support import frames, private
from fp16doctor.torch_support.random_draws import RandomState
from fp16doctor.torch_support.tensors import HALF_DTYPES, has_values, is_plain, weights_of, widen
from fp16doctor.torch_support.trees import are_finite, map_tensors, tensors_in
from fp16doctor.torch_support.wrappers import down_to_data_parallel

Function = Callable[..., Any]

# With more calls than this in a row under `no_grad`, the script is evaluating, and their batches are not worth keeping.
MOST_CALLS_WITHOUT_GRAD = 64
# These return no tensor and are called very often, so they are not taped.
_QUESTIONS = frozenset({"size", "dim", "numel", "item", "tolist", "__len__", "__bool__", "__repr__", "__format__"})
# These take values out of torch. Whatever the script computes from those values is a constant on the tape.
_ESCAPES = frozenset({"item", "tolist", "numpy", "__array__", "__float__"})
# A loop uses these to test a loss before it skips the step.
_TESTS = frozenset({"item", "__float__", "isnan", "isinf", "isfinite"})
_READINGS = _ESCAPES | _TESTS | {"__format__", "__repr__"}
_PRODUCTS = frozenset({"mul", "__mul__", "__rmul__"})
_QUOTIENTS = frozenset({"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__"})
_VIEWS_BY_ATTRIBUTE = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
# In-place calls whose names do not end in a single underscore.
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
        "__ixor__",
        "__ilshift__",
        "__irshift__",
    }
)


class Detail(enum.Enum):
    """How much of the loop a TapeRecorder records."""

    OFF = enum.auto()
    # Cheap enough for a whole run. An inner module's output is noted only if the module has a forward hook. Taping
    # pauses from each backward pass to the next autocast block or module call, unless steps begin earlier than that.
    LIGHT = enum.auto()
    FULL = enum.auto()


class Failure(NamedTuple):
    """An exception, and the tape whose last call raised it, or whose backward pass did."""

    error: BaseException
    tape: Tape
    in_backward: bool = False


class TapeRecorder(TorchFunctionMode):
    """Records the loop's outermost module calls and the torch calls between them, once `detail` is set.

    At each backward pass, `on_tape` gets the tape, the loss, and a function that it must call to run that pass.
    """

    def __init__(self, loop: Loop, on_tape: Callable[[Tape, Tensor, Callable[[], None]], None]) -> None:
        self.detail = Detail.OFF
        # If this is a list, it collects the calls that follow a model, whether or not they lead to a loss.
        self.calls: list[Call] | None = None
        # The latest exception from a taped call or backward pass. The script may have caught it.
        self.failure: Failure | None = None
        # Handles a taped call's exception, given a function that retries the call in FP32. Returns a result or raises.
        self.rescue: Callable[[Exception, Call, Callable[[], Any]], Any] | None = None
        # The tape of the first non-finite value that the loop has tested in this step, and whether that was a scalar.
        self.doubted: Tape | None = None
        self.doubts_a_scalar = False
        # The first line at which NaN or infinity left torch, in code that no gradient passes through.
        self.bad_reading: frames.Line | None = None
        # Whether a model that returns labels has chosen any from NaN or infinity.
        self.has_bad_scores = False
        # Whether computed values have left torch in this step.
        self.has_escapes = False
        # How many model calls in a row have run with gradients disabled.
        self.calls_without_grad = 0
        self._loop, self._on_tape, self._sources = loop, on_tape, Sources()
        # The taped call that is running. Nothing inside it is taped.
        self._running: Call | None = None
        self._is_paused = self._step_has_begun = False
        self._latest_fp16_block: events.Block | None = None
        # `_asleep` keeps this mode off torch's stack between light steps. Closing it puts the mode back.
        self._asleep, self._steps_begin_early = contextlib.ExitStack(), False
        # How often each inner module, by its `id`, has been called within the running call.
        self._inner_calls: Counter[int] = Counter()
        # The last of them to give floating-point values as its first result, with those values.
        self._last_scores: tuple[nn.Module, Tensor] | None = None
        loop.on(events.ModuleCall, self._on_module)
        loop.on(events.InnerCall, self._on_inner_call)
        loop.on(events.CustomFunction, self._on_custom_function)
        loop.on(events.NewOptimizer, self._on_new_optimizer)
        loop.on(events.Block, self._on_block)
        loop.on(events.Scale, self._on_scale)
        loop.on(events.ScaleRead, self._on_scale_read)
        loop.on(events.Backward, self._on_backward)
        loop.on(events.Conversion, self._on_conversion)
        for kind in (events.Unscale, events.ScalerStep, events.ScalerUpdate):
            loop.on(kind, self._on_scalers_own_work)
        loop.hold(self)
        loop.hold(self._asleep)

    def end_step(self) -> None:
        """Start a new step. Later tapes treat earlier results as constants, unless those still have a graph."""
        self._sources.end_step()
        self._step_has_begun, self.has_escapes, self.doubted, self.calls_without_grad = False, False, None, 0

    def __torch_function__(self, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not self._is_outermost():
            return func(*args, **kwargs)
        if name in _READINGS and args and isinstance(args[0], Tensor):
            self._note_reading(name, args[0])
        if name in _QUESTIONS:
            return func(*args, **kwargs)
        if name == "__get__" and (attribute := getattr(func.__self__, "__name__", "")) not in _VIEWS_BY_ATTRIBUTE:  # type: ignore[attr-defined]
            if attribute == "dtype":
                self._sources.note_dtype_read(args[0])
            return func(*args, **kwargs)
        if str(getattr(func, "__module__", "")).startswith("torch.distributed"):
            # A collective writes other ranks' values to its arguments, which are data from here on.
            self._sources.forget(one for one in tensors_within((args, kwargs)) if one.grad_fn is None)
            return func(*args, **kwargs)
        is_in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace")
        written = list(tensors_within(kwargs.get("out", args[:1] if is_in_place else ())))
        for tensor in written:
            self._sources.before_write(tensor)
        # A deep copy's other argument is its memo, which holds all that has been copied so far.
        taped, given = (copy.deepcopy, args[:1]) if name == "__deepcopy__" else (func, args)
        if (step := self._step_of(name, given, kwargs)) is None:
            return func(*args, **kwargs)
        if name == "register_hook" and len(args) == 2:
            hook = TapedHook(args[1])
            args, taped, given = (args[0], hook), hook.register_again, args[:1]
        call = self._new_call(taped, given, kwargs, step, only_torch_draws=True)
        is_times_a_number = name in _PRODUCTS and len(args) == 2 and isinstance(args[1], (int, float))
        if is_times_a_number and not getattr(args[0], "ndim", 1):
            call.factor = args[1]
        call.is_early = not self._step_has_begun and call.block is None and step == self._sources.step
        # Again, since `_new_call` may have made constants of these tensors.
        for tensor in written:
            self._sources.before_write(tensor)
        result = self._run(call, functools.partial(func, *args, **kwargs), (func, args, kwargs))
        for tensor in written:
            self._sources.written(tensor, call)
        # Replaying an update would train the model.
        if not any(map(self._sources.is_weight, written)):
            self._collect(call, result)
        self._note_undefined(call, name, args, result)
        return result

    def _note_undefined(self, call: Call, name: str, args: Any, result: Any) -> None:
        """Mark a result that is non-finite for lack of data, or is computed from one that is.

        A metric of a class that the batch lacks is NaN in FP32 too, and must not end the wait for a fault.
        """
        if self.calls is None or call.models:
            return
        with private.without_modes():
            is_empty = args and isinstance(args[0], Tensor) and args[0].numel() <= (name in ("std", "var"))
            is_by_zero = name in _QUOTIENTS and len(args) == 2 and self._is_a_count_of_zero(args[1])
            if is_empty or is_by_zero or any(one.is_undefined for one in call.inputs):
                call.is_undefined = not are_finite(result)

    def _is_a_count_of_zero(self, divisor: Any) -> bool:
        """Whether the divisor holds a zero that FP16 cannot have made."""
        if not isinstance(divisor, Tensor):
            return isinstance(divisor, int) and not divisor
        maker = self._sources.maker(divisor)
        is_exact = not divisor.requires_grad and not (maker is not None and maker.may_carry_a_fault)
        return is_exact and is_plain(divisor) and not divisor.all()

    def _note_reading(self, name: str, tensor: Tensor) -> None:
        """Update `has_escapes`, `doubted` and `bad_reading` when the script reads a tensor of this step."""
        if (maker := self._sources.maker(tensor)) is None or maker.step < self._sources.step:
            return
        is_computed = maker.follows_a_model and tensor.is_floating_point()
        self.has_escapes |= name in _ESCAPES and is_computed
        if maker.is_undefined and self.detail is Detail.LIGHT:
            return
        if name in _TESTS and tensor.requires_grad:
            if self.doubted is None and not are_finite(tensor):
                self.doubted = Tape(self._new_call(torch.mean, (tensor,), {"dtype": torch.float32}))
                self.doubts_a_scalar = not tensor.dim()
        elif name not in _TESTS - _ESCAPES and maker.may_carry_a_fault and self.bad_reading is None:
            self.bad_reading = None if are_finite(tensor) else frames.calling_line()

    def _is_outermost(self) -> bool:
        """Whether a call made now should be taped: taping is on, and it is the script's own and inside no other."""
        is_listening = self.detail is not Detail.OFF and not self._is_paused and not self._loop.is_unseen
        return is_listening and self._running is None and self._loop.is_on_its_thread()

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def _step_of(self, name: str, args: Any, kwargs: dict[str, Any]) -> int | None:
        """The step that a call belongs to. None if it is part of no step, like data loading, and is not taped."""
        sources, with_grad = self._sources, torch.is_grad_enabled()
        tensors, values = list(tensors_within((args, kwargs))), (*args, *kwargs.values())
        makers = [(one, maker) for one in tensors if (maker := sources.maker(one)) is not None]
        is_detaching = name.startswith("detach") or name == "__get__" or not with_grad
        is_computed = any(map(sources.is_computed, tensors))
        is_carried = is_detaching and any(maker.step < sources.step and one.requires_grad for one, maker in makers)
        if is_carried or not is_computed:
            # A hidden state that goes on to the next step, or a metric of the step that has just ended.
            latest = max((maker.step for _, maker in makers if maker.follows_a_model), default=None)
            if self.calls is not None and latest == sources.step - 1:
                return latest
        # Between steps, a loop may make its next batch from a gradient, as an adversarial attack does.
        if is_carried or (name.startswith("detach") and not makers and not self._step_has_begun):
            return None
        is_narrowing = name in ("half", "bfloat16") or any(one is dtype for one in values for dtype in HALF_DTYPES)
        is_part = (
            is_computed
            or self._step_has_begun
            or self._block() is not None
            or (with_grad and (is_narrowing or any(map(sources.is_weight, tensors))))
            or (is_narrowing and self.calls_without_grad and not any(map(sources.is_weight, tensors)))
            or sources.follows_a_dtype(values)
        )
        return sources.step if is_part else None

    def _block(self) -> events.Block | None:
        """The innermost open block, unless it is for bfloat16, which says nothing of where FP16 would begin and end."""
        return next((block for block in self._loop.blocks[-1:] if block.dtype in (None, torch.float16)), None)

    def _new_call(
        self,
        function: Function,
        args: Any,
        kwargs: dict[str, Any],
        step: int | None = None,
        only_torch_draws: bool = False,
    ) -> Call:
        step = self._sources.step if step is None else step
        template, inputs = self._sources.template((args, kwargs), step)
        generators = [value for value in kwargs.values() if isinstance(value, torch.Generator)]
        state = RandomState(generators, only_torch_draws)
        call = Call(
            function, template, inputs, frames.calling_line(), self._block(), torch.is_grad_enabled(), state, step
        )
        call.weights = list(filter(self._sources.is_weight, tensors_in((args, kwargs))))
        call.follows_a_model = any(one.follows_a_model for one in inputs)
        return call

    def _run(self, call: Call, make: Callable[[], Any], again: tuple[Function, Any, Any] | None = None) -> Any:
        """Run `make` as `call`, and record its results. `again` is the (function, args, kwargs) that `rescue` runs."""
        self._running, self._inner_calls, self._last_scores = call, Counter(), None
        try:
            try:
                result = make()
            except Exception as error:
                if self.rescue is None or again is None:
                    raise
                self._inner_calls.clear()
                result = self.rescue(error, call, functools.partial(_call_widened, *again))
            for position, tensor in enumerate(tensors_within(result)):
                self._sources.made(tensor, Source(call, position))
        except Exception as error:
            self.failure = Failure(error, Tape(call))
            raise
        finally:
            self._running = None
        return result

    def _collect(self, call: Call, result: Any) -> None:
        """Add a call that follows a model to `calls`, with the size and dtype of its floating-point results."""
        if self.calls is not None and call.follows_a_model:
            with private.without_modes():
                tensors = list(tensors_within(result))
                call.floats = positions = tuple(position for position, one in enumerate(tensors) if has_values(one))
                if positions:
                    first = tensors[positions[0]]
                    call.dtype, call.is_large = first.dtype, first.numel() > FEW_VALUES
            if call.models and not positions and self._last_scores is not None:
                # The model returns labels or tokens, so the scores from which it chose them stand for its output.
                scorer, scores = self._last_scores
                call.floats, call.tapped[id(scorer)] = (("output", id(scorer), 0, 0),), scorer
                self.has_bad_scores |= not are_finite(scores)
            self._last_scores = None
            passes_on = (bool(call.floats) or not tensors) and any(one.may_carry_a_fault for one in call.inputs)
            call.may_carry_a_fault = bool(call.models) or call.dtype == torch.float16 or passes_on
            self.calls += [call] if tensors or call.floats else []

    def _on_scale(self, event: events.Scale) -> Any:
        """Tape `scaler.scale` as the identity, since a tape holds no loss scale."""
        if not self._is_outermost() or not event.subject.is_enabled():
            return event.proceed()
        with self._paused():
            call = self._new_call(_unchanged, (event.argument(1, "outputs"),), {}, only_torch_draws=True)
        return self._run(call, event.proceed)

    def _on_scale_read(self, event: events.ScaleRead) -> Any:
        scale = event.proceed()
        if self._is_outermost() and scale != 1:
            self._sources.scale_read = scale
        return scale

    def _on_custom_function(self, event: events.CustomFunction) -> Any:
        if not self._is_outermost():
            return event.proceed()
        with self._paused():
            call = self._new_call(functools.partial(_apply, event.subject), event.args[1:], event.kwargs)
        result = self._run(call, event.proceed)
        self._collect(call, result)
        return result

    def _on_new_optimizer(self, event: events.NewOptimizer) -> None:
        event.proceed()
        self._sources.optimised.update((one, None) for one in weights_of(event.subject))

    def _on_scalers_own_work(self, event: events.Call[Any]) -> Any:
        """Leave the scaler's internal calls untaped, unless a closure will run the script's own code."""
        has_closure = event.kwargs.get("closure") is not None or len(event.args) > 2
        with contextlib.nullcontext() if has_closure else private.set_aside(self):
            return event.proceed()

    def _on_conversion(self, event: events.Conversion) -> Any:
        """Leave `Module.to` untaped: it is no part of a step, and takes a dozen torch calls for each weight."""
        with private.set_aside(self):
            return event.proceed()

    def _on_block(self, block: events.Block) -> None:
        self._asleep.close()
        if block.dtype == torch.float16 or block.is_ours:
            self._latest_fp16_block = block

    def _on_inner_call(self, event: events.Call[nn.Module]) -> Any:
        """Note a result from inside a taped call, which the script may take with a forward hook."""
        result, module = event.proceed(), event.subject
        is_wanted = self.detail is not Detail.LIGHT or private.forward_hooks(module)
        if self._running is not None and not self._is_paused and is_wanted:
            for position, tensor in enumerate(tensors_within(result)):
                key = ("output", id(module), self._inner_calls[id(module)], position)
                self._sources.made(tensor, Source(self._running, key, module))
                if not position and self.calls is not None and has_values(tensor):
                    self._last_scores = module, tensor
            self._inner_calls[id(module)] += 1
        return result

    def _on_module(self, event: events.ModuleCall) -> Any:
        self._asleep.close()
        if not self._is_outermost():
            if self._running is not None and event.model is not None:
                self._running.models.append(event.model)
            return self._on_inner_call(event)
        if event.model is None and self._loop.models.is_holder(event.subject):
            return event.proceed()
        module, args = down_to_data_parallel(event.subject), event.args[1:]
        with self._paused():
            if event.model is not None:
                self.calls_without_grad = 0 if torch.is_grad_enabled() else self.calls_without_grad + 1
            is_wanted = event.model is not None or self._step_of("", args, event.kwargs) == self._sources.step
            if not is_wanted or self.calls_without_grad > MOST_CALLS_WITHOUT_GRAD:
                self._step_has_begun = False
                return event.proceed()
            call = self._module_call(module, event.model, args, event.kwargs)
        self._latest_fp16_block = None
        with private.set_aside(self):
            result = self._run(call, event.proceed, (event.original, event.args, event.kwargs))
        self._collect(call, result)
        self._note_undefined(call, "", args, result)
        if lacks_accelerates_autocast(module):
            self._latest_fp16_block = events.Block(torch.autocast("cpu"), torch.float16, call.line, is_ours=False)
        if has_accelerates_autocast(module) or lacks_accelerates_autocast(module) or roles.has_entry(module):
            call.function = functools.partial(call_without_accelerates_autocast, module)
            call.block = self._latest_fp16_block or call.block
        return result

    def _module_call(self, module: nn.Module, model: nn.Module | None, args: Any, kwargs: dict[str, Any]) -> Call:
        """Make the Call for a module, with the state that a replay must restore first."""
        weights = dict(module.named_parameters())
        if computed := {name: weight for name, weight in weights.items() if weight.grad_fn is not None}:
            # It is being called through `functional_call`, as in meta-learning.
            call = self._new_call(torch.func.functional_call, (module, computed, args, kwargs), {})
        else:
            call = self._new_call(module, args, kwargs)
        for constant in (one.function for one in call.inputs if isinstance(one.function, Constant)):
            # The module may overwrite its input.
            constant.keep()
        call.state = state = ModelState(module)
        call.frozen = [weight for weight in weights.values() if not weight.requires_grad]
        if not call.with_grad or len(call.frozen) == len(weights):
            call.stored = [(weight, weight.dtype) for weight in weights.values()]
        if state.holds_graph and (earlier := self._sources.module_calls.get(id(module))) is not None:
            # The module carries a graph over from its last call, so replay that call instead of restoring its state.
            call.state = RandomState()
            call.inputs.append(earlier[1])
        if call.with_grad:
            self._sources.module_calls[id(module)] = module, call
        if model is not None:
            call.models.append(model)
            call.follows_a_model = True
            self._step_has_begun |= call.with_grad
        return call

    def _on_backward(self, event: events.Backward) -> None:
        if not self._is_outermost():
            event.proceed()
            return
        outputs, seeds = list(event.outputs), list(event.seeds)
        with self._paused():
            tape = Tape(self._new_call(_as_one_loss, (outputs, seeds), {}, only_torch_draws=True))
            tape.calls[-1].with_grad = True
            with private.without_modes(), torch.no_grad():
                loss = _as_one_loss(outputs, seeds).detach()
            try:
                self._on_tape(tape, loss, event.proceed)
            except Exception as error:
                self.failure = Failure(error, tape, in_backward=True)
                raise
            finally:
                self.end_step()
        self._steps_begin_early |= any(call.is_early for call in tape.calls[:-1])
        if self.detail is Detail.LIGHT and not self._steps_begin_early:
            self._asleep.enter_context(private.set_aside(self))


def _call_widened(function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
    return function(*map_tensors(widen, args), **map_tensors(widen, kwargs))


def _unchanged(value: Any) -> Any:
    return value


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function.apply(*args, **kwargs)


def _as_one_loss(outputs: list[Any], seeds: list[Tensor | None]) -> Tensor:
    """The scalar whose gradient `torch.autograd.backward(outputs, seeds)` computes."""
    pairs = zip(outputs, [*seeds, *[None] * len(outputs)], strict=False)
    terms: list[Tensor] = [output if seed is None else (output.float() * seed.detach()).sum() for output, seed in pairs]
    return functools.reduce(torch.add, terms)
