"""Hands a script's models, FP16 autocast blocks and scalers to a Governor."""

import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.formats import FORMATS
from fp16doctor.launch.script import Stop
from fp16doctor.listeners.run.precision import Governor, is_trainable
from fp16doctor.loop.models import Prefixes, owner_of
from fp16doctor.loop.patching import wrapped
from fp16doctor.records.scaling import ScalerSettings
from fp16doctor.runtime.catch.replay import is_replaying
from fp16doctor.runtime.catch.watcher import StepWatcher
from fp16doctor.runtime.precision import without_weight_cache
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.runtime.trainer_autocast import has_accelerates_autocast
from fp16doctor.torch_support import private
from fp16doctor.torch_support.wrappers import without_wrappers

Function = Callable[..., Any]

_NO_FP16 = (
    "The script does not train in FP16, so a map has nothing to act on. Switch its FP16 on: fp16=True for Trainer, "
    'mixed_precision="fp16" for Accelerate, precision="16-mixed" for Lightning, or in a loop of your own, '
    'torch.autocast("cuda", torch.float16) around the forward pass and a GradScaler.'
)
_NO_SCALER = "The script steps with no GradScaler"
_ADD_SCALER = "Use scaler.scale(loss).backward(), scaler.step(optimizer) and scaler.update()."


class Takeover:
    """`refusal` says why the script was stopped, if it cannot be run under the map."""

    def __init__(self, governor: Governor, keeps_scaler_settings: bool) -> None:
        self.refusal: str | None = None
        self._governor, self._keeps_scaler_settings = governor, keeps_scaler_settings
        self._thread, self._depth = threading.get_ident(), 0
        # By `id`, for each module that was called: its model, or None, and that model's prefix.
        self._known: dict[int, tuple[weakref.ref[nn.Module] | None, str]] = {}
        self._next_prefix = Prefixes().next_for
        # The script's FP16 blocks that are open, each with what stands in for it.
        self._blocks: list[tuple[torch.autocast, contextlib.ExitStack]] = []
        self._is_ours = self._saw_fp16 = self._has_trained = False

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            wrapped(nn.Module, "__call__", self._around_module),
            wrapped(torch.autocast, "__enter__", self._enter_autocast),
            wrapped(torch.autocast, "__exit__", self._exit_autocast),
            wrapped(torch.amp.GradScaler, "__init__", self._init_scaler),
            wrapped(torch.autograd, "backward", self._around_backward),
        ):
            yield

    def _is_outermost(self) -> bool:
        if torch.compiler.is_compiling() or self._depth or self._is_ours:
            return False
        return threading.get_ident() == self._thread and not is_replaying() and private.running_node() is None

    @contextlib.contextmanager
    def _as_ours(self) -> Iterator[None]:
        before, self._is_ours = self._is_ours, True
        try:
            yield
        finally:
            self._is_ours = before

    def _around_module(self, original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not self._is_outermost():
            return original(module, *args, **kwargs)
        cls, model = type(module), self._model_of(without_wrappers(module))
        if model is None:
            return original(module, *args, **kwargs)
        self._depth += 1
        try:
            # A module that has just been given its role must be called through it.
            return (original if type(module) is cls else type(module).__call__)(module, *args, **kwargs)
        finally:
            self._depth -= 1

    def _model_of(self, module: nn.Module) -> nn.Module | None:
        is_new = id(module) not in self._known
        if is_new:
            self._meet(module)
        reference, prefix = self._known.get(id(module), (None, ""))
        if (model := None if reference is None else reference()) is None:
            return None
        governor, is_under_a_trainer = self._governor, has_accelerates_autocast(module)
        if governor.given.mode == "inference":
            if is_new:
                self._or_refuse(governor.follow, model, prefix)
        elif not governor.governs(model):
            if not self._has_trained or is_under_a_trainer or (torch.is_grad_enabled() and is_trainable(model)):
                with self._block_closed():
                    self._or_refuse(governor.govern, model, prefix)
            elif is_new:
                self._or_refuse(governor.follow, model, prefix)
        if is_under_a_trainer and _accelerates_precision() in ("fp16", governor.given.dtype):
            self._saw_fp16 = True
            governor.open_a_block_for_each_call(module)
        return model

    def _meet(self, module: nn.Module) -> None:
        model = owner_of(module)
        if model is None and next(module.parameters(), None) is not None:
            # It is still being built.
            return
        known = self._known.get(id(model))
        entry = (
            (None, "")
            if model is None
            else (weakref.ref(model), known[1] if known and known[1] else self._next_prefix(model))
        )
        for part in [module] if model is None else model.modules():
            if id(part) not in self._known:
                weakref.finalize(part, self._known.pop, id(part), None)
            self._known[id(part)] = entry

    def _enter_autocast(self, original: Function, autocast: torch.autocast) -> Any:
        if not self._is_outermost():
            return original(autocast)
        is_fp16 = private.is_enabled(autocast) and autocast.fast_dtype in self._dtypes()
        # A module's role opens blocks of its own, before the call reaches `_around_module`.
        if not is_fp16 or sys._getframe(2).f_globals["__name__"].startswith("fp16doctor.runtime"):
            return original(autocast)
        self._saw_fp16 = True
        self._blocks.append((autocast, self._opened(autocast)))
        return autocast

    def _exit_autocast(self, original: Function, autocast: torch.autocast, *error: Any) -> Any:
        if torch.compiler.is_compiling() or not self._blocks or self._blocks[-1][0] is not autocast:
            return original(autocast, *error)
        with self._as_ours():
            return self._blocks.pop()[1].__exit__(*error)

    def _dtypes(self) -> set[torch.dtype]:
        """Those of the script's blocks that the map takes over."""
        given = self._governor.given
        return set() if given.mode == "inference" else {torch.float16, FORMATS[given.dtype].dtype}

    def _opened(self, autocast: torch.autocast) -> contextlib.ExitStack:
        stand_in = contextlib.ExitStack()
        with self._as_ours():
            if not private.caches_weights(autocast):
                stand_in.enter_context(without_weight_cache())
            stand_in.enter_context(self._governor.autocast(autocast.device))
        return stand_in

    @contextlib.contextmanager
    def _block_closed(self) -> Iterator[None]:
        """So that the new Precision sees the rest of the step. Not from inside one of the script's guards."""
        is_open = any(
            torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) == torch.float32
            for device in ("cpu", "cuda")
        )
        if len(self._blocks) != 1 or not is_open:
            yield
            return
        autocast, stand_in = self._blocks[0]
        with self._as_ours():
            stand_in.close()
        try:
            yield
        finally:
            self._blocks[0] = autocast, self._opened(autocast)

    def _init_scaler(self, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if isinstance(scaler, Scaler) or not scaler.is_enabled() or not type(scaler).__module__.startswith("torch."):
            return
        settings = self._governor.given.scaler
        if self._keeps_scaler_settings:
            factors = (scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval())
            settings = ScalerSettings(scaler.get_scale(), *factors, min_scale=min(scaler.get_scale(), 1.0))
        scaler.__class__ = Scaler
        Scaler.__init__(scaler, settings, private.device_of(scaler), self._governor.given.scales_loss)
        scaler.watcher = StepWatcher(scaler, None)
        scaler.extra_state = self._governor
        if self._governor.scaler is None or not self._has_trained:
            self._governor.scaler = scaler
            with self._block_closed():
                self._governor.renew()

    def _around_backward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._has_trained and self._governor.precision is not None:
            self._has_trained = True
            self._check_first_step()
        return original(*args, **kwargs)

    def _check_first_step(self) -> None:
        governor = self._governor
        if not self._saw_fp16:
            self.refuse(_NO_FP16)
        lacks_scaler = governor.scaler is None and governor.given.scales_loss
        if lacks_scaler and governor.catch:
            self.refuse(f"{_NO_SCALER}, which catch needs in order to skip a bad step. {_ADD_SCALER}")
        if lacks_scaler:
            warnings.warn(f"{_NO_SCALER}, so the map's loss scale is not used. {_ADD_SCALER}", stacklevel=1)
        self._or_refuse(governor.check_entries)

    def _or_refuse(self, action: Function, *arguments: Any) -> None:
        try:
            action(*arguments)
        except InputError as error:
            self.refuse(str(error))

    def refuse(self, reason: str) -> None:
        self.refusal = reason
        raise Stop


def _accelerates_precision() -> str:
    return str(sys.modules["accelerate"].state.AcceleratorState().mixed_precision)
