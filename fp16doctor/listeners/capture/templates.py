"""Takes a call's arguments apart, so that they can be put together again around other tensors."""

import copy
from collections.abc import Callable, Iterator, MutableMapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.torch_support.trees import parts_of

# Makes a value from the results of the calls before it.
Template = Callable[[Any], Any]

# How far to look into objects that are not containers, such as a graph of PyG's or a cache.
_MOST_OBJECT_DEPTH = 3
_OPAQUE = (nn.Module, torch.optim.Optimizer, type, ModuleType, FunctionType, MethodType)


def tensors_within(value: Any, depth: int = _MOST_OBJECT_DEPTH) -> Iterator[Tensor]:
    """Like `tensors_in`, but also among an object's attributes."""
    if isinstance(value, Tensor):
        yield value
    elif (parts := parts_of(value)) is not None:
        for item in parts[0]:
            yield from tensors_within(item, depth)
    elif depth and _is_open(value):
        yield from tensors_within(list(vars(value).values()), depth - 1)


def template_of(value: Any, for_leaf: Callable[[Any], Template], depth: int = _MOST_OBJECT_DEPTH) -> Template:
    """`for_leaf` is given each tensor, and each other value that holds none."""
    if isinstance(value, slice):
        bounds = template_of([value.start, value.stop, value.step], for_leaf, depth)
        return lambda results: slice(*bounds(results))
    # The script may go on to pop a key.
    if not isinstance(value, Tensor) and (
        parts := parts_of(copy.copy(value) if isinstance(value, MutableMapping) else value)
    ):
        items, rebuild = [template_of(item, for_leaf, depth) for item in parts[0]], parts[1]
        return lambda results: rebuild([item(results) for item in items])
    if isinstance(value, Tensor) or next(tensors_within(value, depth), None) is None:
        return for_leaf(value)
    shell, attributes = copy.copy(value), template_of(dict(vars(value)), for_leaf, depth - 1)

    def rebuilt(results: Any) -> Any:
        made = copy.copy(shell)
        vars(made).update(attributes(results))
        return made

    return rebuilt


def _is_open(value: Any) -> bool:
    return not isinstance(value, _OPAQUE) and isinstance(getattr(value, "__dict__", None), dict)
