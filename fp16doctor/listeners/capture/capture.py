"""Captures the steps of a training loop, as a Workload that `scan` and `tune` run like any other."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from types import TracebackType
from typing import Self

import torch
from torch import Tensor, nn

from fp16doctor.emulation.switch import as_on_a_gpu
from fp16doctor.errors import CaptureError, InputError
from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.launch.script import Stop
from fp16doctor.listeners.capture.held_weights import HeldWeights
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.listeners.capture.tape_check import mismatch
from fp16doctor.listeners.capture.taping import Taper
from fp16doctor.loop.models import Prefixes, as_one_model, owner_of
from fp16doctor.recording.fp32_guard import Fp32Guard
from fp16doctor.recording.ops import OpInfo, eager
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.runtime import roles
from fp16doctor.runtime.swaps import widening_layers
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.wrappers import without_wrappers
from fp16doctor.workload.workload import Workload

_WHOLE_STEP = "The script opens no FP16 autocast, so its whole step was put under one."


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
        self._held, self._undo = HeldWeights(), contextlib.ExitStack()
        self._held.is_on = not skip
        self._guard = _LateGuard(ModuleTracker(IdentityDict()), True, (), lambda *_: None)
        # The model that each module belongs to, and each model's prefix, in order of first call.
        self._owners: IdentityDict[nn.Module, nn.Module | None] = IdentityDict()
        self._prefixes: IdentityDict[nn.Module, str] = IdentityDict()
        self._next_prefix = Prefixes().next_for
        self._trained: IdentitySet[Tensor] = IdentitySet()
        self._device = "cpu"

    def __len__(self) -> int:
        return len(self._tapes)

    def __repr__(self) -> str:
        return f"Capture({len(self)} of {self._wanted} steps)"

    def __enter__(self) -> Self:
        if self._prefixes:
            raise InputError("This capture has been used. Call fp16doctor.capture() again.")
        with contextlib.ExitStack() as undo:
            for context in (self._surroundings(), eager(), self._held.installed(), self._guard):
                undo.enter_context(context)
            undo.enter_context(widening_layers(lambda: self._guard.is_on))
            undo.enter_context(Taper(self).installed())
            self._undo = undo.pop_all()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> bool:
        self._undo.close()
        # The first state of each module, such as its BatchNorm statistics, is the last to be put back.
        for call in (call for tape in reversed(self._tapes) for call in reversed(tape.calls)):
            if call.state is not None and call.models:
                call.state.restore()
        for weight in self._trained:
            weight.grad = None
        return isinstance(error, Stop)

    def saw_a_model(self) -> bool:
        return bool(self._prefixes)

    def workload(self, source: str) -> Workload:
        """Raises CaptureError if the steps cannot be trusted."""
        if self._failure is not None:
            raise CaptureError(f"The step could not be captured: {self._failure}.")
        if not self._tapes:
            if self._held.steps <= self._skip > 0:
                raise InputError(
                    f"The loop ended after {self._held.steps} steps, before the {self._skip} to skip were over."
                )
            raise CaptureError(
                "The step could not be captured: no call of backward() gave a model's weights a gradient."
            )
        used = IdentitySet(model for tape in self._tapes for model in tape.models)
        model = as_one_model([model for model in self._prefixes if model in used], self._prefixes)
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
            workload, borrowed=True, device=self._device, surroundings=self._surroundings, is_captured=True
        )

    def is_taping(self) -> bool:
        return self._held.is_on

    def model_of(self, module: nn.Module) -> nn.Module | None:
        if (model := self._owners.get(without_wrappers(module))) is None and (model := owner_of(module)) is not None:
            self._owners.update((part, model) for part in model.modules())
            self._prefixes[model] = self._prefixes.get(model) or self._next_prefix(model)
        if model is not None and self._held.steps >= self._skip:
            self._held.is_on = self._guard.is_on = True
        if not self._tapes and self._held.steps > self._skip + self._wanted:
            # It trains in some way that no tape sees, and might go on for days.
            raise Stop
        return model

    def on_backward(self, tape: Tape, loss: Tensor, backward: Callable[[], None]) -> None:
        if len(self) >= self._wanted or self._failure:
            # The script has swallowed the first.
            raise Stop
        failure = mismatch(tape, loss, backward)
        weights = [weight for model in tape.models for weight in model.parameters() if weight.grad is not None]
        if any(roles.is_governed(module) for model in tape.models for module in model.modules()):
            failure = "it applies a precision map of its own"
        if failure is not None:
            self._failure = failure
            raise Stop
        self._held.holds_schedules = True
        if weights:
            self._trained |= IdentitySet(weights)
            self._device = str(weights[0].device)
            self._tapes.append(tape)
        if len(self) >= self._wanted:
            raise Stop
