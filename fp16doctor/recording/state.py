"""Whatever a forward pass may change in a model, kept so that it can be put back."""

import torch
from torch import nn

from fp16doctor.torch_support import private
from fp16doctor.torch_support.random_draws import RandomState

# Hooks, children and the map's role are not a step's to change.
_TORCH_KEYS = frozenset(vars(nn.Module())) - {"training"} | {"_fp16doctor_role", "_fp16doctor_entry"}


class ModelState:
    """Buffers, plain attributes such as step counters and caches, and the random generators."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(each, _attributes(each), dict(private.own_buffers(each))) for each in model.modules()]
        self._values = [(buffer, buffer.detach().clone()) for buffer in model.buffers()]
        held = (value for _, attributes, _ in self._modules for value in attributes.values())
        self._random = RandomState([value for value in held if isinstance(value, torch.Generator)])

    def restore(self) -> None:
        for module, attributes, buffers in self._modules:
            for added in vars(module).keys() - attributes.keys() - _TORCH_KEYS:
                del vars(module)[added]
            vars(module).update(attributes)
            private.own_buffers(module).clear()
            private.own_buffers(module).update(buffers)
        for buffer, value in self._values:
            # Through `.data`, so that a graph that saved the buffer stays valid.
            if buffer.shape == value.shape and buffer.dtype == value.dtype and 0 not in buffer.stride():
                buffer.data.copy_(value)
            else:
                buffer.data = value.clone()
        self._random.restore()


def _attributes(module: nn.Module) -> dict[str, object]:
    return {key: value for key, value in vars(module).items() if key not in _TORCH_KEYS}
