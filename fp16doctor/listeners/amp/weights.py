"""Widens the trainable weights of a script that keeps them in bfloat16, since FP16 autocast trains FP32 ones."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.listeners.amp.need import Need
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.torch_support.tensors import widen
from fp16doctor.torch_support.trees import map_tensors


class WidenedWeights:
    """Widens a model's weights at its first call that may train, or before DDP makes its buckets in their dtype."""

    def __init__(self, loop: Loop, need: Need) -> None:
        self.has_acted, self._loop, self._need = False, loop, need
        # For each model, the weights that are left in bfloat16, until the script trains them.
        self._frozen = WeakIdKeyDictionary()
        self._optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        loop.on(events.ModuleCall, self._on_call)
        loop.on(events.NewDdp, self._on_ddp)
        loop.on(events.NewOptimizer, self._on_new_optimizer)

    def _on_call(self, call: events.ModuleCall) -> Any:
        model = call.model
        if model is not None:
            # A teacher that only runs under `no_grad` is often left unfrozen, and may fill most of the card.
            may_train = torch.is_grad_enabled() or model.training
            is_due = model not in self._frozen or (may_train and any(map(_is_wanted, self._frozen[model])))
            if is_due and self._need.adds_autocast(model):
                self._widen(model, may_train)
        return call.proceed()

    def _on_ddp(self, call: events.NewDdp) -> None:
        model = call.argument(1, "module")
        if any(map(_is_wanted, model.parameters())) and self._need.adds_autocast(model):
            self._widen(model, may_train=True)
        call.proceed()

    def _on_new_optimizer(self, call: events.NewOptimizer) -> None:
        call.proceed()
        self._optimizers.add(call.subject)

    def _widen(self, model: nn.Module, may_train: bool) -> None:
        had_acted = self.has_acted
        trained = [one for one in model.modules() if may_train and any(map(_is_wanted, one.parameters(recurse=False)))]
        # Autocast leaves batch norm alone, and its kernel takes no bfloat16 weights or statistics with an FP16 input.
        for module in [*trained, *(one for one in model.modules() if hasattr(one, "running_mean"))]:
            for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
                if tensor.dtype == torch.bfloat16:
                    # A copy that is made in inference mode could never train.
                    with torch.inference_mode(tensor.is_inference()):
                        tensor.data, self.has_acted = tensor.data.float(), True
                    # A state that was loaded from a checkpoint has been cast to the weight's old dtype.
                    for state in (one.state[tensor] for one in self._optimizers if tensor in one.state):
                        state.update(map_tensors(widen, state))
        self._frozen[model] = [weight for weight in model.parameters() if weight.dtype == torch.bfloat16]
        if self.has_acted and not had_acted:
            self._loop.on(events.Interpolation, _with_matching_dtypes)


def _with_matching_dtypes(call: events.Interpolation) -> Any:
    """Let a copy from before the widening, such as an EMA, be averaged with the weights.

    Of the ops that averages use, `lerp` alone refuses to mix bfloat16 with FP32.
    """

    def like(start: Any, end: Any) -> Any:
        if isinstance(start, (list, tuple)):
            return [like(*pair) for pair in zip(start, end, strict=True)]
        return end.to(start.dtype) if {start.dtype, end.dtype} == {torch.bfloat16, torch.float32} else end

    if len(call.args) > 1:
        call.args = (call.args[0], like(*call.args[:2]), *call.args[2:])
    elif call.args and "end" in call.kwargs:
        call.kwargs["end"] = like(call.args[0], call.kwargs["end"])
    return call.proceed()


def _is_wanted(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype == torch.bfloat16
