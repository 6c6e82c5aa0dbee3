"""Runs a model's steps from their snapshots, in FP32 or under a precision map."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fp16doctor.analysis.errors_from_fp32 import GradientErrors, against_spread
from fp16doctor.analysis.thresholds import FEW_VALUES, MASK_MAGNITUDE
from fp16doctor.errors import InputError, reraise_if_not_numerical, user_code
from fp16doctor.formats import HALF
from fp16doctor.identity import IdentitySet
from fp16doctor.loop.points import autocast_left_off
from fp16doctor.recording import outputs, sketch
from fp16doctor.recording.buffers import non_finite_buffers
from fp16doctor.recording.choices import ChoiceReplayer
from fp16doctor.recording.fp32_guard import Fp32Guard
from fp16doctor.recording.ops import OpRecorder
from fp16doctor.recording.outputs import OutputSampler, OutputSamples
from fp16doctor.recording.state import ModelState
from fp16doctor.recording.tracker import Listener, ModuleTracker
from fp16doctor.records.facts import LOSS_VALUE, BufferName
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Generation, Site
from fp16doctor.records.resolution import modules_in_fp32
from fp16doctor.replay.batches import fresh, on_device
from fp16doctor.replay.step import Region, Step, StepSnapshot
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.half_optimizer import prepared
from fp16doctor.runtime.names import first_names, named_modules_for, names_for, trainable_weights
from fp16doctor.runtime.swaps import casting_frozen_layers, widening_layers
from fp16doctor.torch_support.full_precision import without_tf32
from fp16doctor.torch_support.tensors import HALF_DTYPES, is_plain
from fp16doctor.workload.workload import Workload


@dataclass(frozen=True)
class Settings:
    """What every command that runs a model is told: how many batches, the seed, where, and the 16-bit format."""

    steps: int = 8
    seed: int = 0
    device: str | None = None
    dtype: str = "fp16"

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"steps is {self.steps}, but must be at least 1.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"seed is {self.seed}, but must be from 0 to {2**32 - 1}.")


class Fp32Method(enum.Enum):
    """How a step is run when FP32 is asked for. Each is tried only if the one before it raised."""

    # Autocast stays off, casts to half precision do nothing, and half-precision weights are widened.
    ENFORCED = enum.auto()
    # For code that counts on its own casts, as by reading their bits.
    AS_WRITTEN = enum.auto()
    # For code that runs under autocast only.
    UNDER_AUTOCAST = enum.auto()


class StepRunner:
    """Holds a workload's model, and runs its steps in FP32 or under a precision map. `open_runner` makes one."""

    has_gradients = True

    def __init__(
        self, workload: Workload, model: nn.Module, device: torch.device, origin: ModelState | None = None
    ) -> None:
        """`origin` is what a borrowed model will be put back to."""
        self.workload, self.model, self.device, self._origin = workload, model, device, origin
        self.weights = trainable_weights(model) if self.has_gradients else {}
        self.weights |= {f"(weight {at} outside the model)": one for at, one in enumerate(workload.loose_weights)}
        # The dtype that each of these weights had, before it was widened.
        self.trainable_in_half: dict[str, torch.dtype] = {}
        # The positions of a batch's tensors that the step needs on the CPU, such as a packed sequence's lengths.
        self.left_on_cpu: frozenset[int] = frozenset()
        self.tracker = ModuleTracker(first_names(names_for(model)))
        self.fp32_method = Fp32Method.ENFORCED
        # The first op that gave half precision in a run that was meant to be FP32.
        self.half_op_in_fp32: Site | None = None
        self.has_products = False
        # Ops that give an infinity on purpose, as T5's log of a distance of zero does.
        self.non_finite_in_fp32: set[Site] = set()
        # Parameters that the step itself writes to, such as a codebook, and where it does.
        self.self_updating: dict[Tensor, Site] = {}
        # Whether FP16 runs stand for the user's own plain code, and not for `apply` with an empty map.
        self.is_plain = False
        self._outputs = OutputSampler(self.tracker)

    def save_state(self) -> ModelState:
        return ModelState(self.model, self.self_updating)

    def non_finite_buffers(self) -> list[BufferName]:
        return non_finite_buffers(self.tracker.names, self.self_updating)

    def batches(self, placed: bool = True, **options: int) -> Iterator[Any]:
        """The workload's batches, on the model's device unless `placed` is false."""
        with user_code("batches()"):
            given = self.workload.batches(**options)
        if isinstance(given, (Tensor, dict, str)) or (
            not hasattr(given, "__iter__") and not hasattr(given, "__getitem__")
        ):
            raise InputError(f"batches() must yield batches, or return a list of them, not {type(given).__name__}.")
        with user_code("batches()"):
            for batch in given:
                yield on_device(batch, self.device, self.left_on_cpu) if placed else batch

    def endless_batches(self, **options: int) -> Iterator[Any]:
        """The workload's batches, started over whenever they run out."""
        while True:
            count = 0
            for count, batch in enumerate(self.batches(True, **options), start=1):  # noqa: B007 (read below)
                yield batch
            if not count:
                raise InputError("batches() gave no batch.")

    def fp32_modules(self, precision_map: PrecisionMap) -> IdentitySet[nn.Module]:
        return modules_in_fp32(precision_map.modules, named_modules_for(self.model, precision_map))

    def optimizer(self) -> torch.optim.Optimizer | None:
        """A new optimizer from the workload's `build_optimizer`, or None if it has none."""
        if self.workload.build_optimizer is None or not self.has_gradients:
            return None
        with user_code("build_optimizer()"):
            optimizer = self.workload.build_optimizer(self.model)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"build_optimizer() must return one optimizer, not {type(optimizer).__name__}.")
        return optimizer

    def loss(self, batch: Any) -> Tensor:
        """The workload's loss on this batch, checked to be a scalar with a gradient."""
        loss = self.workload.loss(self.model, batch)
        if not isinstance(loss, Tensor):
            raise InputError(f"loss() must return a scalar tensor, not {type(loss).__name__}.")
        if loss.numel() != 1:
            raise InputError(f"loss() must return a scalar, not shape {tuple(loss.shape)}. Reduce it, as with .mean().")
        if not loss.requires_grad:
            raise InputError("loss() returned a tensor with no gradient. Is it detached, or under no_grad?")
        self._outputs.samples[LOSS_VALUE] = outputs.sample_of(loss)
        return loss

    @contextlib.contextmanager
    def step(
        self,
        snapshot: StepSnapshot,
        precision_map: PrecisionMap | None = None,
        recorder: OpRecorder | None = None,
        listeners: Sequence[Listener] = (),
    ) -> Iterator[Step]:
        """The snapshot's step, ready to run under the map, or in FP32 if there is none."""
        loss, recorders = self._rewind(snapshot, precision_map), [] if recorder is None else [recorder]
        if snapshot.script is not None:
            recorders.append(ChoiceReplayer(self.tracker, snapshot.script))
        self._outputs = OutputSampler(self.tracker, needs_grad=self.has_gradients)
        listeners = [*listeners, self._outputs.on_output]
        if precision_map is None:
            with self.in_fp32(snapshot.state) as (region, guard):
                yield Step(loss, region, self.tracker, [*recorders, guard], listeners)
        else:
            with self._enforcing(precision_map) as enforcement, self._without_copies():
                yield Step(loss, enforcement.context, self.tracker, recorders, listeners)

    def generation_from(self, snapshot: StepSnapshot) -> Generation | None:
        """How the latest step's generated tokens compare with FP32's, if it generated any."""
        return None

    def outputs(self) -> OutputSamples:
        """Samples of the latest step's loss and outputs. Tiny outputs are left out: they may be near 0 by chance."""
        samples = self._outputs.samples.items()
        return {name: sample for name, sample in samples if len(sample.values) > FEW_VALUES or name == LOSS_VALUE}

    def errors_from(self, snapshot: StepSnapshot, scale: float = 1.0) -> GradientErrors | None:
        """How far the latest step's gradients and outputs are from FP32's. None if a gradient is non-finite."""
        gradients = sketch.of_gradients(self.weights, scale)
        if not sketch.are_finite(gradients):
            return None
        of_outputs = against_spread(outputs.compare(self.outputs(), snapshot.outputs, -MASK_MAGNITUDE))
        return GradientErrors(sketch.compare(gradients, snapshot.gradients) | of_outputs)

    def error_when_unwatched(
        self, snapshot: StepSnapshot, precision_map: PrecisionMap | None, scale: float = 1.0
    ) -> BaseException | None:
        """What the step raises with no hook or recorder of ours, which shows whose fault an exception is."""
        loss = self._rewind(snapshot, precision_map)
        # This recorder records nothing. It keeps NaN from tripping a device assert.
        guards = [OpRecorder(self.tracker, equal_draws=False)] if self.device.type == "cuda" else []
        with self._enforcing(precision_map) if precision_map else contextlib.nullcontext() as enforcement:
            try:
                Step(loss, enforcement.context if enforcement else contextlib.nullcontext, None, guards).run(scale)
            except Exception as error:
                reraise_if_not_numerical(error)
                return error
        return None

    @contextlib.contextmanager
    def in_fp32(self, state: ModelState | None = None) -> Iterator[tuple[Region, Fp32Guard]]:
        """The region and the guard for an FP32 run. `state` is given the old values of any weight that it changes."""

        def remember(weight: Tensor, site: Site, values: Tensor | None = None) -> None:
            if self._origin is not None:
                self._origin.keep(weight, weight if values is None else values)
            if state is not None:
                self.self_updating.setdefault(weight, site)
                state.keep(weight, weight if values is None else values)

        enforced = self.fp32_method is Fp32Method.ENFORCED
        guard = Fp32Guard(self.tracker, enforced, self.model.parameters(), remember)
        region: Region = contextlib.nullcontext
        if self.fp32_method is Fp32Method.UNDER_AUTOCAST:
            region = functools.partial(torch.autocast, self.device.type, HALF.dtype)
        before = [(weight, weight.data) for weight in self.model.parameters() if is_plain(weight)]
        with contextlib.ExitStack() as undo:
            undo.enter_context(without_tf32(self.device))
            if enforced:
                undo.enter_context(autocast_left_off())
            if enforced and any(values.dtype in HALF_DTYPES for _, values in before):
                undo.enter_context(widening_layers())
            yield region, guard
        # An assignment to `.data` is no op, so the guard cannot see it.
        for weight, values in before:
            if weight.data_ptr() != values.data_ptr() and weight.is_floating_point():
                remember(weight, Site(module=""), values)
        self.has_products |= guard.saw_product
        self.half_op_in_fp32 = self.half_op_in_fp32 or next(iter(guard.half_sites), None)

    @contextlib.contextmanager
    def training(self, precision_map: PrecisionMap | None, rate: float) -> Iterator[tuple[Region, Optimizer]]:
        """The region for the loss, and the optimizer to step: the user's, or else AdamW at `rate`."""
        optimizer = self.optimizer() or torch.optim.AdamW(self.weights.values(), rate)
        if precision_map is None:
            yield contextlib.nullcontext, optimizer
            return
        with self._enforcing(precision_map) as enforcement:
            yield enforcement.context, prepared(optimizer, enforcement.weights, precision_map.mode)

    @contextlib.contextmanager
    def _enforcing(self, precision_map: PrecisionMap) -> Iterator[Enforcement]:
        enforcement = Enforcement(self.model, precision_map, is_trial=True)
        try:
            yield enforcement
        finally:
            enforcement.remove()

    def _without_copies(self) -> contextlib.AbstractContextManager[None]:
        """Cast frozen layers of the other 16-bit format one call at a time, so that autocast caches no copy."""
        in_other_format = {weight.dtype for weight in self.model.parameters()} & set(HALF_DTYPES) - {HALF.dtype}
        return casting_frozen_layers(HALF.dtype) if in_other_format else contextlib.nullcontext()

    def _rewind(self, snapshot: StepSnapshot, precision_map: PrecisionMap | None) -> Callable[[], Tensor]:
        """Put the model back to the start of the step. Gives the step's loss function."""
        snapshot.state.restore()
        self.model.zero_grad(set_to_none=True)
        for weight in self.workload.loose_weights:
            weight.grad = None
        torch.clear_autocast_cache()
        return functools.partial(self.loss, fresh(snapshot.batch))
