"""Captures the steps of a training loop, as a Workload that `scan` and `tune` run like any other."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, nn

from fp16doctor.emulation.switch import as_on_a_gpu
from fp16doctor.errors import CaptureError, InputError
from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.listeners.capture.held_weights import HeldWeights
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.listeners.capture.tape_check import mismatch
from fp16doctor.listeners.capture.taping import TapeRecorder
from fp16doctor.listeners.counting import StepCounter
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.loop.models import as_one_model
from fp16doctor.loop.points import autocast_left_off
from fp16doctor.recording.fp32_guard import Fp32Guard
from fp16doctor.recording.ops import OpInfo, eager
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.runtime import roles
from fp16doctor.runtime.swaps import widening_layers
from fp16doctor.torch_support.private import Op
from fp16doctor.workload.workload import Workload

_WHOLE_STEP = "The script opens no FP16 autocast, so its whole step was put under one."


class _Enough(BaseException):
    """Ends a `with capture()` block. It is no Exception, so that the loop's own handlers let it by."""


def _end_block() -> NoReturn:
    raise _Enough


class _LateGuard(Fp32Guard):
    """It waits for the first model call. Before that, `model.half()` must do what it says."""

    is_on = False

    def wants(self, op: Op, info: OpInfo) -> bool:
        return self.is_on and super().wants(op, info)


class Capture:
    """The backward passes of a training loop, captured by a `with` block. `fp16doctor.capture` makes one.

    While it captures, the loop runs in FP32 and its optimizers change nothing. `len()` is how many it has.
    """

    def __init__(self, steps: int, skip: int = 0, device: str | None = None, own_package: str | None = None) -> None:
        if steps < 1 or skip < 0:
            raise InputError("steps must be at least 1, and skip cannot be below 0.")
        self._wanted, self._skip = steps, skip
        self._surroundings = functools.partial(as_on_a_gpu, device, own_package)
        self._tapes: list[Tape] = []
        self._failure: str | None = None
        self._guard = _LateGuard(ModuleTracker(IdentityDict()), True, (), lambda *_: None)
        # Each model's prefix, in order of first call.
        self._prefixes: IdentityDict[nn.Module, str] = IdentityDict()
        self._trained: IdentitySet[Tensor] = IdentitySet()
        self._device = "cpu"

    def __len__(self) -> int:
        return len(self._tapes)

    def __repr__(self) -> str:
        return f"Capture({len(self)} of {self._wanted} steps)"

    def __enter__(self) -> Self:
        if self._prefixes:
            raise InputError("This capture has been used. Call fp16doctor.capture() again.")
        loop = Loop(stop=_end_block)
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
        for context in (self._putting_back(), self._surroundings(), eager(), self._guard):
            loop.hold(context)
        loop.hold(widening_layers(lambda: self._guard.is_on))
        loop.on(events.ModuleCall, self._on_call)
        self._counter = StepCounter(loop)
        self._held, self._recorder = HeldWeights(loop), TapeRecorder(loop, self._on_tape)
        if not self._skip:
            self._start()

    def saw_a_model(self) -> bool:
        return bool(self._prefixes)

    def workload(self, source: str) -> Workload:
        """Raises CaptureError if the steps cannot be trusted."""
        if self._failure is not None:
            raise CaptureError(f"The step could not be captured: {self._failure}.")
        if not self._tapes:
            if self._counter.steps <= self._skip > 0:
                raise InputError(
                    f"The loop ended after {self._counter.steps} steps, before the {self._skip} to skip were over."
                )
            raise CaptureError(
                "The step could not be captured: no call of backward() gave a model's weights a gradient."
            )
        used = IdentitySet(model for tape in self._tapes for model in tape.models)
        model = as_one_model({prefix: model for model, prefix in self._prefixes.items() if model in used})
        honours_blocks = any(tape.has_fp16_block for tape in self._tapes)

        def build_model() -> nn.Module:
            # A GAN may have been stopped with one of its models frozen.
            for weight in self._trained:
                weight.requires_grad_()
            return model

        def loss(_: nn.Module, tape: Tape) -> Tensor:
            return tape.replay(torch.device(self._device).type, honours_blocks)

        workload = Workload(
            source, build_model, lambda: self._tapes, loss, caveats=() if honours_blocks else (_WHOLE_STEP,)
        )
        return dataclasses.replace(
            workload,
            borrowed=True,
            device=self._device,
            surroundings=self._surroundings,
            is_captured=True,
            trains=self._trained.__contains__,
            needs_amp=not honours_blocks,
        )

    @contextlib.contextmanager
    def _putting_back(self) -> Iterator[None]:
        yield
        # The first state of each module, such as its BatchNorm statistics, is the last to be put back.
        for call in (call for tape in reversed(self._tapes) for call in reversed(tape.calls)):
            if call.state is not None and call.models:
                call.state.restore()
        for weight in self._trained:
            weight.grad = None

    def _start(self) -> None:
        """From here on the loop is taped, its autocast stays off and its weights stay still."""
        if not self._recorder.is_on:
            self._held.is_on = self._recorder.is_on = True
            self._loop.hold(autocast_left_off())

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is not None:
            self._prefixes[call.model] = self._loop.models.prefix_of(call.model)
            if self._counter.steps >= self._skip:
                self._guard.is_on = True
                self._start()
        if not self._tapes and self._counter.steps > self._skip + self._wanted:
            # It trains in some way that no tape sees, and might go on for days.
            self._loop.stop()
        return call.proceed()

    def _on_tape(self, tape: Tape, loss: Tensor, backward: Callable[[], None]) -> None:
        if len(self) >= self._wanted or self._failure:
            # A notebook's bare `except` has swallowed the first stop.
            self._loop.stop()
        failure = mismatch(tape, loss, backward)
        weights = [weight for model in tape.models for weight in model.parameters() if weight.grad is not None]
        if any(roles.is_governed(module) for model in tape.models for module in model.modules()):
            failure = "it applies a precision map of its own"
        if failure is not None:
            self._failure = failure
            self._loop.stop()
        self._held.holds_schedules = True
        if weights:
            self._trained |= IdentitySet(weights)
            self._device = str(weights[0].device)
            self._tapes.append(tape)
        if len(self) >= self._wanted:
            self._loop.stop()
