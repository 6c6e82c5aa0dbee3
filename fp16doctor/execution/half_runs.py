"""One batch in FP16, at whatever loss scale it takes."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from fp16doctor.analysis.loss_scale import HIGHEST_SCALE, LOWEST_SCALE
from fp16doctor.analysis.peaks import PeakTracker
from fp16doctor.execution import tracing
from fp16doctor.execution.reference import StepSnapshot
from fp16doctor.execution.step_runner import StepRunner
from fp16doctor.formats import FP16, power_of_two_below
from fp16doctor.recording import sketch
from fp16doctor.recording.peaks import PeakRecorder
from fp16doctor.records.facts import SquaredNorms
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Signal
from fp16doctor.torch_support.trees import tensors_in


@dataclass
class HalfRun:
    scale: float
    sizes: PeakTracker
    gradient_peak: float
    # False if the forward pass raised or gave a non-finite loss.
    loss_finite: bool = False
    # None unless the gradients are finite.
    squares: dict[str, SquaredNorms] | None = None
    raised: bool = False
    poisoned: list[Signal] = field(default_factory=list)
    # The lowest scale seen to overflow on this batch.
    overflowed_at: float = 2 * HIGHEST_SCALE

    @property
    def ceiling(self) -> float:
        """The largest scale that would not overflow. Scaling by a power of two only shifts every value."""
        peak = self.gradient_peak
        reach = self.scale * FP16.largest / peak if peak else HIGHEST_SCALE
        return max(self.scale, power_of_two_below(min(reach, self.overflowed_at / 2, HIGHEST_SCALE)))


class HalfRunner:
    def __init__(self, runner: StepRunner, precision_map: PrecisionMap) -> None:
        self.runner, self.map = runner, precision_map
        self.returns_fp16: set[str] = set()

    def run(self, snapshot: StepSnapshot, scale: float) -> HalfRun:
        runner, recorder = self.runner, PeakRecorder(self.runner.tracker)
        loss_finite, raised, squares, poisoned = False, False, None, []
        with runner.running(snapshot.state, self.map) as region:
            try:
                loss = runner.forward(snapshot.batch, region, recorder, self._note_dtype)
                loss_finite = bool(loss.isfinite())
                if loss_finite:
                    runner.backward(loss, scale, recorder)
            except Exception as error:
                tracing.reraise_unless_the_steps(error)
                raised = True
            gradients = sketch.of_gradients(runner.weights, scale)
            if loss_finite and not raised and sketch.are_finite(gradients):
                squares = sketch.compare(gradients, snapshot.gradients)
            else:
                poisoned = tracing.poisoned_buffers(runner.tracker.names)
        readings = recorder.read()
        return HalfRun(
            scale, PeakTracker(readings.forward), readings.gradient_peak, loss_finite, squares, raised, poisoned
        )

    def backing_off(self, snapshot: StepSnapshot, scale: float) -> HalfRun:
        """Lower the scale, in growing strides, until the gradients are finite."""
        run, stride = self.run(snapshot, scale), 8.0
        while run.loss_finite and not run.raised and run.squares is None and run.scale > LOWEST_SCALE:
            overflowed_at = run.scale
            run = self.run(snapshot, max(run.scale / stride, LOWEST_SCALE))
            run.overflowed_at, stride = overflowed_at, stride * 4
        return run

    def climbing(self, snapshot: StepSnapshot, run: HalfRun) -> HalfRun:
        """The same batch at the largest scale that it allows."""
        while run.ceiling > run.scale:
            # A peak that has itself half flushed says little of the room above it.
            blind = run.gradient_peak < FP16.smallest_normal
            higher = self.backing_off(snapshot, min(run.ceiling, run.scale * 2.0**20) if blind else run.ceiling)
            if higher.squares is None or higher.scale <= run.scale:
                run.overflowed_at = min(run.ceiling, higher.overflowed_at)
                break
            higher.overflowed_at = min(higher.overflowed_at, run.overflowed_at)
            run = higher
        return run

    def _note_dtype(self, name: str, module: nn.Module, output: Any) -> None:
        # An FP16 module called from FP32 code is seen before its result is widened.
        if any(tensor.dtype == torch.float16 for tensor in tensors_in(output)):
            self.returns_fp16.add(name)
