"""Finds a script's models as it calls them, and gives each a name that is the same in every run."""

from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn

from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.torch_support.frames import users_frames
from fp16doctor.torch_support.wrappers import without_wrappers


def owner_of(module: nn.Module) -> nn.Module | None:
    """The model that the script means by calling `module`, which may be only a part of it, as `model.encoder` is.

    None for a module with no weights outside any model, such as a criterion, and while a model is being built.
    """
    module, methods, variables = without_wrappers(module), list[nn.Module](), IdentitySet[nn.Module]()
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


class Prefixes:
    """A model goes by its class's name. The second of a class to be called is `Name#2`."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def next_for(self, model: nn.Module) -> str:
        name = type(model).__name__
        self._counts[name] += 1
        return name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"


def as_one_model(models: Sequence[nn.Module], prefixes: IdentityDict[nn.Module, str]) -> nn.Module:
    """A single model keeps its bare names."""
    return models[0] if len(models) == 1 else nn.ModuleDict({prefixes[model]: model for model in models})


def _modules_among(values: list[object]) -> Iterator[nn.Module]:
    # By type, since `isinstance` would wake a lazy proxy.
    return (without_wrappers(value) for value in values if issubclass(type(value), nn.Module))  # type: ignore[arg-type]


def _contains(model: nn.Module, module: nn.Module) -> bool:
    return any(part is module for part in model.modules())


def _trainable_count(model: nn.Module) -> int:
    return sum(weight.requires_grad for weight in model.parameters())
