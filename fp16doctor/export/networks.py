"""Prepares a model for export: removes its wrappers, checks its weights and merges its adapters."""

import sys
from typing import Any

import torch
from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.formats import FP16
from fp16doctor.torch_support.adapters import is_adapter_layer
from fp16doctor.torch_support.quantised import is_quantised
from fp16doctor.torch_support.tensors import has_values, is_plain
from fp16doctor.torch_support.wrappers import without_wrappers

QUANTISED = "Quantised weights cannot take a factor. Export the model as it is before quantising, and then quantise it."


def bare(model: Any) -> nn.Module:
    """The model without DataParallel, compile or PEFT wrappers. Adapters stay in their layers, and act as before."""
    model = without_wrappers(model)
    if _is_peft_model(model):
        if model.active_peft_config.is_prompt_learning:
            raise InputError("A learnt prompt cannot be merged into the weights. Export the base model.")
        return bare(model.get_base_model())
    found: nn.Module = model
    return found


def check_weights(model: nn.Module) -> None:
    """Raise InputError unless all the model's state is ordinary tensors, with its weights in floating point."""
    for name, module in model.named_modules():
        is_packed = any(not has_values(one) and one.element_size() == 1 for one in module.parameters(recurse=False))
        is_torchs = type(module).__module__.startswith("torch.ao.nn") and "quantized" in type(module).__module__
        if is_quantised(module) or is_packed or is_torchs or getattr(module, "hf_quantizer", None) is not None:
            raise InputError(f"{name or 'The model'} is quantised. {QUANTISED}")
    for name, value in model.state_dict().items():
        if not is_plain(value) or value.is_quantized:
            kind = "offloaded" if getattr(value, "is_meta", False) else f"a {type(value).__name__}"
            raise InputError(f"{name} is {kind}. Only dense tensors in memory, unquantised, can be exported.")


def merge_adapters(model: nn.Module) -> bool:
    """Merge LoRA and similar adapters into the weights, in place. Returns whether there were any."""
    has_merged = False
    for name, child in list(model.named_children()):
        if (merged := _merged(child)) is not child:
            setattr(model, name, merged)
        has_merged |= merge_adapters(merged) or merged is not child
    # While these attributes are set, `save_pretrained` writes only the adapters.
    if has_merged and vars(model).pop("_hf_peft_config_loaded", False):
        vars(model).pop("peft_config", None)
    return has_merged


def _merged(module: Any) -> Any:
    """The plain module that replaces an adapter layer or a PEFT wrapper. Any other module is returned as it is."""
    try:
        if hasattr(type(module), "unload_and_optionally_merge_module"):
            return module.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
        if is_adapter_layer(module):
            if not module.merged and not module.disable_adapters:
                _merge(module)
            return _merged(module.get_base_layer())
    except (NotImplementedError, ValueError) as error:
        raise InputError(f"The adapter {type(module).__name__} cannot be merged into the weights: {error}") from None
    return bare(module) if _is_peft_model(module) else module


def _merge(layer: Any) -> None:
    """Merge one adapter layer into its base layer.

    Bfloat16 would round most of a small update away, so such a weight is merged in FP32, and then kept in FP16 if it
    fits.
    """
    coarse = [weight for weight in layer.get_base_layer().parameters() if weight.dtype == torch.bfloat16]
    for weight in coarse:
        weight.data = weight.data.float()
    layer.merge(safe_merge=True)
    for weight in coarse:
        if FP16.smallest_normal < weight.abs().max() < FP16.largest:
            weight.data = weight.data.half()


def _is_peft_model(module: nn.Module) -> bool:
    return (peft := sys.modules.get("peft")) is not None and isinstance(module, peft.PeftModel)
