"""Captures the steps of a training loop, as a Workload that `scan` and `tune` run like any other."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from fp16doctor.emulation.audience import Audience, own_code
from fp16doctor.emulation.switch import as_on_a_gpu
from fp16doctor.errors import CaptureError, InputError
from fp16doctor.identity import IdentitySet
from fp16doctor.listeners.capture.held_weights import HeldWeights
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.listeners.capture.tape_check import mismatch
from fp16doctor.listeners.capture.taping import Detail, TapeRecorder
from fp16doctor.listeners.capture.workloads import has_precision_map, workload_of
from fp16doctor.listeners.counting import StepCounter
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.loop.points import autocast_left_off
from fp16doctor.recording.fp32_guard import Fp32Guard
from fp16doctor.recording.ops import OpInfo, eager
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.runtime.swaps import widening_layers
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import HALF_DTYPES, widen
from fp16doctor.torch_support.trees import map_tensors
from fp16doctor.torch_support.wrappers import down_to_data_parallel, networks_in
from fp16doctor.workload.workload import Workload

NO_GRADIENT = "no call of backward() gave a model's weights a gradient"
OWN_MAP = "it applies a precision map of its own"
_WHOLE_STEP = "The script opens no FP16 autocast, so its whole step was put under one."


def not_captured(reason: str) -> str:
    return f"The step could not be captured: {reason}."


def ended_while_skipping(steps: int, skip: int) -> str:
    return f"The loop ended after {steps} steps, before the {skip} to skip were over."


class _Enough(BaseException):
    """Ends a `with capture()` block. As a BaseException, it passes through the loop's `except Exception`."""


def _end_block() -> NoReturn:
    raise _Enough


class _LateGuard(Fp32Guard):
    """An Fp32Guard that is off until the first model call, so that an earlier `model.half()` still takes effect."""

    is_on = False

    def wants(self, op: Op, info: OpInfo) -> bool:
        return self.is_on and super().wants(op, info)


class Capture:
    """The backward passes of a training loop, captured by a `with` block. `fp16doctor.capture` makes one.

    While it captures, the loop runs in FP32 and its optimizers change nothing. `len()` is the steps captured.
    """

    def __init__(self, steps: int, skip: int = 0, device: str | None = None, is_told: Audience = own_code) -> None:
        if steps < 1 or skip < 0:
            raise InputError("steps must be at least 1, and skip cannot be below 0.")
        self._wanted, self._skip = steps, skip
        self.surroundings = functools.partial(as_on_a_gpu, device, is_told)
        self._tapes: list[Tape] = []
        self._failure: str | None = None
        self._has_tried = False
        # Tapes from another run, which go before this run's.
        self._stored: list[Tape] = []
        self._guard = _LateGuard(ModuleTracker(), True, (), lambda *_: None)
        self._models: IdentitySet[nn.Module] = IdentitySet()
        # The trainable weights that are widened while the loop runs, with the values that they had.
        self._widened: list[tuple[Tensor, Tensor]] = []
        self._trained: IdentitySet[Tensor] = IdentitySet()

    def __len__(self) -> int:
        return len(self._tapes)

    def __repr__(self) -> str:
        return f"Capture({len(self)} of {self._wanted} steps)"

    def __enter__(self) -> Self:
        if self._models:
            raise InputError("This capture has been used. Call fp16doctor.capture() again.")
        loop = Loop(stop=_end_block)
        # Name modules as `apply` will: it looks inside a wrapper module only if that holds exactly one network.
        loop.models.is_named_from = lambda holder, _: len(networks_in(holder)) != 1
        try:
            self.listen(loop)
        except BaseException:
            loop.close()
            raise
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        self._loop.close()
        return isinstance(error, _Enough)

    def listen(self, loop: Loop) -> None:
        """Capture this loop's steps, and stop it once there are enough."""
        self._loop = loop
        for context in (self._putting_back(), self.surroundings(), eager(), self._guard):
            loop.hold(context)
        loop.hold(widening_layers(lambda: self._guard.is_on))
        loop.on(events.ModuleCall, self._on_call)
        self._counter = StepCounter(loop)
        self._held, self.recorder = HeldWeights(loop), TapeRecorder(loop, self._on_tape)
        loop.on(events.ModuleCall, self._widen_arguments)
        if not self._skip:
            self._start()

    def saw_a_model(self) -> bool:
        return bool(self._models)

    def workload(self, source: str) -> Workload:
        """The captured steps as a Workload. Raises CaptureError if there are none, or one does not replay correctly."""
        if self._failure is not None:
            raise CaptureError(not_captured(self._failure))
        if not self._tapes:
            if self._counter.steps <= self._skip > 0:
                raise InputError(ended_while_skipping(self._counter.steps, self._skip))
            raise CaptureError(not_captured(NO_GRADIENT))
        honours_blocks = any(tape.has_fp16_block for tape in self._tapes)
        workload = workload_of(
            [*self._stored, *self._tapes], self._loop.models, self.surroundings, honours_blocks, self._trained
        )
        caveats = () if honours_blocks else (_WHOLE_STEP,)
        return dataclasses.replace(
            workload, source=source, caveats=caveats, borrowed=True, needs_amp=not honours_blocks
        )

    def put_first(self, tape: Tape) -> None:
        """Add a step that was taped in another run, ahead of this run's steps."""
        self._stored.append(tape)

    @contextlib.contextmanager
    def _putting_back(self) -> Iterator[None]:
        """On exit, restore the models' buffers and weight dtypes, and clear their gradients."""
        yield
        # In reverse, so that each module ends with its earliest state, such as its BatchNorm statistics.
        for call in (call for tape in reversed(self._tapes) for call in reversed(tape.calls)):
            if call.state is not None and call.models:
                call.state.restore()
        for weight in self._trained:
            weight.grad = None
        for weight, values in self._widened:
            weight.grad, weight.data = None, values

    def _start(self) -> None:
        """Start taping, with autocast kept off and the weights held still."""
        if self.recorder.detail is Detail.OFF:
            self._held.is_on, self.recorder.detail = True, Detail.FULL
            self._loop.hold(autocast_left_off())

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is not None:
            self._models.add(call.model)
            if self._counter.steps >= self._skip:
                self._guard.is_on = True
                self._start()
                self._widen_trainable(call.model)
        if self.recorder.detail is not Detail.OFF:
            # Bypass DDP, which would wait for gradients that the check of a tape takes away.
            call.args = (down_to_data_parallel(call.subject), *call.args[1:])
        if not self._tapes and self._counter.steps > self._skip + self._wanted:
            # The loop steps its optimizer but has given no tape, so it would never be stopped otherwise.
            self._loop.stop()
        return call.proceed()

    def _widen_arguments(self, call: events.ModuleCall) -> Any:
        """Cast a model's 16-bit inputs to FP32.

        The first batch may have been cast before the guard was on, and a convolution checks dtypes before any op runs.
        """
        if self._guard.is_on and call.model is not None:
            with private.without_modes():
                arguments, call.kwargs = map_tensors(widen, (call.args[1:], call.kwargs))
            call.args = (call.subject, *arguments)
        return call.proceed()

    def _widen_trainable(self, model: nn.Module) -> None:
        """Cast trainable 16-bit weights to FP32, since autograd would refuse the guard's FP32 gradients for them."""
        for weight in model.parameters() if torch.is_grad_enabled() and model.training else ():
            if weight.requires_grad and weight.dtype in HALF_DTYPES:
                self._widened.append((weight, weight.data))
                weight.grad, weight.data = None, weight.data.float()

    def _on_tape(self, tape: Tape, loss: Tensor, backward: Callable[[], None]) -> None:
        """Run the backward pass, check the tape against it, and keep the tape if it trains a model."""
        if len(self) >= self._wanted or self._failure:
            # The loop was stopped already, but a bare `except` in it swallowed the stop.
            self._loop.stop()
        failure = mismatch(tape, loss, backward)
        weights = [weight for weight in tape.weights if weight.grad is not None and tape.models]
        if has_precision_map([tape]):
            failure = OWN_MAP
        is_first, self._has_tried = not self._has_tried, True
        if failure not in (None, OWN_MAP) and is_first and any(call.is_early for call in tape.calls):
            # The code before the first call of a model ran before the guard was on, and may have been in FP16.
            return
        tape.strip_hand_scale()
        if failure is not None:
            self._failure = failure
            self._loop.stop()
        self._held.holds_schedules = True
        if weights:
            self._trained |= IdentitySet(weights)
            self._tapes.append(tape)
        if len(self) >= self._wanted:
            self._loop.stop()
