"""A message board, in a torch.distributed FileStore, on which a script's processes leave notes for the first one."""

import datetime
import os
import pickle
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

_FOR_EVER = datetime.timedelta(days=365)


class Started(NamedTuple):
    """A child process has started. Children of one `kind` run the same code, so if one is a rank, all are."""

    process: int
    kind: str


class Joined(NamedTuple):
    """A process has shown itself to be a rank."""

    process: int
    rank: int


class Stopped(NamedTuple):
    """A process has left the script, and is working on its result."""

    process: int


class Done(NamedTuple):
    """A process's result or exception."""

    process: int
    rank: int
    outcome: Any
    # Whether it has called a model or has raised. Other processes' outcomes are ignored.
    matters: bool
    # Whether the script cannot go on, since this process will never return to it.
    ends_the_run: bool


class Request(NamedTuple):
    """A call to one of the command's services, to which only the first process has a pipe."""

    service: str
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Note = Started | Joined | Stopped | Done | Request


def is_first_to(deed: str) -> bool:
    """True for only one of the ranks that ask. The lock is a folder in the launch's own temporary folder."""
    try:
        Path(tempfile.gettempdir(), f"fp16doctor {deed}").mkdir()
    except FileExistsError:
        return False
    return True


class Board:
    """A list of notes in the file at `path`. Any process may add to it, and one reads it."""

    def __init__(self, path: str) -> None:
        self.path, self._read = path, 0
        self._stores: dict[int, Any] = {}

    def post(self, note: Note) -> int:
        """Add a note, and return its number."""
        number = self._store.add("notes", 1)
        self._set(f"note {number}", note)
        return int(number)

    def new_notes(self) -> Iterator[tuple[int, Note]]:
        """The notes that have not been read yet, with their numbers. Does not block."""
        while self._store.check([f"note {self._read + 1}"]):
            self._read += 1
            yield self._read, pickle.loads(self._store.get(f"note {self._read}"))

    def answer(self, number: int, value: Any) -> None:
        self._set(f"answer {number}", value)

    def answer_to(self, number: int) -> Any:
        """Block until the note with this number is answered, and return the answer."""
        self._store.wait([f"answer {number}"], _FOR_EVER)
        return pickle.loads(self._store.get(f"answer {number}"))

    def _set(self, key: str, value: Any) -> None:
        self._store.set(key, pickle.dumps(value))

    @property
    def _store(self) -> Any:
        """This process's FileStore. A fork opens its own, since another thread may have held the inherited lock."""
        if os.getpid() not in self._stores:
            self._stores[os.getpid()] = dist.FileStore(self.path, -1)  # type: ignore[attr-defined]
        return self._stores[os.getpid()]
