"""Widens the trainable weights of a script that keeps them in bfloat16, since FP16 autocast trains FP32 ones."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.listeners.amp.need import Need
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.torch_support.tensors import widen
from fp16doctor.torch_support.trees import map_tensors


class WidenedWeights:
    """Acts at a model's first call, or before DDP makes its buckets in the weights' dtype."""

    def __init__(self, loop: Loop, need: Need) -> None:
        self.has_acted, self._need, self._seen = False, need, WeakIdKeyDictionary()
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.NewDdp, self._on_ddp)
        loop.on(events.NewOptimizer, self._on_new_optimizer)

    def _on_call(self, call: events.ModuleCall) -> Any:
        if call.model is not None and call.model not in self._seen and self._need.adds_autocast(call.model):
            self._seen[call.model] = None
            self._widen(call.model.parameters())
        return call.proceed()

    def _on_ddp(self, call: events.NewDdp) -> None:
        model = call.argument(1, "module")
        if any(map(_is_wanted, model.parameters())) and self._need.adds_autocast(model):
            self._widen(model.parameters())
        call.proceed()

    def _on_new_optimizer(self, call: events.NewOptimizer) -> None:
        call.proceed()
        self._optimizers.add(call.subject)

    def _widen(self, weights: Iterable[Tensor]) -> None:
        for weight in filter(_is_wanted, weights):
            weight.data, self.has_acted = weight.data.float(), True
            # A state that was loaded from a checkpoint has been cast to the weight's old dtype.
            for state in (one.state[weight] for one in self._optimizers if weight in one.state):
                state.update(map_tensors(widen, state))


def _is_wanted(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype == torch.bfloat16
