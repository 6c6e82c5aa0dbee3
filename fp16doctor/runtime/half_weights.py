"""Converts a model's weights to FP16, and back."""

import torch
from torch import Tensor, nn

from fp16doctor.errors import InputError
from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.runtime.names import is_wrapper
from fp16doctor.runtime.parallel import is_sharded
from fp16doctor.torch_support import private


def refuse_if_wrapped(model: nn.Module, mode: str) -> None:
    if is_sharded(model) or any(is_wrapper(part) or private.is_compiled_in_place(part) for part in model.modules()):
        raise InputError(f"Mode {mode!r} converts the weights, so call apply() before DDP, FSDP or torch.compile.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(
            f"Mode {mode!r} converts the weights, and a lazy layer has none yet. Call the model once first."
        )


def with_tied_owners(fp32_modules: IdentitySet[nn.Module], modules: list[nn.Module]) -> IdentitySet[nn.Module]:
    """A tied parameter stays FP32 if any owner does, and its other owners must then compute in FP32 too."""
    while True:
        kept = {weight for module in fp32_modules for weight in module.parameters(recurse=False)}
        others = (module for module in modules if module not in fp32_modules)
        joining = [module for module in others if kept.intersection(module.parameters(recurse=False))]
        if not joining:
            return fp32_modules
        fp32_modules = IdentitySet([*fp32_modules, *joining])


class HalfWeights:
    """Stores the given modules' weights and buffers in FP16, until `restore()`."""

    def __init__(self, modules: list[nn.Module]) -> None:
        # The FP32 values as they were, until an optimizer takes or drops them.
        self.originals: dict[Tensor, Tensor] = {}
        self.owners: IdentitySet[nn.Module] = IdentitySet()
        self._weights: list[Tensor] = []
        self._buffers: IdentityDict[nn.Module, dict[str, Tensor]] = IdentityDict()
        for module in modules:
            self._convert(module)

    def _convert(self, module: nn.Module) -> None:
        for weight in module.parameters(recurse=False):
            if weight.dtype == torch.float32:
                self.originals[weight] = weight.data
                self._weights.append(weight)
                weight.grad, weight.data = None, weight.data.half()
            if weight.dtype == torch.float16:
                self.owners.add(module)
        table = private.own_buffers(module)
        for name, buffer in table.items():
            if buffer is not None and buffer.dtype == torch.float32:
                self._buffers.setdefault(module, {})[name] = buffer
                table[name] = buffer.half()
                self.owners.add(module)

    def restore_buffers(self, module: nn.Module) -> None:
        table = private.own_buffers(module)
        for name, original in self._buffers.pop(module, {}).items():
            table[name] = widest_known(table[name], original)

    def restore(self) -> None:
        for weight in self._weights:
            weight.grad, weight.data = None, widest_known(weight.data, self.originals.pop(weight, None))
        self._weights = []
        for module in list(self._buffers):
            self.restore_buffers(module)


def widest_known(value: Tensor, original: Tensor | None) -> Tensor:
    """The FP32 original, if `value` is still its rounding."""
    if original is not None and torch.equal(original.to(value), value):
        return original.to(value.device)
    return value.float()
