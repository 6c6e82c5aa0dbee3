"""Runs one batch in FP16, and finds the loss scales at which it is finite."""

from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fp16doctor.analysis.errors_from_fp32 import GradientErrors
from fp16doctor.analysis.loss_scale import HIGHEST_SCALE, LOWEST_SCALE
from fp16doctor.analysis.non_finite import poisoned_buffer
from fp16doctor.analysis.peaks import PeakTracker
from fp16doctor.errors import InternalError, reraise_if_not_numerical
from fp16doctor.formats import FP16, HALF, power_of_two_below
from fp16doctor.recording.peaks import PeakRecorder
from fp16doctor.records.facts import ChangedChoice
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Generation, Signal
from fp16doctor.replay.step import StepSnapshot
from fp16doctor.replay.step_runner import StepRunner
from fp16doctor.torch_support.trees import tensors_in

# Each try costs a run, so backing off divides the scale by 8, 32, 128 and so on, and not by 2.
_FIRST_STRIDE, _STRIDE_GROWTH = 8.0, 4.0
# Half of FP16's range, which lifts a peak that had flushed and cannot overflow it.
_BLIND_LEAP = 2.0 ** (FP16.octaves // 2)


@dataclass
class HalfRun:
    """What one FP16 run of a step gave, at one loss scale."""

    scale: float
    sizes: PeakTracker = field(default_factory=PeakTracker)
    # The largest finite FP16 value of the backward pass.
    gradient_peak: float = 0.0
    # False if the forward pass raised or gave a non-finite loss.
    loss_finite: bool = False
    # Against FP32. None unless the gradients are finite.
    errors: GradientErrors | None = None
    exception: Exception | None = None
    poisoned: list[Signal] = field(default_factory=list)
    changed_choices: list[ChangedChoice] = field(default_factory=list)
    generation: Generation | None = None
    # The lowest scale seen to overflow on this batch.
    overflowed_at: float = 2 * HIGHEST_SCALE

    @property
    def ceiling(self) -> float:
        """The largest scale that would not overflow. Scaling by a power of two only shifts every value."""
        peak = self.gradient_peak
        reach = self.scale * HALF.largest / peak if peak else HIGHEST_SCALE
        return max(self.scale, power_of_two_below(min(reach, self.overflowed_at / 2, HIGHEST_SCALE)))


class HalfRunner:
    """Runs steps under one precision map, with the cheap recorder."""

    def __init__(self, runner: StepRunner, precision_map: PrecisionMap) -> None:
        self.runner, self.map = runner, precision_map
        self.returns_fp16: set[str] = set()
        self.saw_fp16 = False

    def run(self, snapshot: StepSnapshot, scale: float) -> HalfRun:
        """Run the step once at this loss scale. An exception of the step's own is returned, and not raised."""
        runner, recorder, run = self.runner, PeakRecorder(self.runner.tracker), HalfRun(scale)
        with runner.step(snapshot, self.map, recorder, [self._note_dtype]) as step:
            # Storing a buffer in FP16 may have overflowed it, which is reported as that.
            regardless = runner.non_finite_buffers() if self.map.half_weights else []
            try:
                loss = step.forward()
                non_finite = runner.non_finite_buffers()
                run.poisoned = poisoned_buffer(non_finite, regardless + snapshot.non_finite_buffers)
                run.loss_finite = bool(loss.isfinite())
                if run.loss_finite:
                    step.backward(loss, scale)
            except Exception as error:
                reraise_if_not_numerical(error)
                run.exception = error
            if run.loss_finite and run.exception is None:
                run.errors = runner.errors_from(snapshot, scale)
            run.generation = runner.generation_from(snapshot)
        readings, run.changed_choices = recorder.read(), step.changed_choices
        run.sizes, run.gradient_peak = PeakTracker(readings.forward), readings.gradient_peak
        self.saw_fp16 |= bool(readings.forward)
        # A model's own check for NaN may depend on random draws that only the recorder repeats.
        if run.exception and run.sizes.all_finite and not runner.error_when_unwatched(snapshot, self.map, scale):
            raise InternalError(run.exception) from run.exception
        return run

    def backing_off(self, snapshot: StepSnapshot, scale: float) -> HalfRun:
        """Lower the scale, in growing strides, until the gradients are finite."""
        run, stride = self.run(snapshot, scale), _FIRST_STRIDE
        lowest = LOWEST_SCALE if self.map.scales_loss else scale
        while run.loss_finite and run.exception is None and run.errors is None and run.scale > lowest:
            overflowed_at = run.scale
            run = self.run(snapshot, max(run.scale / stride, LOWEST_SCALE))
            run.overflowed_at, stride = overflowed_at, stride * _STRIDE_GROWTH
        return run

    def climbing(self, snapshot: StepSnapshot, run: HalfRun) -> HalfRun:
        """Run the batch again at the largest scale that it allows."""
        while self.map.scales_loss and run.ceiling > run.scale:
            # A peak that has itself half flushed says little of the room above it.
            blind = run.gradient_peak < HALF.smallest_normal
            higher = self.backing_off(snapshot, min(run.ceiling, run.scale * _BLIND_LEAP) if blind else run.ceiling)
            if higher.errors is None or higher.scale <= run.scale:
                run.overflowed_at = min(run.ceiling, higher.overflowed_at)
                break
            higher.overflowed_at = min(higher.overflowed_at, run.overflowed_at)
            run = higher
        return run

    def _note_dtype(self, name: str, module: nn.Module, output: Any) -> None:
        # An FP16 module called from FP32 code is seen before its result is widened.
        if any(tensor.dtype == HALF.dtype for tensor in tensors_in(output)):
            self.returns_fp16.add(name)
