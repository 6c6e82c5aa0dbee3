"""The FP32 run that every FP16 run is measured against, and the checks that it is one."""

import contextlib
import math
import os
import tempfile
import weakref
from collections.abc import Iterator
from typing import IO, Any

import torch
from torch import Tensor

from fp16doctor.analysis.thresholds import RERUN_TOLERANCE
from fp16doctor.errors import InputError, InternalError, UserCodeError, user_code
from fp16doctor.recording import sketch
from fp16doctor.recording.choices import ChoiceRecorder, Choices
from fp16doctor.recording.ranges import RangeCollector
from fp16doctor.records.profile import Signal, Site
from fp16doctor.replay.half_storage import HalfModeWatch
from fp16doctor.replay.noise_floor import swapped
from fp16doctor.replay.step import StepSnapshot
from fp16doctor.replay.step_runner import Fp32Method, StepRunner


class Reference:
    """Trains the model in FP32, and gives a snapshot of each step. `doubts` says why it cannot be trusted, if so."""

    def __init__(self, runner: StepRunner, half_modes: HalfModeWatch | None = None) -> None:
        self.runner = runner
        self.ranges = RangeCollector()
        self.half_modes = half_modes
        # Whether the workload's batches came to an end.
        self.ran_out = False
        self._irreproducible: Signal | None = None
        self._choices: dict[int, Choices] = {}
        self._optimizer = runner.optimizer()
        # The step whose weights the model holds now, and where in `_file` those of each kept step begin.
        self._current_step: int | None = None
        self._kept_weights: dict[int, int] = {}
        self._file: IO[bytes] | None = None

    @property
    def is_fp32(self) -> bool:
        return self.runner.half_op_in_fp32 is None

    @property
    def is_reproducible(self) -> bool:
        return self._irreproducible is None

    def doubts(self) -> list[Signal]:
        """The signals for a run that was not wholly in FP32, or that did not repeat."""
        site = self.runner.half_op_in_fp32
        return [signal for signal in (site and Signal("half-in-fp32", site), self._irreproducible) if signal]

    def snapshots(self, again: bool = False) -> Iterator[StepSnapshot]:
        """Run each batch in FP32, yield its snapshot, and then take the optimizer's step.

        With `again`, batches that run out start over, under new random draws.
        """
        runner, step = self.runner, 0
        while True:
            first = step
            for batch in runner.batches():
                snapshot, self._current_step = self._snapshot(step, batch), step
                after = runner.save_state()
                gradients = [weight.grad for weight in runner.weights.values()] if self._optimizer else []
                yield snapshot
                after.restore()
                self._advance(snapshot, gradients)
                step += 1
            if step == 0:
                raise InputError("batches() gave no batch.")
            self.ran_out = True
            if not again or step == first:
                return

    def keep(self, snapshot: StepSnapshot) -> StepSnapshot:
        """Save the latest snapshot's weights to disk, so that `at` can return to it after the optimizer moves on."""
        if self._optimizer is not None and snapshot.step not in self._kept_weights:
            if self._file is None:
                # It has no name, so the system removes it however this process ends.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            self._kept_weights[snapshot.step] = self._file.seek(0, os.SEEK_END)
            # Torch's zip format must have a file to itself.
            weights = [weight.data for weight in self.runner.weights.values()]
            torch.save(weights, self._file, _use_new_zipfile_serialization=False)
        return snapshot

    @contextlib.contextmanager
    def at(self, snapshot: StepSnapshot) -> Iterator[None]:
        """Give the model the weights that it had at this snapshot."""
        self.runner.workload.go_to(snapshot.batch)
        if self._file is None or snapshot.step not in self._kept_weights or snapshot.step == self._current_step:
            yield
            return
        self._file.seek(self._kept_weights[snapshot.step])
        with swapped(list(self.runner.weights.values()), torch.load(self._file, weights_only=True)):
            yield

    def rerun(self, snapshot: StepSnapshot) -> Choices:
        """Run the step again to check that it repeats, and give the discrete choices that it makes."""
        if snapshot.step not in self._choices and snapshot.finite:
            recorder = ChoiceRecorder(self.runner.tracker)
            with self.runner.step(snapshot, recorder=recorder) as step, user_code("loss()"):
                step.run()
            self._choices[snapshot.step] = recorder.choices
            self._check_repeat(snapshot)
        return self._choices.get(snapshot.step, {})

    def _check_repeat(self, snapshot: StepSnapshot) -> None:
        errors = self.runner.errors_from(snapshot)
        error = max(errors.whole_error() or 0.0, errors.worst_output_error()) if errors else math.inf
        if error > RERUN_TOLERANCE and self._irreproducible is None:
            self._irreproducible = Signal("irreproducible", Site(module=""), {"error": error}, step=snapshot.step)

    def _snapshot(self, number: int, batch: Any) -> StepSnapshot:
        runner = self.runner
        runner.workload.go_to(batch)
        snapshot = StepSnapshot(number, batch, runner.save_state())
        try:
            loss = self._run(snapshot)
        except UserCodeError as error:
            loss = self._run_another_way(snapshot, error)
        gradients = sketch.of_gradients(runner.weights)
        if not gradients and number == 0 and runner.has_gradients:
            raise InputError("loss() gives no gradient to any parameter of the model.")
        self.ranges.add_weight_gradients(runner.tracker.names)
        self.ranges.flush()
        snapshot.loss, snapshot.finite = float(loss), bool(loss.isfinite()) and sketch.are_finite(gradients)
        snapshot.gradients, snapshot.outputs = gradients, runner.outputs()
        snapshot.non_finite_buffers = runner.non_finite_buffers()
        return snapshot

    def _run(self, snapshot: StepSnapshot) -> Tensor:
        self.ranges.discard_step()
        with self.runner.step(snapshot, listeners=[self.ranges.on_output]) as step, user_code("loss()"):
            return step.run()

    def _run_another_way(self, snapshot: StepSnapshot, failure: UserCodeError) -> Tensor:
        """Try each Fp32Method on a step that raised. If none works, raise the error as the user's or as ours."""
        runner, first_method = self.runner, self.runner.fp32_method
        for runner.fp32_method in list(Fp32Method)[list(Fp32Method).index(first_method) :]:
            with contextlib.suppress(UserCodeError):
                loss = self._run(snapshot)
                if runner.fp32_method is not first_method:
                    return loss
                # It raised once and not again, which nothing of ours would cause.
                break
        else:
            if (error := runner.error_when_unwatched(snapshot, None)) is None:
                raise InternalError(failure.__cause__ or failure) from failure.__cause__
            with user_code("loss()"):
                raise error
        raise failure

    def _advance(self, snapshot: StepSnapshot, gradients: list[Tensor | None]) -> None:
        """Step the workload's optimizer, if it has one, with FP32's gradients."""
        if self._optimizer is None or not snapshot.finite:
            return
        self._current_step = None
        for weight, gradient in zip(self.runner.weights.values(), gradients, strict=True):
            weight.grad = gradient
        watching = (
            self.half_modes.stepping(self._optimizer, snapshot.step) if self.half_modes else contextlib.nullcontext()
        )
        with watching, user_code("The optimizer"):
            self._optimizer.step()
