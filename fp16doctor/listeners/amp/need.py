"""Decides whether a script is given AMP. `run --amp` always adds what is missing; a scan only if there is no FP16."""

from weakref import WeakSet

import torch
from torch import nn

from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.runtime.scaler import Scaler


class Need:
    """Says yes to everything."""

    is_added = True

    def turns_bf16(self) -> bool:
        return True

    def adds_autocast(self, model: nn.Module | None) -> bool:
        """Asked before each call of a model, and with None before a checkpoint."""
        return True


class OnlyWithoutFp16(Need):
    """Leaves a script as it is written once it shows any FP16 of its own: a block, a scaler or weights that train.

    Make it before the listeners that ask it. `is_added` says whether they have acted.
    """

    def __init__(self, loop: Loop) -> None:
        self.is_added = self.has_scaler = False
        self._has_fp16 = False
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        loop.on(events.Block, self._on_block)
        loop.on(events.NewScaler, self._on_new_scaler)
        loop.on(events.NewOptimizer, self._on_new_optimizer)

    def turns_bf16(self) -> bool:
        self.is_added |= not self._has_fp16 and bool(self._optimizers)
        return self.is_added

    def adds_autocast(self, model: nn.Module | None) -> bool:
        """Not before training begins, since a script may validate in FP32 and then train in FP16."""
        if self._has_fp16 or self.has_scaler or not (self.is_added or torch.is_grad_enabled()):
            return False
        if model is None:
            return self.is_added or bool(self._optimizers)
        if not self.is_added:
            optimised = (weight for one in self._optimizers for group in one.param_groups for weight in group["params"])
            trainable = [weight for weight in (*model.parameters(), *optimised) if weight.requires_grad]
            if trainable and (model.training or self._optimizers):
                self._has_fp16 = any(weight.dtype == torch.float16 for weight in trainable)
                self.is_added = not self._has_fp16
        return self.is_added

    def _on_block(self, block: events.Block) -> None:
        if block.dtype == torch.float16 and not block.is_ours and torch.is_grad_enabled():
            self._has_fp16, self.is_added = True, False

    def _on_new_scaler(self, call: events.NewScaler) -> None:
        is_scripts = not isinstance(call.subject, Scaler)
        call.proceed()
        self.has_scaler |= is_scripts and call.subject.is_enabled()

    def _on_new_optimizer(self, call: events.NewOptimizer) -> None:
        call.proceed()
        self._optimizers.add(call.subject)
