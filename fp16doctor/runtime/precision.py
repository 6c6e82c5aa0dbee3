"""`apply`, and the object that a training loop holds."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from fp16doctor.emulation.switch import cuda_numerics, is_emulating
from fp16doctor.errors import InputError
from fp16doctor.formats import FORMATS
from fp16doctor.records.files import StrPath
from fp16doctor.records.map_file import as_map
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.tuning import Tuning
from fp16doctor.runtime import anchor, resuming, roles
from fp16doctor.runtime.catch.catcher import Catcher
from fp16doctor.runtime.catch.progress import Progress
from fp16doctor.runtime.catch.promotion import Promotion
from fp16doctor.runtime.catch.replay import is_replaying
from fp16doctor.runtime.catch.responder import Policy
from fp16doctor.runtime.catch.watcher import StepWatcher
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.half_optimizer import prepared
from fp16doctor.runtime.hardware import main_device, slow_fp16_reason
from fp16doctor.runtime.names import named_modules_for, names_for
from fp16doctor.runtime.off_switch import is_switched_off
from fp16doctor.runtime.rescale_entries import factors_by_module
from fp16doctor.runtime.scaler import Scaler, Stateful
from fp16doctor.runtime.trainer_autocast import has_accelerates_autocast, remove_accelerates_autocast
from fp16doctor.torch_support.wrappers import without_wrappers

MapSource = PrecisionMap | Tuning | dict[str, Any] | StrPath | None
CatchOption = bool | Literal["warn", "raise"]

STATE_SCHEMA = 1
_HALVED_MODEL = (
    "The model's trainable weights are FP16, and this map is for FP32 weights under autocast. To generate or evaluate, "
    "use a map from `tune --mode inference`. To train, use one from `tune --mode master`, or load the weights in FP32."
)


def apply(
    model: nn.Module,
    precision_map: MapSource = None,
    *,
    catch: CatchOption = False,
    on_promote: Callable[[Promotion], None] | None = None,
    patience: int = 10,
    emulate_cuda: bool = False,
) -> "Precision":
    """Enforce a precision map on `model`, in place of any applied before.

    Args:
        model: The model to train, or under a map for inference, to run.
        precision_map: A map, its file, or a result of `tune`. With none, everything runs under plain autocast.
        catch: True moves a part that fails in FP16 to FP32, "warn" only logs it, and "raise" stops at the first.
        on_promote: Called with each Promotion that catch makes.
        patience: After this many bad steps in a row that nothing cures, catch raises TrainingFault.
        emulate_cuda: Give this process's CPU the FP16 numerics of CUDA, until `remove()`.

    Returns:
        The `autocast()` and `scaler` for the training loop.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"apply() takes a torch.nn.Module, not {type(model).__name__}.")
    if catch not in (True, False, "warn", "raise"):
        raise InputError(f'catch is {catch!r}, but must be True, False, "warn" or "raise".')
    if patience < 1:
        raise InputError(f"patience is {patience}, but must be at least 1.")
    wanted = PrecisionMap() if precision_map is None else as_map(precision_map)
    # A map that does not fit must leave the earlier one in force.
    factors_by_module(wanted.rescale, named_modules_for(model, wanted))
    _warn_of_misuse(model, wanted, catch)
    if (earlier := anchor.of(without_wrappers(model))) is not None:
        earlier.precision.remove()
    policy = Policy("promote" if catch is True else str(catch), patience, on_promote) if catch else None
    return Precision(model, None if precision_map is None else wanted, policy, emulate_cuda)


def _warn_of_misuse(model: nn.Module, wanted: PrecisionMap, catch: CatchOption) -> None:
    if catch and not wanted.scales_loss:
        warnings.warn("catch works through the scaler, and does nothing in bfloat16 or in inference.", stacklevel=3)
    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    if wanted.mode == "autocast" and wanted.scales_loss and any(weight.dtype == torch.float16 for weight in trainable):
        warnings.warn(_HALVED_MODEL, stacklevel=3)


class Precision:
    """A precision map in force on a model. `fp16doctor.apply` makes one."""

    def __init__(
        self, model: nn.Module | None, given: PrecisionMap | None, policy: Policy | None, emulate: bool
    ) -> None:
        precision_map = given or PrecisionMap()
        device = main_device(() if model is None else model.parameters())
        self._given, self._policy = precision_map, policy if precision_map.scales_loss else None
        self._enforcement: Enforcement | None = None
        self._catcher: Catcher | None = None
        self._progress, self._saved = Progress(), _SavedState(self)
        self._undo = contextlib.ExitStack()
        self._active = not is_switched_off()
        self._scaler = Scaler(precision_map.scaler, device.type, self._active and precision_map.scales_loss)
        self._let_checkpoints_decide(given is None)
        if self._active and model is not None:
            self._enforce(model, precision_map, emulate)

    def _enforce(self, model: nn.Module, precision_map: PrecisionMap, emulate: bool = False) -> None:
        """Put the map into force on `model`, in place of the model before. Catch's progress carries over."""
        self._undo.close()
        self._enforcement = Enforcement(model, precision_map)
        self._undo.callback(self._enforcement.remove)
        attributes = vars(without_wrappers(model))
        attributes[anchor.KEY] = anchor.Anchor(self, self._enforcement)
        self._undo.callback(attributes.pop, anchor.KEY, None)
        self._enforcement.on_change = attributes[anchor.KEY].update_copies
        if emulate:
            _emulating.add(self)
            self._undo.callback(_emulating.discard, self)
            self._undo.enter_context(cuda_numerics(dtype=FORMATS[precision_map.dtype].dtype))
        elif not is_emulating() and precision_map.dtype == "fp16":
            _warn_if_slow(main_device(model.parameters()))
        if self._policy is not None:
            self._catcher = Catcher(model, self._enforcement, self._scaler, self._policy)
            self._catcher.progress = self._progress
            self._undo.callback(self._catcher.remove)
        self._scaler.extra_state, self._scaler.watcher = self._saved, StepWatcher(self._scaler, self._catcher)

    def _let_checkpoints_decide(self, has_no_map: bool) -> None:
        """A run that was given no map resumes with a checkpoint's whole map and settings."""
        self._resumed = resuming.with_all_of if has_no_map else resuming.with_promotions_of
        self._scaler.keeps_settings = not has_no_map

    def _resume_map(self, saved: PrecisionMap) -> None:
        if self._enforcement is not None:
            self._enforcement.change(self._resumed(self.map, saved))

    def _has_state_to_save(self) -> bool:
        return True

    @property
    def scaler(self) -> torch.amp.GradScaler:
        """The GradScaler for the training loop."""
        return self._scaler

    @property
    def map(self) -> PrecisionMap:
        """The map in force, with whatever catch has added."""
        return self._enforcement.map if self._enforcement else self._given

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Run the forward pass and the loss inside this."""
        if self._enforcement is None or not self._active:
            yield
        elif torch.compiler.is_compiling():
            with self._enforcement.context():
                yield
        elif is_replaying():
            # The replay has chosen the precision.
            yield
        else:
            # Catch may change the map as the block opens.
            with self._catcher.block() if self._catcher else contextlib.nullcontext(), self._enforcement.context():
                if self._enforcement.weights is not None:
                    self._enforcement.weights.buffers.widen_those_that_change()
                yield

    def prepare(self, optimizer: Optimizer) -> Optimizer:
        """The optimizer to step. With FP16 weights it works in FP32 on their behalf; otherwise it is the one given."""
        weights = self._enforcement.weights if self._enforcement and self._active else None
        return prepared(optimizer, weights, self.map.mode)

    def stats(self) -> dict[str, float]:
        """Plain numbers for a logger."""
        return {
            "scale": self._scaler.get_scale(),
            "steps": self._scaler.steps,
            "skipped_steps": self._scaler.skipped_steps,
            "promotions": len(self._progress.promotions),
        }

    def state_dict(self) -> dict[str, Any]:
        """All that a resumed run needs: the scale, the map and catch's progress."""
        return {"schema": STATE_SCHEMA, "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from `state_dict()`. A map that was given to `apply` holds over the saved one."""
        if "schema" not in state or "scaler" not in state:
            raise InputError("This is not from precision.state_dict(). A GradScaler's state goes to precision.scaler.")
        if state["schema"] > STATE_SCHEMA:
            raise InputError(f"This state has schema {state['schema']}, which is newer than this release. Upgrade.")
        # A run that was switched off saved nothing.
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def remove(self) -> None:
        """Put the model back as it was. After inference its weights have their old dtypes, but stay rounded."""
        self._active = False
        self._scaler.watcher = None
        self._undo.close()

    def __repr__(self) -> str:
        return f"Precision({self.map})"


def autocast_every_call(precision: Precision, model: nn.Module, context: Callable[[], Any] | None = None) -> None:
    """Run `model` under `context` or `precision.autocast()`, and return FP32, as Accelerate does."""
    if precision._active:
        for root in _roots_under_accelerate(model):
            remove_accelerates_autocast(root)
            roles.set_entry(root, roles.Entry(context or precision.autocast))
            on_remove(precision, functools.partial(roles.set_entry, root, None))


def _roots_under_accelerate(model: nn.Module) -> list[nn.Module]:
    """The modules whose calls a trainer's autocast is to go around."""
    if isinstance(model, nn.DataParallel) and has_accelerates_autocast(model):
        return [model]
    # A PEFT model's `generate` calls the model inside it. Both go by the root's name.
    return [module for name, module in names_for(model, {}) if not name]


def save_state_of(other: Precision, inside: Precision) -> None:
    """Have the scaler of `inside` save the other's map and progress too, since a trainer saves only one scaler."""
    inside._saved.other = other._scaler.extra_state


def on_remove(precision: Precision, undo: Callable[[], Any]) -> None:
    """Call `undo` when the Precision is removed."""
    precision._undo.callback(undo)


@contextlib.contextmanager
def without_weight_cache() -> Iterator[None]:
    """Autocast blocks that are opened inside this cast each weight anew, and so see an optimizer's step."""
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


# Emulation lasts until `remove()`, also if the caller drops the object.
_emulating: set[Precision] = set()


class _SavedState:
    """What a resumed run needs beyond the scale: the map as catch has left it, and catch's own counters."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        # That of another model, whose own scaler the trainer does not save.
        self.other: Stateful | None = None

    def is_worth_saving(self) -> bool:
        return self._precision._has_state_to_save()

    def progress(self) -> dict[str, Any]:
        catch = self._precision._progress.to_stored() if self._precision._policy else None
        progress = {"map": self._precision.map.to_dict(), "catch": catch}
        enforcement = self._precision._enforcement
        buffers = (
            enforcement.weights.buffers.to_stored(enforcement.names) if enforcement and enforcement.weights else {}
        )
        return (
            progress
            | ({"buffers": buffers} if buffers else {})
            | ({"other": self.other.progress()} if self.other else {})
        )

    def resume(self, progress: dict[str, Any]) -> None:
        precision, saved = self._precision, as_map(progress["map"])
        if saved.mode != (mode := precision.map.mode):
            raise InputError(f"This state was saved in mode {saved.mode!r}, and the run is in mode {mode!r}.")
        precision._resume_map(saved)
        if (enforcement := precision._enforcement) is not None and enforcement.weights is not None:
            enforcement.weights.buffers.load(progress.get("buffers", {}), enforcement.names)
        if precision._policy is not None and progress["catch"] is not None:
            vars(precision._progress).update(vars(Progress.from_stored(progress["catch"])))
        if self.other is not None and "other" in progress:
            self.other.resume(progress["other"])


@functools.cache
def _warn_if_slow(device: torch.device) -> None:
    # A model still on the CPU is on its way to the GPU.
    if device.type == "cpu" and torch.cuda.is_available():
        device = torch.device("cuda")
    if reason := slow_fp16_reason(device):
        warnings.warn(f"{reason}, so FP16 will be slower than FP32. `fp16doctor bench` measures it.", stacklevel=5)
