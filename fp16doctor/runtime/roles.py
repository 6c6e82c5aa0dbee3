"""Gives a module a role, through a subclass that looks and pickles like its own class."""

import functools
from typing import Any

from torch import nn

from fp16doctor.runtime import regions

_KEY = "_fp16doctor_role"
_RUNNERS = {
    "fp32": regions.run_fp32,
    "fp16": regions.run_fp16,
    "fp32-weights": regions.run_fp32_weights,
    "widened-weights": regions.run_widened_weights,
    "half": regions.run_half,
    "half-weights": regions.run_half_weights,
}


def role_of(module: nn.Module) -> str | None:
    return vars(module).get(_KEY)


def assign(module: nn.Module, role: str | None) -> None:
    cls = type(module)
    if role is not None:
        vars(module)[_KEY] = role
        if not hasattr(cls, _KEY):
            object.__setattr__(module, "__class__", _with_roles(cls))
    else:
        vars(module).pop(_KEY, None)
        # If FSDP has since put its class on top of ours, ours stays beneath it and does nothing.
        if _KEY in vars(cls):
            object.__setattr__(module, "__class__", cls.__bases__[0])


@functools.cache
def _with_roles(base: type[nn.Module]) -> type[nn.Module]:
    # `__call__`, not `forward`: trainers read forward's signature, and Accelerate replaces it on the instance.
    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        role = getattr(self, _KEY)
        if role is None:
            return base.__call__(self, *args, **kwargs)
        return _RUNNERS[role](base.__call__, self, (args, kwargs))

    def __reduce_ex__(self: nn.Module, protocol: Any) -> tuple[Any, ...]:
        return rebuild, (base,), self.__getstate__()

    # Transformers looks a model up by its class's printed name.
    looks = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    members = {"__call__": __call__, "__reduce_ex__": __reduce_ex__, _KEY: None}
    metaclass: Any = type(base)
    subclass: type[nn.Module] = metaclass(base.__name__, (base,), looks | members)
    return subclass


def rebuild(base: type[nn.Module]) -> nn.Module:
    """Pickled models name this function, so it cannot move."""
    return object.__new__(_with_roles(base))
