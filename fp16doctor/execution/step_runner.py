"""The model under study: built, placed, stepped, and left as it was found."""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fp16doctor.analysis.errors_from_fp32 import GradientErrors
from fp16doctor.analysis.thresholds import FEW_VALUES, MASK_MAGNITUDE
from fp16doctor.emulation.switch import cuda_numerics
from fp16doctor.errors import InputError, reraise_unless_the_steps, user_code
from fp16doctor.execution.batches import fresh, on_device
from fp16doctor.execution.step import Region, Step, StepSnapshot
from fp16doctor.formats import FP16
from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.recording import outputs, sketch
from fp16doctor.recording.buffers import non_finite_buffers
from fp16doctor.recording.choices import ChoiceReplayer
from fp16doctor.recording.fp32_guard import Fp32Guard
from fp16doctor.recording.ops import OpRecorder, eager
from fp16doctor.recording.outputs import OutputSampler, OutputSamples
from fp16doctor.recording.state import ModelState
from fp16doctor.recording.tracker import Listener, ModuleTracker
from fp16doctor.records.facts import BufferName
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Site
from fp16doctor.records.resolution import modules_in_fp32
from fp16doctor.runtime import roles
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.half_optimizer import prepared
from fp16doctor.runtime.names import names_for
from fp16doctor.torch_support import private
from fp16doctor.torch_support.full_precision import autocast_left_off, outside_autocast, without_tf32
from fp16doctor.torch_support.random_draws import RandomState, one_attention_kernel, seed_everything
from fp16doctor.torch_support.tensors import is_plain
from fp16doctor.workload.workload import Workload


@dataclass(frozen=True)
class Settings:
    """What every command that runs a model is told: how many batches, the seed, and where."""

    steps: int = 8
    seed: int = 0
    device: str | None = None

    def __post_init__(self) -> None:
        if self.steps < 1:
            raise InputError(f"steps is {self.steps}, but must be at least 1.")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"seed is {self.seed}, but must be from 0 to {2**32 - 1}.")


def choose_device(name: str | None) -> torch.device:
    name = (name or ("cuda" if torch.cuda.is_available() else "cpu")).lower()
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdecimal():
        raise InputError(f"The device is {name!r}, but must be cpu, cuda or cuda:N.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"There is no device {name!r} here. On cpu, CUDA's numerics are emulated.")
    return torch.device(name)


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

    def __init__(self, workload: Workload, model: nn.Module, device: torch.device) -> None:
        self.workload, self.model, self.device = workload, model, device
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.tracker = ModuleTracker(IdentityDict((module, name) for name, module in model.named_modules()))
        self.fp32_method = Fp32Method.ENFORCED
        # The first op that gave half precision in a run that was meant to be FP32.
        self.half_op_in_fp32: Site | None = None
        self.has_products = False
        # Ops that give an infinity on purpose, as T5's log of a distance of zero does.
        self.non_finite_in_fp32: set[Site] = set()
        # Parameters that the step itself writes to, such as a codebook, and where it does.
        self.self_updating: dict[Tensor, Site] = {}
        self._outputs = OutputSampler(self.tracker)

    def save_state(self) -> ModelState:
        return ModelState(self.model, self.self_updating)

    def non_finite_buffers(self) -> list[BufferName]:
        return non_finite_buffers(self.tracker.names, self.self_updating)

    def batches(self, **options: int) -> Iterator[Any]:
        with user_code("batches()"):
            given = self.workload.batches(**options)
        if isinstance(given, (Tensor, dict, str)) or (
            not hasattr(given, "__iter__") and not hasattr(given, "__getitem__")
        ):
            raise InputError(f"batches() must yield batches, or return a list of them, not {type(given).__name__}.")
        with user_code("batches()"):
            for batch in given:
                yield on_device(batch, self.device)

    def endless_batches(self, **options: int) -> Iterator[Any]:
        while True:
            count = 0
            for count, batch in enumerate(self.batches(**options), start=1):  # noqa: B007 (read below)
                yield batch
            if not count:
                raise InputError("batches() gave no batch.")

    def fp32_modules(self, precision_map: PrecisionMap) -> IdentitySet[nn.Module]:
        return modules_in_fp32(precision_map.modules, names_for(self.model, precision_map.modules))

    def optimizer(self) -> torch.optim.Optimizer | None:
        if self.workload.build_optimizer is None:
            return None
        with user_code("build_optimizer()"):
            optimizer = self.workload.build_optimizer(self.model)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"build_optimizer() must return one optimizer, not {type(optimizer).__name__}.")
        return optimizer

    def loss(self, batch: Any) -> Tensor:
        loss = self.workload.loss(self.model, batch)
        if not isinstance(loss, Tensor):
            raise InputError(f"loss() must return a scalar tensor, not {type(loss).__name__}.")
        if loss.numel() != 1:
            raise InputError(f"loss() must return a scalar, not shape {tuple(loss.shape)}. Reduce it, as with .mean().")
        if not loss.requires_grad:
            raise InputError("loss() returned a tensor with no gradient. Is it detached, or under no_grad?")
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
        loss, recorders = self._rewind(snapshot), [] if recorder is None else [recorder]
        if snapshot.script is not None:
            recorders.append(ChoiceReplayer(self.tracker, snapshot.script))
        self._outputs = OutputSampler(self.tracker)
        listeners = [*listeners, self._outputs.on_output]
        if precision_map is None:
            with self.in_fp32(snapshot.state) as (region, guard):
                yield Step(loss, region, self.tracker, [*recorders, guard], listeners)
        else:
            with self._enforcing(precision_map) as enforcement:
                yield Step(loss, enforcement.context, self.tracker, recorders, listeners)

    def outputs(self) -> OutputSamples:
        """Of the latest step. A few values, such as a loss, can be near zero by chance, and are left out."""
        return {name: sample for name, sample in self._outputs.samples.items() if len(sample.values) > FEW_VALUES}

    def errors_from(self, snapshot: StepSnapshot, scale: float = 1.0) -> GradientErrors | None:
        """How far the latest step's gradients and outputs are from FP32's. None if a gradient is non-finite."""
        gradients = sketch.of_gradients(self.weights, scale)
        if not sketch.are_finite(gradients):
            return None
        of_outputs = outputs.compare(self.outputs(), snapshot.outputs, -MASK_MAGNITUDE)
        return GradientErrors(sketch.compare(gradients, snapshot.gradients) | of_outputs)

    def error_when_unwatched(
        self, snapshot: StepSnapshot, precision_map: PrecisionMap | None, scale: float = 1.0
    ) -> BaseException | None:
        """What the step raises with no hook or recorder of ours, which shows whose fault an exception is."""
        loss = self._rewind(snapshot)
        with self._enforcing(precision_map) if precision_map else contextlib.nullcontext() as enforcement:
            try:
                Step(loss, enforcement.context if enforcement else contextlib.nullcontext).run(scale)
            except Exception as error:
                reraise_unless_the_steps(error)
                return error
        return None

    @contextlib.contextmanager
    def in_fp32(self, state: ModelState | None = None) -> Iterator[tuple[Region, Fp32Guard]]:
        """The region and the guard for an FP32 run. `state` is given the old values of any weight that it changes."""

        def remember(weight: Tensor, site: Site, values: Tensor | None = None) -> None:
            if state is not None:
                self.self_updating.setdefault(weight, site)
                state.keep(weight, weight if values is None else values)

        enforced = self.fp32_method is Fp32Method.ENFORCED
        guard = Fp32Guard(self.tracker, enforced, self.model.parameters(), remember)
        region: Region = contextlib.nullcontext
        if self.fp32_method is Fp32Method.UNDER_AUTOCAST:
            region = functools.partial(torch.autocast, self.device.type, FP16.dtype)
        before = [(weight, weight.data) for weight in self.model.parameters() if is_plain(weight)]
        with without_tf32(self.device), autocast_left_off() if enforced else contextlib.nullcontext():
            yield region, guard
        # An assignment to `.data` is no op, so the guard cannot see it.
        for weight, values in before:
            if weight.data_ptr() != values.data_ptr():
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
        enforcement = Enforcement(self.model, precision_map)
        try:
            yield enforcement
        finally:
            enforcement.remove()

    def _rewind(self, snapshot: StepSnapshot) -> Callable[[], Tensor]:
        """Put the model back to the start of the step. Gives the step's loss function."""
        snapshot.state.restore()
        self.model.zero_grad(set_to_none=True)
        torch.clear_autocast_cache()
        return functools.partial(self.loss, fresh(snapshot.batch))


@contextlib.contextmanager
def open_runner(workload: Workload, settings: Settings, emulate: bool = True) -> Iterator[StepRunner]:
    """Build the model and put it on the device. Without `emulate`, kernels are left alone so that they can be timed."""
    device = choose_device(workload.device or settings.device)
    if settings.device is not None and choose_device(settings.device).type != device.type:
        raise InputError(f"The loop keeps its model on {device}, so its steps cannot run on {settings.device}.")
    with contextlib.ExitStack() as undo:
        undo.enter_context(workload.surroundings())
        undo.callback(RandomState().restore)
        seed_everything(settings.seed)
        undo.enter_context(outside_autocast())
        if emulate:
            undo.enter_context(cuda_numerics(device.type))
        model = _build(workload)
        if workload.borrowed:
            undo.enter_context(_put_back(model))
        if not model.training:
            model.train()
        model.to(device)
        undo.enter_context(torch.enable_grad())
        if emulate:
            for context in (one_attention_kernel(device), eager()):
                undo.enter_context(context)
        yield _initialised(StepRunner(workload, model, device))


def _build(workload: Workload) -> nn.Module:
    with user_code("build_model()"):
        model = workload.build_model()
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be an nn.Module, not {type(model).__name__}. Several go in one ModuleDict.")
    # It runs eagerly here, and the map should have the bare model's names.
    if (original := private.compiled_original(model)) is not None:
        model = original
    if any(roles.role_of(module) for module in model.modules()):
        raise InputError(
            "A precision map is in force on this model. Call precision.remove(), and pass the map instead."
        )
    trained = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    if not trained:
        raise InputError("The model has no trainable parameter, so the loss has no gradient.")
    for name, weight in trained:
        if weight.dtype in (torch.float16, torch.bfloat16):
            raise InputError(f"The model must be in FP32, but {name} is {weight.dtype}. Call .float() on it.")
    return model


def _initialised(runner: StepRunner) -> StepRunner:
    """Lazy layers get their weights on the first call."""
    if any(isinstance(weight, nn.UninitializedParameter) for weight in runner.model.parameters()):
        for batch in runner.batches():
            with user_code("loss()"):
                runner.loss(fresh(batch))
            break
    return runner


@contextlib.contextmanager
def _put_back(model: nn.Module) -> Iterator[None]:
    if any(nn.parameter.is_lazy(tensor) for tensor in (*model.parameters(), *model.buffers())):
        raise InputError("The model has lazy layers with no weights yet. Call it once first.")
    state = ModelState(model)
    weights = [
        (weight, weight.data, weight.detach().to("cpu", copy=True), weight.grad) for weight in model.parameters()
    ]
    model.zero_grad(set_to_none=True)
    try:
        yield
    finally:
        for weight, storage, values, gradient in weights:
            weight.grad, weight.data = None, storage.copy_(values)
            weight.grad = gradient
        state.restore()
