"""Takes a script through the phases of a scan, and stops it once there is enough to judge."""

import enum
import functools
import math
import time
from collections.abc import Callable
from typing import Any, NoReturn
from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fp16doctor.diagnosis.signals import is_error
from fp16doctor.emulation.switch import as_on_a_gpu
from fp16doctor.launch.script import Script
from fp16doctor.listeners.capture.inference import InferenceTapes, results_are_finite
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.listeners.capture.taping import MOST_CALLS_WITHOUT_GRAD, Detail, TapeRecorder
from fp16doctor.listeners.capture.workloads import models_of
from fp16doctor.listeners.counting import StepCounter
from fp16doctor.listeners.scan.live import LiveRecord
from fp16doctor.listeners.scan.precision import LivePrecision
from fp16doctor.listeners.scan.rescue import Rescue
from fp16doctor.listeners.scan.sentry import Sentry
from fp16doctor.listeners.scan.side_code import SideCode
from fp16doctor.listeners.scan.steps import TapedStep, TapedSteps
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.request import Request
from fp16doctor.runtime import parallel
from fp16doctor.torch_support import frames, private

# Limits on autocast blocks in a row with no `backward`. Past the first, per requested step, a loop that has met NaN is
# taken to be skipping every step. One with no NaN may be in a long rollout, and is stopped only past the second.
_MOST_BLOCKS_A_STEP, _MOST_BLOCKS = 64, 2**15


class Phase(enum.Enum):
    """What a scan is doing with the script's training steps."""

    # Nothing, until `--skip` is over.
    SKIPPING = enum.auto()
    # Tracing and taping `--steps` of them.
    WATCHING = enum.auto()
    # With `--until-fault`: taping lightly, until one fails or the time is up.
    WAITING = enum.auto()
    # As WATCHING, for the steps from the fault or the timeout on.
    EXAMINING = enum.auto()


class ScanListener:
    """Sets up the listeners of a scan, moves them from phase to phase, and holds what they have recorded.

    Args:
        given: The map to run under, if any.
        amp: Whether to run as under `--amp`. None does so only if the script has no FP16.
        compares: Whether its tapes will be replayed, and so need their weights.
        on_progress: Called with the number of steps so far, after each one that is not traced.
    """

    def __init__(
        self,
        loop: Loop,
        script: Script,
        request: Request,
        given: PrecisionMap | None,
        amp: bool | None = None,
        compares: bool = True,
        on_progress: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.loop, self.request, self._on_progress = loop, request, on_progress
        self.surroundings = functools.partial(as_on_a_gpu, request.device)
        # How many steps the script has taken, and the one at which `--until-fault` met its fault.
        self.count, self.fault = 0, list[TapedStep]()
        # Why the script was stopped before it had taken its steps.
        self.obstacle: str | None = None
        self.starting_scale: float | None = None
        self.is_a_rank, self._reducers = False, WeakSet[DistributedDataParallel]()
        # The number of the first step that was traced, and whether the script was stopped or ended by itself.
        self.first_watched, self.was_stopped = 0, False
        self.steps, self.phase = TapedSteps(request.steps, compares), Phase.WATCHING
        # The models of the steps before the wait for a fault.
        self.first_models: list[torch.nn.Module] = []
        # When `--timeout` passes, by `time.monotonic`.
        self.deadline = math.inf
        self._steps_left, self._blocks, self._has_failed, self._is_between_steps = request.steps, 0, False, False
        loop.hold(self.surroundings())
        # Listeners hear of a call in this order, each from inside the one before.
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.Block, self._on_block)
        loop.on(events.Backward, self._on_backward)
        self.counter = StepCounter(loop)
        self.inference = InferenceTapes(loop, request)
        self.precision = LivePrecision(loop, given, amp, self._refused)
        self.sentry = Sentry(loop, self._on_gradient_fault)
        self.recorder = self.inference.recorder = TapeRecorder(loop, self._on_tape)
        self.recorder.detail, self.recorder.calls = Detail.FULL, []
        self.side = SideCode(self.recorder, request.steps)
        self.live = LiveRecord(loop, script, self._after_update)
        self.inference.has_failed_outside = functools.partial(self.live.has_met_non_finite, only_outside_models=True)
        self.rescue = Rescue(loop, self.live.listener)
        if request.skip and request.mode != "inference":
            self._enter(Phase.SKIPPING)

    @property
    def is_out_of_time(self) -> bool:
        return time.monotonic() > self.deadline

    def finish(self) -> None:
        """End the last step, and save the weights for steps that have none. Call it once the loop is closed."""
        self._end_step(is_last=True)
        for ddp in self._reducers:
            private.detach_reducer(ddp)
        for step in self.steps.latest:
            if step.moment is None or step in self.fault:
                self.steps.assume_trained(step)
            if step.moment is None:
                self.steps.keep_weights(step, True)
                step.is_exact = False

    def _enter(self, phase: Phase) -> None:
        self.phase, self._steps_left = phase, self.request.steps - len(self.fault)
        self.recorder.detail = {Phase.SKIPPING: Detail.OFF, Phase.WAITING: Detail.LIGHT}.get(phase, Detail.FULL)
        self.sentry.is_on = phase is Phase.WAITING
        if phase in (Phase.SKIPPING, Phase.WAITING):
            self.live.pause()
        else:
            self.live.resume(self.count)

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is None:
            return call.proceed()
        self.is_a_rank |= parallel.is_distributed()
        if isinstance(call.subject, DistributedDataParallel):
            self._reducers.add(call.subject)
        self.inference.expect_training_if(torch.is_grad_enabled())
        if self.inference.is_on:
            self._before_inference_call()
        elif torch.is_grad_enabled():
            self._begin_step()
        elif self._is_done() and (self.recorder.calls_without_grad >= MOST_CALLS_WITHOUT_GRAD or self.is_out_of_time):
            self._stop()
        is_traced_training = torch.is_grad_enabled() and not self.inference.is_on and self.phase is not Phase.WAITING
        self.recorder.rescue = self.rescue if is_traced_training else None
        result = call.proceed()
        if self.phase is Phase.WAITING and not torch.is_grad_enabled() and not self._has_failed:
            self._has_failed = not results_are_finite(result)
            if self._has_failed:
                self.live.evaluation_failed(frames.calling_line(), self.count)
        return result

    def _before_inference_call(self) -> None:
        """Stop a script that does not train, once enough calls are taped or the time is up."""
        request, tapes = self.request, self.inference
        is_enough = (
            request.mode == "inference"
            and tapes.has_enough
            and (tapes.failed_at is not None or not request.until_fault)
        )
        if is_enough or (tapes.calls and self.is_out_of_time):
            self._stop()
        if tapes.calls > request.steps:
            self._on_progress(0)

    def _begin_step(self) -> None:
        """Before a model call with gradients: if it starts a new step, end the last one, and change phase or stop."""
        if not self._is_between_steps and self.recorder.doubted is None:
            return
        self._end_step()
        if self.phase is Phase.SKIPPING:
            if self.counter.steps >= self.request.skip or self.is_out_of_time:
                self.first_watched = self.count
                self._enter(Phase.WATCHING)
            self._on_progress(self.count)
        elif self.phase is Phase.WAITING:
            if self._has_failed or self.is_out_of_time:
                self._enter(Phase.EXAMINING)
            self._on_progress(self.count)
        elif self._is_done():
            goes_on = self.request.until_fault and self.phase is Phase.WATCHING and not self.is_out_of_time
            if not goes_on or self._has_failed or any(map(is_error, self.live.so_far())):
                self._stop()
            self.first_models = models_of([step.tape for step in self.steps.latest])
            self._enter(Phase.WAITING)
        if self._is_done():
            self._stop()

    def _is_done(self) -> bool:
        """Whether a traced phase has had all its steps, or the first has run out of time."""
        is_traced = self.phase in (Phase.WATCHING, Phase.EXAMINING)
        return is_traced and (self._steps_left <= 0 or (self.phase is Phase.WATCHING and self.is_out_of_time))

    def _end_step(self, is_last: bool = False) -> None:
        if self.recorder.doubted is not None and not self.inference.is_on:
            self._add_doubted()
            self.recorder.end_step()
        if not self.inference.is_on:
            is_waiting = self.phase is Phase.WAITING
            if is_waiting and not self._has_failed and self.recorder.bad_reading is not None:
                self._has_failed = True
                self.live.evaluation_failed(self.recorder.bad_reading, self.count)
            self.recorder.bad_reading = None
            self.side.collect(is_wanted=not is_waiting or is_last, is_final=is_waiting and self._has_failed)
        self._is_between_steps = False

    def _add_doubted(self) -> None:
        """Record as a step the non-finite value that the loop tested and did not call `backward` on."""
        if (tape := self.recorder.doubted) is not None:
            self.live.step_dropped()
            self._add(TapedStep(self.count, tape, math.nan, has_escapes=True, was_dropped=True), lambda: None, True)

    def _on_backward(self, call: events.Backward) -> Any:
        if self.phase is Phase.SKIPPING:
            self.count, self._is_between_steps = self.count + 1, True
        return call.proceed()

    def _on_tape(self, tape: Tape, loss: Tensor, backward: Callable[[], None]) -> None:
        if self.inference.is_on:
            backward()
            return
        if self._is_done() and not tape.models:
            # No call of a model will come to end the last step.
            self._stop()
        with private.without_modes():
            value = float(loss)
        is_fault = self.sentry.is_fault(value, tape.models)
        if self.phase is Phase.WAITING and math.isfinite(value) and self.recorder.doubts_a_scalar:
            # The loop has put something else in place of a loss that was not finite.
            self._add_doubted()
        scale = self.sentry.scale * tape.strip_hand_scale()
        self.starting_scale = self.starting_scale or scale
        self._add(TapedStep(self.count, tape, value, scale, self.recorder.has_escapes), backward, is_fault)

    def _add(self, step: TapedStep, backward: Callable[[], None], is_fault: bool) -> None:
        """Count and keep a step, and run its backward pass."""
        self.side.trained_by(step.tape)
        self._is_between_steps, self._blocks = True, 0
        if self._is_done() or (self.phase is Phase.WAITING and self._has_failed):
            # A further backward pass before the next call of a model.
            backward()
            return
        self.count, self._steps_left = self.count + 1, self._steps_left - 1
        self._has_failed |= is_fault
        if self.phase is not Phase.WAITING:
            self.steps.add(step, backward)
            return
        self.steps.latest.append(step)
        if is_fault:
            self._keep_fault(step)
        backward()

    def _on_gradient_fault(self) -> None:
        if not self._has_failed and self.steps.latest:
            self._has_failed = True
            self._keep_fault(self.steps.latest[-1])

    def _keep_fault(self, step: TapedStep) -> None:
        """Keep the step at which `--until-fault` met its fault, with its weights, and drop the steps before it."""
        self.fault = [step]
        self.steps.latest.clear()
        self.steps.latest.append(step)
        self.steps.keep_weights(step, True)
        self.live.step_failed(step, self.sentry.step_line)

    def _after_update(self, had_backward: bool) -> None:
        """Count an update that had no backward pass as a step, as in a loop that only uses `autograd.grad`."""
        if not had_backward:
            self._is_between_steps, self._blocks = True, 0
            self.count, self._steps_left = self.count + 1, self._steps_left - 1
        self.live.next_update_is_at(self.count)

    def _on_block(self, block: events.Block) -> None:
        """Count outermost autocast blocks, to stop a loop that goes on without ever calling `backward`."""
        if not self.loop.blocks and not self.loop.is_in_model and not block.is_ours and torch.is_grad_enabled():
            self._blocks += not self.inference.is_on and self.phase is not Phase.SKIPPING
            is_long = self._blocks > _MOST_BLOCKS_A_STEP * self.request.steps
            if is_long and (self._blocks > _MOST_BLOCKS or self.live.has_met_non_finite()):
                self.live.step_dropped()
                self._refused("The script goes on calling its model, and no longer calls backward().")
            if not self.live.listener.models.calls and not self.inference.is_on:
                # A loop over bare weights calls no model.
                self._begin_step()

    def _refused(self, reason: str) -> NoReturn:
        self.obstacle = reason
        self._stop()

    def _stop(self) -> NoReturn:
        self.was_stopped = True
        self.loop.stop()
