"""Module names as the bare model has them, through the wrappers that training adds."""

import sys
from collections.abc import Iterator

from torch import nn

from fp16doctor.errors import InputError
from fp16doctor.identity import IdentityDict
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.resolution import resolve
from fp16doctor.torch_support import private
from fp16doctor.torch_support.wrappers import is_wrapper

Named = list[tuple[str, nn.Module]]


def names_for(model: nn.Module, entries: dict[str, str]) -> Named:
    """The bare names, unless the map was written with the wrappers' names in it."""
    bare, wrapped = list(_bare_names(model, "")), list(model.named_modules(remove_duplicate=False))
    try:
        resolve(entries, bare)
    except InputError as error:
        try:
            resolve(entries, wrapped)
        except InputError:
            raise error from None
        return wrapped
    return bare


def named_modules_for(model: nn.Module, precision_map: PrecisionMap) -> Named:
    """The names that fit the map's `rescale` entries too."""
    return names_for(model, precision_map.modules or dict.fromkeys(precision_map.rescale, "fp16"))


def first_names(named: Named) -> IdentityDict[nn.Module, str]:
    names: IdentityDict[nn.Module, str] = IdentityDict()
    for name, module in named:
        names.setdefault(module, name)
    return names


def _bare_names(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    peft = sys.modules.get("peft")
    if is_wrapper(module) or private.is_checkpoint_or_fsdp1_wrapper(module):
        yield from _bare_names(next(module.children()), name)
    elif peft is not None and isinstance(module, peft.PeftModel):
        yield name, module
        yield from _bare_names(module.get_base_model(), name)
    elif peft is not None and isinstance(module, peft.utils.ModulesToSaveWrapper):
        for copy in (module.original_module, *module.modules_to_save.values()):
            yield from _bare_names(copy, name)
    else:
        yield name, module
        for key, child in private.children(module).items():
            if child is not None:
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
