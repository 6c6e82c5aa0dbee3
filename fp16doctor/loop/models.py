"""Finds a script's models as it calls them, and gives each a name that is the same in every run."""

import weakref
from collections import Counter
from collections.abc import Iterator

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.identity import IdentitySet
from fp16doctor.torch_support.frames import users_frames
from fp16doctor.torch_support.wrappers import without_wrappers

_UNKNOWN = object()


class Models:
    """Knows the model that each called module belongs to, and keeps none of them alive."""

    def __init__(self) -> None:
        # For each module, a weak reference to its model, or None.
        self._owners = WeakIdKeyDictionary()
        self._prefixes = WeakIdKeyDictionary()
        self._counts: Counter[str] = Counter()

    def of(self, module: nn.Module) -> nn.Module | None:
        """None for a weightless module outside any model, such as a criterion, and while a model is being built."""
        module = without_wrappers(module)
        if (owner := self._owners.get(module, _UNKNOWN)) is None:
            return None
        model: nn.Module | None = None if owner is _UNKNOWN else owner()
        if model is None and (model := _owner_of(module)) is not None:
            self._owners.update((part, weakref.ref(model)) for part in model.modules())
            self.prefix_of(model)
        elif model is None and next(module.parameters(), None) is None:
            self._owners[module] = None
        return model

    def prefix_of(self, model: nn.Module) -> str:
        """A model goes by its class's name. The second of a class to be called is `Name#2`."""
        if model not in self._prefixes:
            name = type(model).__name__
            self._counts[name] += 1
            self._prefixes[model] = name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"
        return str(self._prefixes[model])


def _owner_of(module: nn.Module) -> nn.Module | None:
    """The model that the script means by calling `module`, which may be only a part of it, as `model.encoder` is."""
    methods, variables = list[nn.Module](), IdentitySet[nn.Module]()
    for frame in users_frames():
        names = frame.f_locals
        if isinstance(caller := names.get("self"), nn.Module):
            if frame.f_code.co_name == "__init__":
                return None
            methods.append(caller)
        variables |= IdentitySet(_modules_among([*names.values(), *frame.f_globals.values()]))
    # The outermost module whose method is calling, as a `training_step` does.
    owner = next((model for model in reversed(methods) if _contains(model, module)), None)
    if owner is None:
        # A criterion or a pipeline may hold the model too, and adds no trainable weight to it.
        holders = [model for model in variables if _contains(model, module)] or [module]
        owner = min(holders, key=lambda model: (-_trainable_count(model), len(list(model.modules()))))
    is_parametrization = isinstance(owner, nn.utils.parametrize.ParametrizationList)
    return None if is_parametrization or next(owner.parameters(), None) is None else without_wrappers(owner)


def as_one_model(models: dict[str, nn.Module]) -> nn.Module:
    """Several models go under their prefixes. A single one keeps its bare names."""
    return next(iter(models.values())) if len(models) == 1 else nn.ModuleDict(models)


def _modules_among(values: list[object]) -> Iterator[nn.Module]:
    # By type, since `isinstance` would wake a lazy proxy.
    return (without_wrappers(value) for value in values if issubclass(type(value), nn.Module))  # type: ignore[arg-type]


def _contains(model: nn.Module, module: nn.Module) -> bool:
    return any(part is module for part in model.modules())


def _trainable_count(model: nn.Module) -> int:
    return sum(weight.requires_grad for weight in model.parameters())
