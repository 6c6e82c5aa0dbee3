"""Tensors inside tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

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
    copies = [] if copies is None else copies
    # By counting, since torch.compile cannot ask whether two containers are the same object.
    count = len(copies)
    result: Any
    if isinstance(value, Tensor):
        result = change(value)
        if result is value:
            return value
    elif isinstance(value, (tuple, list)):
        items = [map_tensors(change, item, copies) for item in value]
        if len(copies) == count:
            return value
        result = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, MutableMapping) or _is_record(value):
        named = value if isinstance(value, MutableMapping) else _fields(value)
        mapped = {key: map_tensors(change, item, copies) for key, item in named.items()}
        if len(copies) == count:
            return value
        result = _rebuilt(value, mapped)
    else:
        return value
    copies.append((value, result))
    return result


def _rebuilt(original: Any, items: dict[Any, Any]) -> Any:
    if type(original) is dict:
        return items
    if _is_record(original):
        return type(original)(**(_fields(original) | items))
    result = copy.copy(original)
    result.update(items)
    return result


def _is_record(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")


def _fields(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record) if field.init}
