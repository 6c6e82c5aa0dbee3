"""Finds and maps the tensors in nested containers, including any type that is registered with torch's pytree."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values

# A container's items, and a function that makes another container of its kind from new items.
Parts = tuple[list[Any], Callable[[list[Any]], Any]]


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif (parts := parts_of(value)) is not None:
        for item in parts[0]:
            yield from tensors_in(item)


def measurable_in(value: Any) -> Iterator[Tensor]:
    """The floating-point tensors in a module's output, as they are outside any `torch.func` transform."""
    return filter(has_values, map(private.untransformed, tensors_in(value)))


def are_finite(value: Any) -> bool:
    """Whether each tensor's maximum is finite, with one read from the device. So -inf passes as a mask's value.

    A tensor that is -inf throughout does not pass.
    """
    with private.without_modes():
        peaks = [tensor.detach().amax().double() for tensor in measurable_in(value)]
        return not peaks or bool(torch.stack([peak.to(peaks[0].device) for peak in peaks]).isfinite().all())


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, copies: list[tuple[Any, Any]] | None = None) -> Any:
    """Apply `change` to each tensor in `value`.

    Unlike `tree_map`, this keeps any container in which nothing changes, since a module may fill a cache that it is
    handed. `copies` collects (original, copy) for everything that was replaced, innermost first.
    """
    copies = [] if copies is None else copies
    if isinstance(value, Tensor):
        result = change(value)
        if result is value:
            return value
    elif (parts := parts_of(value)) is not None:
        # Changes are detected by counting, since torch.compile cannot compare containers by identity.
        count = len(copies)
        items = [map_tensors(change, item, copies) for item in parts[0]]
        if len(copies) == count:
            return value
        result = parts[1](items)
    else:
        return value
    copies.append((value, result))
    return result


def parts_of(value: Any) -> Parts | None:
    """Split one level of a container into its items and a function that rebuilds it. None for a leaf.

    Pytree takes unregistered subclasses and dataclasses for leaves, and users' batches are often of such types.
    """
    if (registered := private.pytree_parts(value)) is not None:
        return registered
    if isinstance(value, (tuple, list)):
        return list(value), type(value)
    if isinstance(value, MutableMapping):
        return list(value.values()), functools.partial(_with_values, value)
    if hasattr(type(value), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value) if field.init]
        return [getattr(value, name) for name in names], functools.partial(_with_fields, type(value), names)
    return None


def _with_fields(cls: type, names: list[str], values: list[Any]) -> Any:
    return cls(**dict(zip(names, values, strict=True)))


def _with_values(mapping: MutableMapping[Any, Any], values: list[Any]) -> Any:
    result = copy.copy(mapping)
    result.update(dict(zip(mapping, values, strict=True)))
    return result
