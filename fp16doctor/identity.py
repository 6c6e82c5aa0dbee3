"""A dict and a set that tell their keys apart by identity.

A module cannot be an ordinary key: a torchmetrics metric's hash changes with its state, and its `==` builds a metric.
"""

from collections.abc import Iterable, Iterator, MutableMapping, MutableSet
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class IdentityDict(MutableMapping[Key, Value]):
    """A dict keyed by identity. It keeps its keys alive, and in insertion order."""

    def __init__(self, items: Iterable[tuple[Key, Value]] = ()) -> None:
        self._items = {id(key): (key, value) for key, value in items}

    def __getitem__(self, key: Key) -> Value:
        return self._items[id(key)][1]

    def __setitem__(self, key: Key, value: Value) -> None:
        self._items[id(key)] = key, value

    def __delitem__(self, key: Key) -> None:
        del self._items[id(key)]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._items

    def __iter__(self) -> Iterator[Key]:
        return (key for key, _ in self._items.values())

    def __len__(self) -> int:
        return len(self._items)


class IdentitySet(MutableSet[Key]):
    """A set that compares by identity. It keeps its members alive, and in insertion order."""

    def __init__(self, members: Iterable[Key] = ()) -> None:
        self._members = {id(member): member for member in members}

    def add(self, value: Key) -> None:
        self._members[id(value)] = value

    def discard(self, value: Key) -> None:
        self._members.pop(id(value), None)

    def __contains__(self, value: object) -> bool:
        return id(value) in self._members

    def __iter__(self) -> Iterator[Key]:
        return iter(self._members.values())

    def __len__(self) -> int:
        return len(self._members)
