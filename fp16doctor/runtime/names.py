"""Module names as the bare model has them, through the wrappers that training and PEFT add."""

import sys
from collections.abc import Iterator

from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.identity import IdentityDict
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.resolution import resolve
from fp16doctor.torch_support import private
from fp16doctor.torch_support.adapters import is_adapter_layer
from fp16doctor.torch_support.wrappers import is_wrapper, networks_in, without_wrappers

Named = list[tuple[str, nn.Module]]


def names_for(model: nn.Module, *entries: dict[str, str]) -> Named:
    """Each module with its name, in the first way of naming that fits these entries of a map.

    The bare names are tried first, then those of the wrappers, and then those of the one network in `model`.
    """
    errors = []
    for named in _ways_to_name(model):
        try:
            for table in entries:
                resolve(table, named)
        except InputError as error:
            errors.append(error)
        else:
            return named
    raise errors[0]


def _ways_to_name(model: nn.Module) -> Iterator[Named]:
    yield list(_bare_names(model, ""))
    yield list(model.named_modules(remove_duplicate=False))
    if len(networks := networks_in(without_wrappers(model))) == 1:
        yield list(_bare_names(networks[0], ""))


def named_modules_for(model: nn.Module, precision_map: PrecisionMap) -> Named:
    """The names that fit the map's `rescale` entries too."""
    return names_for(model, precision_map.modules, dict.fromkeys(precision_map.rescale, "fp16"))


def first_names(named: Named) -> IdentityDict[nn.Module, str]:
    """The one name by which we speak of each module, in findings and in the entries that we write.

    All parts of an adapter layer go by that layer's name, since the network has no others once it is merged.
    """
    names: IdentityDict[nn.Module, str] = IdentityDict()
    for name, module in named:
        for part in module.modules() if is_adapter_layer(module) else [module]:
            names.setdefault(part, name)
    return names


def trainable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    """By their bare names. A weight whose bare name is taken keeps the one that the model gives it."""
    bare: IdentityDict[nn.Parameter, str] = IdentityDict()
    for name, module in names_for(model):
        for key, weight in module.named_parameters(name, recurse=False):
            bare.setdefault(weight, key)
    weights: dict[str, nn.Parameter] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weights[bare[weight] if weight in bare and bare[weight] not in weights else name] = weight
    return weights


def _bare_names(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    peft = sys.modules.get("peft")
    children = {key: child for key, child in private.children(module).items() if child is not None}
    if is_wrapper(module) or private.is_checkpoint_or_fsdp1_wrapper(module):
        yield from _bare_names(next(module.children()), name)
        return
    if peft is not None and isinstance(module, peft.utils.ModulesToSaveWrapper):
        for copy in (*module.modules_to_save.values(), module.original_module):
            yield from _bare_names(copy, name)
        return
    yield name, module
    if peft is not None and isinstance(module, (peft.PeftModel, peft.PeftMixedModel)):
        # Its other children, such as a prompt encoder, keep their names.
        del children["base_model"]
        network = module.get_base_model() if isinstance(module, peft.PeftModel) else module.base_model.model
        yield from _bare_names(network, name)
    elif peft is not None and isinstance(module, peft.tuners.tuners_utils.BaseTuner):
        yield from _bare_names(children.pop("model"), name)
    for key, child in children.items():
        yield from _bare_names(child, f"{name}.{key}" if name else key)


def weighted_children(module: nn.Module) -> Iterator[nn.Module]:
    """The children that are called and have weights. The others are cheap, and would only add casts."""
    for child in module.children():
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from weighted_children(child)
        elif isinstance(child, (nn.ParameterList, nn.ParameterDict)) or isinstance(module, nn.MultiheadAttention):
            continue
        elif next(child.parameters(), None) is not None:
            yield child
