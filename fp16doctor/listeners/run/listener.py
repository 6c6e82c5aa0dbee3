"""Hands a script's models, FP16 autocast blocks and scalers to the Precision that holds its map."""

import contextlib
import inspect
import traceback
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.errors import InputError
from fp16doctor.formats import FORMATS
from fp16doctor.identity import IdentitySet
from fp16doctor.listeners.amp.need import Need
from fp16doctor.listeners.run.precision import ScriptPrecision, is_trainable
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.scaling import ScalerSettings
from fp16doctor.runtime.catch.replay import is_replaying
from fp16doctor.runtime.precision import without_weight_cache
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.runtime.trainer_autocast import accelerates_precision, has_accelerates_autocast
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import weights_of
from fp16doctor.torch_support.trees import tensors_in
from fp16doctor.torch_support.wrappers import down_to_data_parallel, without_wrappers

_NO_FP16 = (
    "The script does not train in FP16, so a map has nothing to act on. Pass --amp, or switch its FP16 on: "
    "fp16=True for Trainer, "
    'mixed_precision="fp16" for Accelerate, precision="16-mixed" for Lightning, or in a loop of your own, '
    'torch.autocast("cuda", torch.float16) around the forward pass and a GradScaler.'
)
_NO_MODEL = (
    "--amp saw no call of a model before the first backward pass, so it has nothing to put under autocast. Call "
    "model(x) and not model.forward(x), and compile the model rather than the whole step."
)
_FOR_INFERENCE = (
    "This map is for inference, and the script trains. With FP16 weights and no loss scale, that would end in NaN. "
    "Make a map for training with `fp16doctor tune`, without --mode inference."
)
# A script may check a gradient in FP32 before it trains. With more such passes, it is updating its weights by hand.
_MOST_FP32_PASSES = 16
_NO_SCALER = "The script steps with no GradScaler"
_ADD_SCALER = "Pass --amp, or use scaler.scale(loss).backward(), scaler.step(optimizer) and scaler.update()."


class RunListener:
    """Puts the script under `precision`.

    Args:
        refuse: Ends a script that cannot be run under the map.
        sets_scaler: Whether the script's scaler takes the map's settings, or keeps its own.
        amp: Given if other listeners supply the autocast and the scaler that the script lacks.
    """

    def __init__(
        self,
        loop: Loop,
        precision: ScriptPrecision,
        refuse: Callable[[str], NoReturn],
        sets_scaler: bool,
        amp: Need | None = None,
    ) -> None:
        self._loop, self._precision, self._refuse, self._sets_scaler = loop, precision, refuse, sets_scaler
        given = precision.given
        # The dtypes of the script's blocks that the map takes over.
        self._dtypes = set() if given.mode == "inference" else {torch.float16, FORMATS[given.dtype].dtype}
        self._amp, self._saw_fp16 = amp, amp is not None
        self._has_trained, self._fp32_passes = False, 0
        # Models that were called with no gradients before the first step. A teacher joins that step, but an encoder
        # that has only prepared the data may be deleted first.
        self._early = WeakIdKeyDictionary()
        loop.models.is_named_from = precision.is_named_from
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.Block, self._on_block)
        loop.on(events.NewScaler, self._on_new_scaler)
        loop.on(events.Backward, self._on_backward)
        loop.hold(register_module_parameter_registration_hook(self._on_new_weight))
        loop.hold(register_module_module_registration_hook(self._on_new_child))
        loop.on(events.Scale, self._on_scale)
        loop.on(events.StepBegins, self._before_step)
        loop.on(events.NewOptimizer, self._on_new_optimizer)

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is None:
            return call.proceed()
        # Trainer gives Accelerate a DataParallel, and a script may put one around what Accelerate has prepared.
        called = down_to_data_parallel(call.subject)
        called = called if has_accelerates_autocast(called) else without_wrappers(called)
        is_under_a_trainer, given = has_accelerates_autocast(called), self._precision.given
        if not (self._precision.trains(call.model) or is_replaying()):
            self._meet(call.model, call, is_under_a_trainer)
        taken = ("fp16", "bf16" if self._amp else given.dtype)
        if not (is_under_a_trainer and given.mode != "inference" and accelerates_precision() in taken):
            return call.proceed()
        self._saw_fp16 = True
        with self._precision.in_place_of_accelerates(called):
            return call.proceed()

    def _meet(self, model: nn.Module, call: events.ModuleCall, is_under_a_trainer: bool) -> None:
        """Put a model under the map: as one of the training step, which is held, or else as a follower."""
        precision = self._precision
        has_gradients = torch.is_grad_enabled() and (
            is_trainable(model) or any(one.requires_grad for one in tensors_in((call.args[1:], call.kwargs)))
        )
        if self._has_trained:
            is_in_step = is_under_a_trainer or (has_gradients and is_trainable(model))
        else:
            is_in_step = has_gradients or precision.holds_models
        # Inference mode puts torch's state back as it ends, so the script's block cannot be reopened inside it.
        is_in_step &= not torch.is_inference_mode_enabled()
        with self._refusing_bad_input():
            if is_in_step and precision.given.mode != "inference":
                self._add_to_the_step([model])
                return
            precision.follow(model, self._loop.models.prefix_of(model))
        if not self._has_trained and precision.given.mode != "inference":
            self._early[model] = None

    def _add_to_the_step(self, models: list[nn.Module]) -> None:
        with self._block_reopened():
            for model in IdentitySet([*self._early, *models]):
                self._precision.add(model, self._loop.models.prefix_of(model))
        self._early.clear()

    @contextlib.contextmanager
    def _refusing_bad_input(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._refuse(str(error))

    def _on_new_weight(self, module: nn.Module, name: str, weight: nn.Parameter) -> None:
        if not self._loop.is_in_model:
            self._early.clear()
        self._let_go()

    def _on_new_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        model = self._loop.models.known_owner(parent)
        if model is not None and child is not private.child(parent, name):
            if self._precision.trains(model):
                self._let_go()
            self._precision.forget_follower(model)

    def _on_new_optimizer(self, call: events.NewOptimizer) -> None:
        call.proceed()
        weights = set(map(id, weights_of(call.subject)))
        if self._has_trained and not self._precision.owns(weights):
            self._let_go()
        weakref.finalize(call.subject, self._on_optimizer_gone, weights).atexit = False

    def _on_optimizer_gone(self, weights: set[int]) -> None:
        """Let the script free the model that it trained. The garbage collector may call this at any moment."""
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        is_inside_ours = any(name.startswith(("fp16doctor.loop", "fp16doctor.runtime")) for name in callers)
        if not is_inside_ours and not self._precision.is_in_a_step and self._precision.owns(weights):
            self._let_go()

    def _let_go(self) -> None:
        """Stop holding the step's models, since the script may need their memory, or has changed their layers."""
        loop = self._loop
        if self._has_trained and not loop.blocks and not loop.is_in_model and loop.is_on_its_thread():
            self._has_trained = False
            self._precision.let_go()

    def _before_step(self, step: events.StepBegins) -> None:
        if self._precision.given.mode == "inference" and self._precision.owns(set(map(id, step.weights))):
            self._refuse(_FOR_INFERENCE)
        if self._fp32_passes and not self._saw_fp16:
            self._refuse(_NO_FP16)

    def _on_block(self, block: events.Block) -> None:
        is_inner = self._loop.is_in_model or is_replaying() or private.running_node() is not None
        if block.dtype in self._dtypes and not block.is_ours and not is_inner:
            self._saw_fp16 = True
            self._stand_in_for(block)

    def _stand_in_for(self, block: events.Block) -> None:
        block.stand_in = contextlib.ExitStack()
        if not private.caches_weights(block.autocast):
            block.stand_in.enter_context(without_weight_cache())
        block.stand_in.enter_context(self._precision.block_on(block.autocast.device))

    @contextlib.contextmanager
    def _block_reopened(self) -> Iterator[None]:
        """Close the script's FP16 block while the map changes, so that the new map sees the rest of the step.

        Not from inside one of the script's guards, which would be undone with it.
        """
        is_open = any(
            torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) == torch.float32
            for device in ("cpu", "cuda")
        )
        taken = [(block, block.stand_in) for block in self._loop.blocks if block.stand_in is not None]
        if len(taken) != 1 or not is_open:
            yield
            return
        taken[0][1].close()
        try:
            yield
        finally:
            self._stand_in_for(taken[0][0])

    def _on_new_scaler(self, call: events.NewScaler) -> None:
        call.proceed()
        if _is_stock(call.subject):
            self._take_over(call.subject)

    def _on_scale(self, call: events.Scale) -> Any:
        """Step with the scaler that the script uses. Take over one that was unpickled or copied, not initialised."""
        if _is_stock(call.subject):
            state = call.subject.state_dict()
            ours = self._take_over(call.subject)
            ours.load_state_dict(state)
            call.original, call.args = Scaler.scale, (ours, *call.args[1:])
        scaler, precision = call.subject, self._precision
        if not precision.has_scaler and isinstance(scaler, Scaler) and scaler in precision.scalers[1:]:
            self._step_with(scaler)
        return call.proceed()

    def _take_over(self, scaler: torch.amp.GradScaler) -> Scaler:
        precision = self._precision
        settings = precision.given.scaler
        if not self._sets_scaler:
            factors = (scaler.get_growth_factor(), scaler.get_backoff_factor(), scaler.get_growth_interval())
            settings = ScalerSettings(scaler.get_scale(), *factors)
        ours = precision.take_over(scaler, settings)
        ours.keeps_settings = self._sets_scaler
        if not precision.has_scaler or not self._has_trained:
            self._step_with(ours)
        return ours

    def _step_with(self, scaler: Scaler) -> None:
        with self._block_reopened():
            self._precision.step_with(scaler)

    def _on_backward(self, call: events.Backward) -> Any:
        # Guidance takes gradients through a model too, but has no optimizer for it and no model in training mode.
        if self._precision.given.mode == "inference" and self._precision.has_a_model_in_training():
            self._refuse(_FOR_INFERENCE)
        if self._amp and self._precision.has_scaler and not self._amp.has_scaled:
            self._step_with(self._precision.own_scaler)
        if self._early:
            with self._refusing_bad_input():
                self._add_to_the_step([])
        if not self._saw_fp16 and self._precision.has_models:
            self._fp32_passes += 1
            if self._fp32_passes > _MOST_FP32_PASSES:
                self._refuse(_NO_FP16)
        elif not self._has_trained and self._precision.has_models:
            self._has_trained = True
            self._check_first_step()
        elif not self._has_trained and self._amp:
            self._refuse(_NO_MODEL)
        return call.proceed()

    def _check_first_step(self) -> None:
        precision = self._precision
        if not precision.has_scaler and precision.given.scales_loss and not self._amp:
            if precision.catches:
                self._refuse(f"{_NO_SCALER}, which catch needs in order to skip a bad step. {_ADD_SCALER}")
            warnings.warn(f"{_NO_SCALER}, so the map's loss scale is not used. {_ADD_SCALER}", stacklevel=1)
        with self._refusing_bad_input():
            precision.check_entries()


def _is_stock(scaler: torch.amp.GradScaler) -> bool:
    """Whether it is one of torch's, switched on, and not yet taken over."""
    is_ours = isinstance(scaler, Scaler) or "scale" in vars(scaler)
    return not is_ours and type(scaler).__module__.startswith("torch.") and scaler.is_enabled()
