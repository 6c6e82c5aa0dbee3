"""Tapes a script that only calls its models, a few calls to a tape, and chooses the tapes that are worth comparing."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.listeners.capture.outputs import last_calls, output_calls, tape_of_outputs
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.listeners.capture.taping import MOST_CALLS_WITHOUT_GRAD, TapeRecorder
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.request import Request
from fp16doctor.torch_support import private
from fp16doctor.torch_support.trees import are_finite, measurable_in

# A pipeline calls its last model, such as a VAE, after some hundreds of calls to the others.
_MOST_CALLS_FOR_OTHER_MODELS = 1000
_MOST_CHECKED_RESULTS = 6


def results_are_finite(result: Any) -> bool:
    """Whether the first few tensors of a model's output are finite. Later ones are caches and hidden states."""
    with private.without_modes():
        return are_finite(list(itertools.islice(measurable_in(result), _MOST_CHECKED_RESULTS)))


class InferenceTapes:
    """Cuts a script's model calls into tapes of up to `--steps` calls, and keeps some of them.

    It keeps the first tape, those of the `--steps` calls from `--skip` on, that of each model's first call, the first
    with a non-finite value, and the last. Unless the mode is "inference", it switches off at the first sign of
    training: a backward pass, an optimizer's step, or a model call with gradients once an optimizer has been made.

    It must hear of a call before the TapeRecorder does, so create it first and then set `recorder`.
    """

    recorder: TapeRecorder

    def __init__(self, loop: Loop, request: Request) -> None:
        steps, skip = request.steps, max(request.skip, request.late_call)
        self.is_on, self.calls = True, 0
        # Whether the script has made an optimizer, and so may only be validating before it trains.
        self.may_train = False
        # Each tape that is kept, by the number of its first call.
        self.tapes: dict[int, Tape] = {}
        # The number of the first call on the tape in which a value became NaN or infinite.
        self.failed_at: int | None = None
        # Says whether the code between the calls has made NaN or infinity.
        self.has_failed_outside: Callable[[], bool] = lambda: False
        self._steps, self._skip = min(steps, MOST_CALLS_WITHOUT_GRAD), skip
        self._wanted, self._start, self._is_kept = skip + steps, 0, True
        # How many of the recorder's calls belong to tapes that have ended.
        self._taken = 0
        # Weak sets of modules: those that the script has moved or cast, and those of the models that it has called.
        self._placed, self._called = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # The submodules that it has called directly.
        self._parts = WeakIdKeyDictionary()
        loop.on(events.Conversion, self._on_conversion)
        loop.on(events.ModuleCall, self._on_call)
        if request.mode != "inference":
            loop.on(events.NewOptimizer, self._on_new_optimizer)
            loop.on(events.Backward, self._on_backward)
            loop.on(events.StepBegins, lambda _: self._switch_off())

    @property
    def has_enough(self) -> bool:
        """Whether the calls that were asked for are taped, and no model is still waiting for its turn."""
        if self.failed_at is not None:
            return self.failed_at < self._start or self.calls >= self._start + self._steps
        is_waiting = self.calls < self._wanted + _MOST_CALLS_FOR_OTHER_MODELS and bool(self.uncalled())
        return self.calls >= self._wanted and not is_waiting

    def uncalled(self) -> list[torch.nn.Module]:
        """The layers that the script has moved or cast, and whose model it has not called."""
        return [module for module in self._placed if module not in self._called]

    def finish(self) -> list[Tape]:
        """End and keep the current tape, and return all the kept tapes."""
        self._is_kept = True
        self._end_tape()
        return list(self.tapes.values())

    def expect_training_if(self, has_reason: bool) -> None:
        """Switch off if the script has an optimizer and `has_reason`: it enables gradients, or was cut short."""
        if self.may_train and has_reason:
            self._switch_off()

    def _switch_off(self) -> None:
        self.is_on, self.tapes = False, {}

    def _on_new_optimizer(self, call: events.NewOptimizer) -> Any:
        self.may_train = True
        return call.proceed()

    def _on_backward(self, call: events.Backward) -> Any:
        self._switch_off()
        return call.proceed()

    def _on_conversion(self, call: events.Conversion) -> Any:
        if self.is_on and next(call.subject.parameters(recurse=False), None) is not None:
            self._placed[call.subject] = None
        return call.proceed()

    def _on_call(self, call: events.ModuleCall) -> Any:
        self.expect_training_if(call.model is not None and torch.is_grad_enabled())
        if call.model is None or not self.is_on:
            return call.proceed()
        given = [one for one in measurable_in((call.args[1:], call.kwargs)) if one.dtype == torch.float16]
        self._fail_if(not are_finite(given))
        if self.calls >= self._start + self._steps:
            self._end_tape()
        if call.subject not in self._called:
            self._called.update((module, None) for module in (call.subject, *call.model.modules()))
            self._is_kept = True
        if call.subject is not call.model and call.subject not in self._parts:
            # A method may call several parts in turn, as a VAE's `decode` does, so one more call is waited for.
            self._parts[call.subject], self._wanted = None, max(self._wanted, self.calls + 2)
        self._is_kept |= self._skip <= self.calls < self._wanted
        self.calls += 1
        result = call.proceed()
        self._fail_if(self.recorder.has_bad_scores or not results_are_finite(result))
        return result

    def _fail_if(self, has_failed: bool) -> None:
        if self.failed_at is None and self.calls and has_failed:
            self.failed_at, self._is_kept = self._start, True

    def _end_tape(self) -> None:
        self._fail_if(self.has_failed_outside())
        calls = (self.recorder.calls or [])[self._taken :]
        is_sound = self.failed_at in (None, self._start)
        if self._is_kept and is_sound and (outputs := output_calls(last := last_calls(calls))):
            self.tapes[self._start] = tape_of_outputs(outputs, last)
        self._taken += len(calls)
        # The first training step may yet use these calls, as it does a teacher's, so the recorder keeps all it can.
        if not self.may_train or self.calls + self._steps > MOST_CALLS_WITHOUT_GRAD:
            self.recorder.calls, self._taken = [], 0
            self.recorder.end_step()
        self._start, self._is_kept = self.calls, False
