"""Tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif _is_record(value):
        yield from tensors_in(list(_fields(value).values()))


def map_tensors(change: Callable[[Tensor], Tensor], value: Any, copies: list[tuple[Any, Any]] | None = None) -> Any:
    """Apply `change` throughout. A container in which nothing changes is returned itself.

    `copies` collects (original, copy) for everything that was replaced, innermost first.
    """
    if isinstance(value, Tensor):
        result = change(value)
    elif isinstance(value, (tuple, list)):
        result = _map_sequence(change, value, copies)
    elif isinstance(value, MutableMapping) or _is_record(value):
        result = _map_named(change, value, copies)
    else:
        return value
    if copies is not None and result is not value:
        copies.append((value, result))
    return result


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float16 else tensor


def narrow(tensor: Tensor) -> Tensor:
    return tensor.half() if tensor.dtype == torch.float32 else tensor


def _map_sequence(change: Callable[[Tensor], Tensor], value: Any, copies: list[tuple[Any, Any]] | None) -> Any:
    items = [map_tensors(change, item, copies) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _map_named(change: Callable[[Tensor], Tensor], value: Any, copies: list[tuple[Any, Any]] | None) -> Any:
    is_mapping = isinstance(value, MutableMapping)
    changed = {}
    for key, old in (value if is_mapping else _fields(value)).items():
        new = map_tensors(change, old, copies)
        if new is not old:
            changed[key] = new
    if not changed:
        return value
    if type(value) is dict:
        return {**value, **changed}
    if _is_record(value):
        return type(value)(**{**_fields(value), **changed})
    result = copy.copy(value)
    result.update(changed)
    return result


def _is_record(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}
