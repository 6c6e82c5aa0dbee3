"""Takes a call's arguments apart, so that they can be put together again around other tensors."""

import copy
import functools
from collections.abc import Callable, Iterator, MutableMapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.torch_support.trees import parts_of

# Rebuilds a value from the results of earlier calls. Templates are partials, not closures, so that a tape pickles.
Template = Callable[[Any], Any]

# How far to look into objects that are not containers, such as a graph of PyG's or a cache.
_MOST_OBJECT_DEPTH = 3
# An object with no tensors and more items than this is a vocabulary or a dataset, and no cache.
_MOST_ITEMS = 256
_COPYING = ("__new__", "__reduce_ex__", "__reduce__", "__getstate__")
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
    """A template that rebuilds `value`. `for_leaf` supplies one for each tensor, and each value not taken apart."""
    if isinstance(value, slice):
        bounds = [template_of(bound, for_leaf, depth) for bound in (value.start, value.stop, value.step)]
        return functools.partial(_built, _slice, bounds)
    # A mapping is copied, since the script may pop a key from it later.
    if not isinstance(value, Tensor) and (
        parts := parts_of(copy.copy(value) if isinstance(value, MutableMapping) else value)
    ):
        return functools.partial(_built, parts[1], [template_of(item, for_leaf, depth) for item in parts[0]])
    if isinstance(value, Tensor) or not depth or not _is_open(value):
        return for_leaf(value)
    is_empty = next(tensors_within(value, depth), None) is None
    if is_empty and not _is_small(value):
        return for_leaf(value)
    shell, attributes = copy.copy(value), template_of(dict(vars(value)), for_leaf, depth - 1)
    copied = functools.partial(_built, functools.partial(_with_attributes, shell), [attributes])
    return functools.partial(_unless_filled, value, copied) if is_empty else copied


def fixed(value: Any) -> Template:
    """The template that gives this very value."""
    return functools.partial(_first, value)


def _first(value: Any, _: Any) -> Any:
    return value


def _built(build: Callable[[list[Any]], Any], items: list[Template], results: Any) -> Any:
    return build([item(results) for item in items])


def _slice(bounds: list[Any]) -> slice:
    return slice(*bounds)


def _with_attributes(shell: Any, attributes: list[dict[str, Any]]) -> Any:
    made = copy.copy(shell)
    vars(made).update(*attributes)
    return made


def _unless_filled(value: Any, copied: Template, results: Any) -> Any:
    """The original object while it still holds no tensor, or else a copy of its empty state, as a KV cache needs."""
    return value if next(tensors_within(value), None) is None else copied(results)


def _is_small(value: Any) -> bool:
    """Whether the object is cheap and safe to copy."""
    sizes = (len(one) for one in (vars(value), *vars(value).values()) if isinstance(one, (list, dict)))
    # An object that customises copying, such as a file, a lock or a logger, has state outside its `__dict__`.
    copies_plainly = all(getattr(type(value), name) is getattr(object, name) for name in _COPYING)
    return max(sizes) <= _MOST_ITEMS and copies_plainly


def _is_open(value: Any) -> bool:
    """Whether to look for tensors among this object's attributes."""
    return not isinstance(value, _OPAQUE) and isinstance(getattr(value, "__dict__", None), dict)
