"""Decides whether a script is given AMP. `run --amp` always adds what is missing; a scan only if there is no FP16."""

import enum
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support.tensors import weights_of
from fp16doctor.torch_support.trees import tensors_in


class Need:
    """The need of `run --amp`, which adds whatever a script lacks. Make it before the listeners that ask it."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        # Whether the script has used a scaler. Many scripts always make one, and use it only under a flag.
        self.has_scaled = False
        loop.on(events.Scale, self._on_scale)

    @property
    def is_added(self) -> bool:
        """Whether the script is being given AMP."""
        return True

    def turns_bf16(self) -> bool:
        """Whether the bfloat16 block that is opening becomes FP16."""
        return True

    def adds_autocast(self, model: nn.Module | None) -> bool:
        """Whether this call of a model gets autocast. `model` is None for a checkpoint."""
        return True

    def _on_scale(self, call: events.Scale) -> Any:
        is_added = self._loop.is_inside(events.Backward) or self._loop.is_inside(events.Grad)
        self.has_scaled |= call.subject.is_enabled() and not is_added
        return call.proceed()


class _Fp16(enum.Enum):
    """Where a script's FP16 comes from."""

    UNKNOWN = enum.auto()
    ITS_OWN = enum.auto()
    ADDED = enum.auto()


class OnlyWithoutFp16(Need):
    """Leaves a script as it is written once it shows any FP16 of its own: a block, a scaler or weights that train."""

    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self._fp16, self.has_scaler = _Fp16.UNKNOWN, False
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.Block, self._on_block)
        loop.on(events.NewScaler, self._on_new_scaler)
        loop.on(events.Backward, self._on_backward)
        loop.on(events.NewOptimizer, self._on_new_optimizer)

    @property
    def is_added(self) -> bool:
        return self._fp16 is _Fp16.ADDED

    def turns_bf16(self) -> bool:
        if self._fp16 is _Fp16.UNKNOWN and self._optimizers:
            self._fp16 = _Fp16.ADDED
        return self.is_added

    def adds_autocast(self, model: nn.Module | None) -> bool:
        """Say no until training begins, since a script may validate in FP32 and then train in FP16."""
        if self._fp16 is _Fp16.ITS_OWN or self.has_scaler or not (self.is_added or torch.is_grad_enabled()):
            return False
        if model is None:
            return self.is_added or bool(self._optimizers)
        if not self.is_added:
            optimised = (weight for one in self._optimizers for weight in weights_of(one))
            trainable = [weight for weight in (*model.parameters(), *optimised) if weight.requires_grad]
            if trainable and (model.training or self._optimizers):
                is_half = any(weight.dtype == torch.float16 for weight in trainable)
                self._fp16 = _Fp16.ITS_OWN if is_half else _Fp16.ADDED
        return self.is_added

    def _on_call(self, call: events.ModuleCall) -> Any:
        """A frozen FP16 model behind a soft prompt has no weights that train, and gradients pass it in FP16."""
        if call.model is not None and self._optimizers and not self.is_added and torch.is_grad_enabled():
            passes = any(
                one.requires_grad and one.dtype == torch.float16 for one in tensors_in((call.args[1:], call.kwargs))
            )
            self._fp16 = _Fp16.ITS_OWN if passes else self._fp16
        return call.proceed()

    def _on_block(self, block: events.Block) -> None:
        if block.dtype == torch.float16 and not block.is_ours and torch.is_grad_enabled():
            self._fp16 = _Fp16.ITS_OWN

    def _on_new_scaler(self, call: events.NewScaler) -> None:
        is_scripts = not isinstance(call.subject, Scaler)
        call.proceed()
        self.has_scaler |= is_scripts and call.subject.is_enabled()

    def _on_backward(self, call: events.Backward) -> Any:
        """Discount a scaler that has scaled nothing."""
        self.has_scaler = self.has_scaled
        return call.proceed()

    def _on_new_optimizer(self, call: events.NewOptimizer) -> None:
        call.proceed()
        self._optimizers.add(call.subject)
