"""Keeps the loss scale equal on the ranks of a DDP model, which averages scaled gradients."""

import enum
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.identity import IdentitySet
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.runtime import parallel
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support import private


class Sharing(enum.Enum):
    """Who gets the gradients of a backward pass."""

    # The script has no DDP model.
    NO_RANKS = enum.auto()
    # DDP averages them, so all ranks hear of an overflow.
    NOW = enum.auto()
    # Under `no_sync`, a later pass does.
    LATER = enum.auto()
    # The pass follows no call of a DDP model, and this rank may be alone in making it.
    NEVER = enum.auto()


class Ranks:
    """Follows the calls of DDP models. `scaler` is the one whose scale all ranks share."""

    def __init__(self, loop: Loop, scaler: Scaler) -> None:
        self._scaler, self._next = scaler, Sharing.NO_RANKS
        # For each DDP wrapper, whether its model's latest call went through it.
        self._wrappers = WeakIdKeyDictionary()
        # Set when a gradient that DDP does not share has overflowed. This rank then makes the next shared pass
        # overflow, so that all ranks lower the scale with no message of ours, which one of them might never join.
        self.has_alarm = False
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.JoinEnds, self._on_join_end)

    def begin_pass(self) -> Sharing:
        """Say how the backward pass that begins now is shared."""
        sharing, self._next = self._next, Sharing.NEVER if self._wrappers else Sharing.NO_RANKS
        return sharing

    def take_alarm(self) -> bool:
        """Give `has_alarm`, and clear it."""
        had_alarm, self.has_alarm = self.has_alarm, False
        return had_alarm

    def shared_weights(self) -> IdentitySet[Tensor]:
        """The weights of the DDP models whose latest call went through their wrapper."""
        called = (wrapper for wrapper, was_used in self._wrappers.items() if was_used)
        return IdentitySet(weight for wrapper in called for weight in wrapper.parameters())

    def _on_call(self, call: events.ModuleCall) -> Any:
        if not torch.is_grad_enabled():
            return call.proceed()
        if (wrapper := _ddp_in(call.subject)) is not None:
            self._wrappers[wrapper] = True
            self._next = Sharing.NOW if wrapper.require_backward_grad_sync else Sharing.LATER
        elif self._next is Sharing.NEVER:
            self._wrappers.update([(one, False) for one in self._wrappers if one.module is call.subject])
        return call.proceed()

    def _on_join_end(self, call: events.JoinEnds) -> None:
        """Agree on a scale again. A rank that had run out of batches has missed the others' changes to it."""
        call.proceed()
        ddp = call.subject
        self._scaler.move_to(min(parallel.gather(self._scaler.state, ddp.process_group, ddp.device)))


def _ddp_in(module: nn.Module) -> DistributedDataParallel | None:
    while private.compiled_original(module) is not None:
        module = next(module.children())
    return module if isinstance(module, DistributedDataParallel) else None
