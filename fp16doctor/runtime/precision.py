"""`apply`, and the object that a training loop holds."""

import contextlib
import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Literal
from weakref import ref

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.emulation.switch import cuda_numerics
from fp16doctor.errors import InputError
from fp16doctor.records.files import StrPath
from fp16doctor.records.map_file import as_map
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.tuning import Tuning
from fp16doctor.runtime import roles
from fp16doctor.runtime.catch.catcher import Catcher, Policy
from fp16doctor.runtime.catch.promotion import Promotion
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.half_optimizer import prepared
from fp16doctor.runtime.hardware import slow_fp16_reason
from fp16doctor.runtime.names import names_for, without_wrappers
from fp16doctor.runtime.scaler import Scaler

MapSource = PrecisionMap | Tuning | dict[str, Any] | StrPath | None
CatchOption = bool | Literal["warn", "raise"]

STATE_SCHEMA = 1

# From each bare model to a weak reference to its Precision.
_in_force: Any = WeakIdKeyDictionary()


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
        model: The model to train.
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
    names_for(model, wanted.modules)
    earlier = _in_force.get(without_wrappers(model), lambda: None)()
    if earlier is not None:
        earlier.remove()
    policy = Policy("promote" if catch is True else str(catch), patience, on_promote) if catch else None
    precision = Precision(model, wanted, policy, emulate_cuda)
    _in_force[without_wrappers(model)] = ref(precision)
    return precision


def is_switched_off() -> bool:
    return os.environ.get("FP16DOCTOR", "").strip().lower() in ("off", "0", "false")


class Precision:
    """A precision map in force on a model. `fp16doctor.apply` makes one."""

    def __init__(self, model: nn.Module, precision_map: PrecisionMap, policy: Policy | None, emulate: bool) -> None:
        device = next(model.parameters(), torch.empty(0)).device
        self._given = precision_map
        self._enforcement: Enforcement | None = None
        self._catcher: Catcher | None = None
        self._undo = contextlib.ExitStack()
        self._active = not is_switched_off()
        self._scaler = Scaler(precision_map.scaler, device.type, enabled=self._active)
        if not self._active:
            return
        self._enforcement = Enforcement(model, precision_map)
        self._undo.callback(self._enforcement.remove)
        self._scaler.extra_state = _Progress(self)
        if emulate:
            _emulating.add(self)
            self._undo.callback(_emulating.discard, self)
            self._undo.enter_context(cuda_numerics())
        else:
            _warn_if_slow(device)
        if policy is not None:
            self._catcher = self._scaler.watcher = Catcher(model, self._enforcement, self._scaler, policy)
            self._undo.callback(self._catcher.remove)

    @property
    def scaler(self) -> torch.amp.GradScaler:
        return self._scaler

    @property
    def map(self) -> PrecisionMap:
        """The map in force, with whatever catch has added."""
        return self._enforcement.map if self._enforcement else self._given

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Run the forward pass and the loss inside this."""
        if self._enforcement is None or not self._active or (self._catcher is not None and self._catcher.replaying):
            yield
        elif self._catcher is None:
            with self._enforcement.context():
                yield
        else:
            with self._enforcement.context(), self._catcher.watching():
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
            "promotions": len(self._catcher.progress.promotions) if self._catcher else 0,
        }

    def state_dict(self) -> dict[str, Any]:
        return {"schema": STATE_SCHEMA, "scaler": self._scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if "schema" not in state or "scaler" not in state:
            raise InputError("This is not from precision.state_dict(). A GradScaler's state goes to precision.scaler.")
        if state["schema"] > STATE_SCHEMA:
            raise InputError(f"This state has schema {state['schema']}, which is newer than this release. Upgrade.")
        # A run that was switched off saved nothing.
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def remove(self) -> None:
        """Put the model back as it was, with FP32 weights."""
        self._active = False
        self._scaler.watcher = None
        self._undo.close()

    def __repr__(self) -> str:
        return f"Precision({self.map})"


def autocast_every_call(precision: Precision, model: nn.Module) -> None:
    """For the integrations: run `model` under `precision.autocast()`, and return FP32, as Accelerate does."""
    if precision._active:
        roles.set_entry(without_wrappers(model), roles.Entry(precision.autocast))
        precision._undo.callback(roles.set_entry, without_wrappers(model), None)


# Emulation lasts until `remove()`, also if the caller drops the object.
_emulating: set[Precision] = set()


class _Progress:
    """What a resumed run needs beyond the scale: the map as catch has left it, and catch's own counters."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision

    def progress(self) -> dict[str, Any]:
        catcher = self._precision._catcher
        return {"map": self._precision.map.to_dict(), "catch": catcher.state() if catcher else None}

    def resume(self, progress: dict[str, Any]) -> None:
        enforcement, catcher = self._precision._enforcement, self._precision._catcher
        saved, now = as_map(progress["map"]), self._precision.map
        if saved.mode != now.mode:
            raise InputError(f"This state was saved in mode {saved.mode!r}, and the run is in mode {now.mode!r}.")
        loss = "fp32" if "fp32" in (saved.loss, now.loss) else "fp16"
        modules, reasons = now.modules | saved.modules, now.reasons | saved.reasons
        if enforcement is not None:
            enforcement.change(dataclasses.replace(now, loss=loss, modules=modules, reasons=reasons))
        if catcher is not None and progress["catch"] is not None:
            catcher.load(progress["catch"])


@functools.cache
def _warn_if_slow(device: torch.device) -> None:
    # A model still on the CPU is on its way to the GPU.
    if device.type == "cpu" and torch.cuda.is_available():
        device = torch.device("cuda")
    if reason := slow_fp16_reason(device):
        warnings.warn(f"{reason}, so FP16 will be slower than FP32. `fp16doctor bench` measures it.", stacklevel=4)
