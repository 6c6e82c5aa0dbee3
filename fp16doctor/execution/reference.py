"""The FP32 run, one snapshot a batch, which every FP16 run is measured against."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import torch

from fp16doctor.analysis.errors_from_fp32 import GradientErrors
from fp16doctor.errors import InputError, user_code
from fp16doctor.execution.half_storage import HalfModeWatch
from fp16doctor.execution.step_runner import StepRunner
from fp16doctor.formats import FP16
from fp16doctor.recording import sketch
from fp16doctor.recording.ranges import RangeCollector
from fp16doctor.recording.sketch import Sketches
from fp16doctor.recording.state import ModelState
from fp16doctor.records.facts import SquaredNorms
from fp16doctor.torch_support.tensors import has_values
from fp16doctor.torch_support.trees import tensors_in

# With more values than this, a parameter's sums do not all cancel by chance.
_SMALL = 16


@dataclass
class StepSnapshot:
    """All that is needed to run one step again, and what FP32 gave."""

    step: int
    batch: Any
    state: ModelState
    loss: float
    gradients: Sketches
    finite: bool
    floors: list[dict[str, SquaredNorms]] = field(default_factory=list)
    # On disk, if an optimizer has moved on from them.
    weights: IO[bytes] | None = None


class Reference:
    def __init__(self, runner: StepRunner, half_modes: HalfModeWatch | None = None) -> None:
        self.runner = runner
        self.ranges = RangeCollector()
        self.half_modes = half_modes
        self.ran_out = False
        self._optimizer = runner.optimizer()
        self._latest: StepSnapshot | None = None

    def snapshots(self, again: bool = False) -> Iterator[StepSnapshot]:
        """With `again`, batches that run out start over, under new random draws."""
        runner, step = self.runner, 0
        while True:
            first = step
            for batch in runner.batches():
                self._latest = snapshot = self._run(step, batch)
                after, gradients = ModelState(runner.model), self._held_gradients()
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
        """Call this on the latest snapshot, to come back to it later."""
        if self._optimizer is not None and snapshot.weights is None:
            snapshot.weights = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the snapshot)
            torch.save([weight.data for weight in self.runner.weights.values()], snapshot.weights)
        return snapshot

    @contextlib.contextmanager
    def at(self, snapshot: StepSnapshot) -> Iterator[None]:
        if snapshot.weights is None or snapshot is self._latest:
            yield
            return
        snapshot.weights.seek(0)
        with _swapped(list(self.runner.weights.values()), torch.load(snapshot.weights, weights_only=True)):
            yield

    def floor(self, snapshot: StepSnapshot, draws: int = 1) -> GradientErrors:
        """What the gradients do when each weight moves by one FP16 step, up or down: the worst of some draws."""
        while len(snapshot.floors) < draws:
            snapshot.floors.append(self._nudged_run(snapshot, seed=snapshot.step * 1000 + len(snapshot.floors)))
        drawn = [each for each in snapshot.floors[:draws] if each]
        return GradientErrors({name: max(each[name] for each in drawn) for name in snapshot.gradients if drawn})

    def _nudged_run(self, snapshot: StepSnapshot, seed: int) -> dict[str, SquaredNorms]:
        runner, generator = self.runner, torch.Generator(self.runner.device).manual_seed(seed)
        weights = [weight for weight in runner.model.parameters() if weight.is_floating_point()]
        nudged = [_nudged(weight.data, generator) for weight in weights]
        listener = functools.partial(_blur_gradients, generator)
        with _swapped(weights, nudged), runner.running(snapshot.state) as region, user_code("loss()"):
            runner.backward(runner.forward(snapshot.batch, region, None, listener), 1.0, None, listener)
            gradients = sketch.of_gradients(runner.weights)
        return sketch.compare(gradients, snapshot.gradients) if sketch.are_finite(gradients) else {}

    def _run(self, step: int, batch: Any) -> StepSnapshot:
        runner, state = self.runner, ModelState(self.runner.model)
        with runner.running(state) as region:
            if self.half_modes is not None:
                self.half_modes.before_forward()
            with user_code("loss()"):
                loss = runner.forward(batch, region, None, self.ranges.on_output)
                runner.backward(loss, 1.0, None, self.ranges.on_output)
        gradients = sketch.of_gradients(runner.weights)
        if not gradients and step == 0:
            raise InputError("loss() gives no gradient to any parameter of the model.")
        self.ranges.add_weight_gradients(runner.tracker.names)
        self.ranges.flush()
        if self.half_modes is not None:
            self.half_modes.after_forward(step)
        finite = bool(loss.isfinite()) and sketch.are_finite(gradients)
        compared = sketch.without_zero_biases(gradients, runner.weights) if finite and gradients else gradients
        return StepSnapshot(step, batch, state, float(loss.detach()), compared, finite)

    def _held_gradients(self) -> list[torch.Tensor | None]:
        return [weight.grad for weight in self.runner.weights.values()] if self._optimizer else []

    def _advance(self, snapshot: StepSnapshot, gradients: list[torch.Tensor | None]) -> None:
        self._latest = None if self._optimizer else self._latest
        if self._optimizer is None or not snapshot.finite:
            return
        for weight, gradient in zip(self.runner.weights.values(), gradients, strict=True):
            weight.grad = gradient
        watching = (
            self.half_modes.stepping(self._optimizer, snapshot.step) if self.half_modes else contextlib.nullcontext()
        )
        with watching, user_code("The optimizer"):
            self._optimizer.step()


def _nudged(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    factors = torch.empty_like(values).bernoulli_(0.5, generator=generator)
    return factors.mul_(2 * FP16.spacing).add_(1 - FP16.spacing).mul_(values)


def _blur_gradients(generator: torch.Generator, name: str, module: torch.nn.Module, output: Any) -> None:
    """A small parameter's gradient can be a sum that nearly cancels, which only the terms' own rounding disturbs."""

    def blurred(gradient: torch.Tensor | None) -> torch.Tensor | None:
        if gradient is None or not has_values(gradient) or gradient.device.type != generator.device.type:
            return gradient
        return gradient * torch.empty_like(gradient).uniform_(
            1 - FP16.spacing / 2, 1 + FP16.spacing / 2, generator=generator
        )

    weights = list(module.parameters(recurse=False))
    if weights and min(weight.numel() for weight in weights) <= _SMALL:
        for tensor in tensors_in(output):
            if tensor.grad_fn is not None:
                tensor.register_hook(blurred)


@contextlib.contextmanager
def _swapped(weights: list[torch.nn.Parameter], values: list[torch.Tensor]) -> Iterator[None]:
    originals = [weight.data for weight in weights]
    try:
        for weight, value in zip(weights, values, strict=True):
            weight.data = value
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.data = original
