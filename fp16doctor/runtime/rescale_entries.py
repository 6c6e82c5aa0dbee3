"""From a map's `rescale` entries to each module's factors. One that would change the mathematics is refused."""

import sys
from typing import Any

from torch import nn

from fp16doctor.errors import InputError, suggestion
from fp16doctor.identity import IdentityDict
from fp16doctor.records.resolution import is_within, matching
from fp16doctor.runtime.names import Named
from fp16doctor.runtime.rescaling import Factors
from fp16doctor.torch_support.quantised import is_quantised

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def factors_by_module(entries: dict[str, dict[str, float]], named: Named) -> IdentityDict[nn.Module, Factors]:
    """Each module's factors, whatever the order of the entries. Raises InputError for one that cannot be honoured."""
    found: IdentityDict[nn.Module, Factors] = IdentityDict()
    sources: IdentityDict[nn.Module, str] = IdentityDict()
    # Exact names come first, since one beats any pattern.
    for entry, hits in matching(entries, named):
        # A PEFT model and the model inside it both go by the root's name, and one factor must not count twice.
        pairs = hits[-1 if not entry else 0 :]
        if not pairs:
            raise InputError(f"The map's rescale entry {entry!r} matches no module.{suggestion(entry, dict(named))}")
        for name, module in pairs:
            rival = sources.setdefault(module, entry)
            if "*" in entry and "*" not in rival:
                continue
            if entries[rival] != entries[entry]:
                raise InputError(f"The map's rescale entries {rival!r} and {entry!r} give {name!r} different factors.")
            if reason := refusal(entries[entry], name, module, named):
                raise InputError(f"The map cannot rescale {name or '(root)'}: {reason}.")
            found[module] = dict(entries[entry])
    for module, factor in [(module, factors["gradient"]) for module, factors in found.items() if "gradient" in factors]:
        for inner in list(module.modules())[1:]:
            factors = found.setdefault(inner, {})
            factors["enclosing"] = factors.get("enclosing", 1.0) * factor
    return found


def refusal(factors: dict[str, float], name: str, module: nn.Module, named: Named) -> str | None:
    """Why these factors would change what the module computes, or None if they would not."""
    if type(module).forward is nn.Module.forward or isinstance(
        module, nn.modules.linear.NonDynamicallyQuantizableLinear
    ):
        return f"a {type(module).__name__} is never called"
    if "output" in factors and not is_linear(module):
        return f'"output" is for linear and convolution layers, and a {type(module).__name__} may compute anything'
    inner = {id(part) for part in list(module.modules())[1:]} if "gradient" in factors else set()
    own_names = [other for other, part in named if part is module]
    shared = (
        other for other, part in named if id(part) in inner and not any(is_within(other, own) for own in own_names)
    )
    return next((f"its part {other} is also used outside it" for other in shared), None)


def is_linear(module: nn.Module) -> bool:
    """Whether dividing its input and its bias by a number divides its output by that number."""
    lora = sys.modules.get("peft.tuners.lora")
    if lora is not None and isinstance(module, lora.LoraLayer):
        return is_linear(module.get_base_layer())
    layers: tuple[Any, ...] = (
        *_LAYERS,
        *filter(None, [getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)]),
    )
    is_stock = any(isinstance(module, layer) and type(module).forward is layer.forward for layer in layers)
    # A bias that is computed, as a pruned one is, cannot be divided where it is stored.
    has_own_bias = getattr(module, "bias", None) is None or "bias" in dict(module.named_parameters(recurse=False))
    return (is_stock or is_quantised(module)) and (has_own_bias or getattr(module, "_is_fsdp_managed_module", False))
