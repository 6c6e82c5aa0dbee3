"""Converts a model's weights to FP16, and back."""

import torch
from torch import Tensor, nn

from fp16doctor.errors import InputError
from fp16doctor.identity import IdentitySet
from fp16doctor.runtime.half_buffers import HalfBuffers
from fp16doctor.runtime.parallel import is_sharded
from fp16doctor.runtime.weight_copies import CopiedWeights
from fp16doctor.torch_support import private
from fp16doctor.torch_support.quantised import is_quantised
from fp16doctor.torch_support.tensors import restore_fp32
from fp16doctor.torch_support.wrappers import is_wrapper


def refuse_if_wrapped(model: nn.Module, mode: str) -> None:
    """Raise InputError if a wrapper has seen the weights' dtype already, or if some weights do not exist yet."""
    if is_sharded(model) or any(is_wrapper(part) or private.is_compiled_in_place(part) for part in model.modules()):
        raise InputError(f"Mode {mode!r} converts the weights, so call apply() before DDP, FSDP or torch.compile.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError(
            f"Mode {mode!r} converts the weights, and a lazy layer has none yet. Call the model once first."
        )


def with_tied_owners(fp32_modules: IdentitySet[nn.Module], modules: list[nn.Module]) -> IdentitySet[nn.Module]:
    """Add the modules that share a weight with these. That weight stays FP32, so they must compute in it too."""
    while True:
        kept = {weight for module in fp32_modules for weight in module.parameters(recurse=False)}
        others = (module for module in modules if module not in fp32_modules)
        joining = [module for module in others if kept.intersection(module.parameters(recurse=False))]
        if not joining:
            return fp32_modules
        fp32_modules = IdentitySet([*fp32_modules, *joining])


class HalfWeights:
    """Stores the given modules' weights and constant buffers in FP16, until `restore()`.

    The trainable weights of those `left_in_fp32` are not converted. They are narrowed at each call instead.
    """

    def __init__(self, modules: list[nn.Module], left_in_fp32: IdentitySet[nn.Module]) -> None:
        # The values as they were, until an optimizer takes or drops them.
        self.originals: dict[Tensor, Tensor] = {}
        self.left_in_fp32 = left_in_fp32
        self.buffers = HalfBuffers(modules)
        # The modules that hold something in FP16, and so need FP16 arguments.
        self.owners: IdentitySet[nn.Module] = IdentitySet(self.buffers.owners())
        self._dtypes: dict[Tensor, torch.dtype] = {}
        for module in modules:
            for weight in module.parameters(recurse=False):
                is_wide = weight.dtype in (torch.float32, torch.bfloat16) and not is_quantised(module)
                if is_wide and not (module in left_in_fp32 and weight.requires_grad):
                    self.originals[weight], self._dtypes[weight] = weight.data, weight.dtype
                    weight.grad, weight.data = None, weight.data.half()
                if is_wide or weight.dtype == torch.float16:
                    self.owners.add(module)
        halves = (weight for module in modules for weight in module.parameters(recurse=False))
        self._copies = CopiedWeights([weight for weight in halves if weight.dtype == torch.float16])

    def restore(self) -> None:
        """Give the weights and buffers their old dtypes, with all the digits that are still known."""
        self._copies.close()
        for weight, dtype in self._dtypes.items():
            original = self.originals.pop(weight, None)
            values = restore_fp32(weight.data, original)
            # Into the old memory, which whoever lent us the model may still be holding.
            fits = original is not None and (original.dtype, original.device, original.shape) == (
                dtype,
                values.device,
                values.shape,
            )
            weight.grad, weight.data = (
                None,
                original.copy_(values) if fits and original is not None else values.to(dtype),
            )
        self._dtypes = {}
        self.buffers.restore()
