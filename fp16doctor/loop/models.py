"""Finds a script's models as it calls them, and gives each a name that is the same in every run."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.identity import IdentitySet
from fp16doctor.loop import holders
from fp16doctor.torch_support.frames import users_frames
from fp16doctor.torch_support.wrappers import down_to_data_parallel, networks_in, without_wrappers

_UNKNOWN = object()


class Models:
    """Knows the model that each called module belongs to, and keeps none of them alive."""

    def __init__(self) -> None:
        # For each module, a weak reference to its model, or None.
        self._owners = WeakIdKeyDictionary()
        self._prefixes = WeakIdKeyDictionary()
        self._counts: Counter[str] = Counter()
        # For each module that has been judged, whether it only holds a model.
        self._holds = WeakIdKeyDictionary()
        # Given a holder and a network in it, says whether a map's names start from the holder, which is then the model.
        self.is_named_from: Callable[[nn.Module, nn.Module], bool] = lambda holder, network: False

    def of(self, module: nn.Module) -> nn.Module | None:
        """The model that a called module belongs to.

        None for a criterion, for a module that only holds a model, and while a model is being built.
        """
        model = self._of(bare := without_wrappers(module))
        is_split = isinstance(wrapper := down_to_data_parallel(module), nn.DataParallel) and len(wrapper.device_ids) > 1
        if model is None and is_split and self.is_holder(bare):
            # Only replicas are called from here on, so the holder's call stands for that of its network.
            return next(filter(None, map(self._of, networks_in(bare))), None)
        return model

    def _of(self, module: nn.Module) -> nn.Module | None:
        if (owner := self._owners.get(module, _UNKNOWN)) is None:
            return None
        model: nn.Module | None = None if owner is _UNKNOWN else owner()
        if model is None and (model := self._owner_of(module)) is not None:
            self._owners.update((part, weakref.ref(model)) for part in model.modules())
            self.prefix_of(model)
        if self.is_holder(module) or (model is None and next(module.parameters(), None) is None):
            self._owners[module] = model = None
        return model

    def known_owner(self, module: nn.Module) -> nn.Module | None:
        """The model that `of` has found the module to be a part of. This runs none of the module's code."""
        owner = self._owners.get(module)
        return None if owner is None else owner()

    def is_holder(self, module: nn.Module) -> bool:
        """Whether `of` has found that the module only holds a model, so that its code is the loop's own."""
        return bool(self._holds.get(without_wrappers(module)))

    def prefix_of(self, model: nn.Module) -> str:
        """The model's name in a map, which is that of its class. The second of a class to be called is `Name#2`."""
        if model not in self._prefixes:
            name = type(model).__name__
            self._counts[name] += 1
            self._prefixes[model] = name if self._counts[name] == 1 else f"{name}#{self._counts[name]}"
        return str(self._prefixes[model])

    def _owner_of(self, module: nn.Module) -> nn.Module | None:
        """The model that the script means by calling `module`, which may be only a part, as `model.encoder` is."""
        methods, variables = list[tuple[nn.Module, str]](), IdentitySet[nn.Module]()
        for frame in users_frames():
            names = holders.variables_of(frame)
            if isinstance(caller := names.get("self"), nn.Module):
                if frame.f_code.co_name == "__init__":
                    return None
                methods.append((caller, frame.f_code.co_name))
            variables |= IdentitySet(_modules_among([*names.values(), *frame.f_globals.values()]))
        # The outermost module whose method is calling, as a `training_step` does.
        callers = (one for one, method in reversed(methods) if _contains(one, module) and self._is_model(one, method))
        if (owner := next(callers, None)) is None:
            if not self._is_model(module, "forward"):
                return None
            # A criterion or a pipeline may hold the model too, and adds no trainable weight to it.
            around = [one for one in variables if _contains(one, module) and not self.is_holder(one)] or [module]
            owner = min(around, key=lambda model: (-_trainable_count(model), len(list(model.modules()))))
        is_parametrization = isinstance(owner, nn.utils.parametrize.ParametrizationList)
        return None if is_parametrization or next(owner.parameters(), None) is None else without_wrappers(owner)

    def _is_model(self, module: nn.Module, method: str) -> bool:
        """Whether `module`, whose `method` is being called, is a model, and not a holder that has no part in names."""
        if module not in self._holds:
            set_up = holders.set_up_by_a_trainer(module)
            networks = set_up or (holders.under_a_loss(module) if method == "forward" else [])
            is_named = any(self.is_named_from(module, network) for network in networks)
            # A trainer's autocast is inside the holder, so its call is followed into, whichever way the names go.
            self._holds[module] = bool(set_up or (networks and not is_named))
            if is_named:
                self._owners.update((part, weakref.ref(module)) for part in module.modules())
        return not self._holds[module] or self._owners.get(module) is not None


def as_one_model(models: dict[str, nn.Module]) -> nn.Module:
    """One module for all these models, each under its prefix. A single model keeps its bare names."""
    return next(iter(models.values())) if len(models) == 1 else nn.ModuleDict(models)


def _modules_among(values: list[object]) -> Iterator[nn.Module]:
    # By type, since `isinstance` would wake a lazy proxy.
    return (without_wrappers(value) for value in values if issubclass(type(value), nn.Module))  # type: ignore[arg-type]


def _contains(model: nn.Module, module: nn.Module) -> bool:
    return any(part is module for part in model.modules())


def _trainable_count(model: nn.Module) -> int:
    return sum(weight.requires_grad for weight in model.parameters())
