"""Converts a model for inference in place, as `model.half()` does, but for the modules that a map keeps in FP32."""

import torch
from torch import Tensor, nn

from fp16doctor.identity import IdentitySet
from fp16doctor.runtime.stored_range import saturated
from fp16doctor.torch_support import private
from fp16doctor.torch_support.quantised import is_quantised
from fp16doctor.torch_support.tensors import has_values


class InferenceWeights:
    """Converts the weights until `restore`. That gives back their digits only if it `keeps_originals`."""

    def __init__(
        self, modules: list[nn.Module], fp32_modules: IdentitySet[nn.Module], dtype: torch.dtype, keeps_originals: bool
    ) -> None:
        self._keeps_originals = keeps_originals
        self._converted: dict[Tensor, tuple[torch.dtype, Tensor | None]] = {}
        halved = [module for module in modules if module not in fp32_modules]
        weights = [weight for module in halved for weight in _weights(module)]
        # A buffer that was kept wider than the weights on loading, such as rotary frequencies, stays so.
        loaded_in = {weight.dtype for weight in weights if weight.dim() > 1} or {torch.float32}
        buffers = (buffer for module in halved for buffer in private.own_buffers(module).values())
        for weight in weights:
            self._convert(weight, dtype)
        for buffer in (buffer for buffer in buffers if buffer is not None and buffer.dtype in loaded_in):
            self._convert_buffer(buffer, dtype)
        # Code that casts to a layer's dtype must not meet a third one. The map's own is widened at each call.
        for weight in (weight for module in fp32_modules for weight in _weights(module) if weight.dtype != dtype):
            self._convert(weight, torch.float32)

    def restore(self) -> None:
        """Give each converted tensor its old dtype."""
        for tensor, (dtype, original) in self._converted.items():
            tensor.data = tensor.data.to(dtype) if original is None else original.to(tensor.device)
        self._converted = {}

    def _convert_buffer(self, buffer: Tensor, dtype: torch.dtype) -> None:
        """Convert a buffer, and keep a mask finite. In a scan, it becomes just what `half()` would make of it."""
        original = buffer.data
        self._convert(buffer, dtype)
        is_checked = has_values(original) and original.dtype != dtype and not self._keeps_originals
        if is_checked and (buffer.isinf() & original.isfinite()).any():
            self._converted[buffer], buffer.data = (original.dtype, original), saturated(original, dtype)

    def _convert(self, tensor: Tensor, dtype: torch.dtype) -> None:
        if tensor.dtype != dtype:
            self._converted[tensor] = tensor.dtype, tensor.data if self._keeps_originals else None
            tensor.grad, tensor.data = None, tensor.data.to(dtype)


def _weights(module: nn.Module) -> list[Tensor]:
    own = module.named_parameters(recurse=False)
    return [
        weight for name, weight in own if weight.is_floating_point() and not (name == "weight" and is_quantised(module))
    ]
