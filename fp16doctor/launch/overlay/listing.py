"""A replacement for the iterator of `os.scandir` that lists a folder as the script sees it."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

from .view import HELD, View, real, status_of


class Listing(contextlib.AbstractContextManager["Listing"]):
    """The entries of the folder whose actual path is `folder`, and which the script has called `path`."""

    def __init__(self, files: View, folder: str, path: Any) -> None:
        self._files, self._folder = files, folder
        self._path = path if isinstance(path, int) else os.fspath("." if path is None else path)
        names = files.names_in(folder)
        self.names: list[Any] = list(map(os.fsencode, names)) if isinstance(self._path, bytes) else names
        self._entries = self._listed()

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())

    def _listed(self) -> Iterator[Any]:
        stock = {}
        # Use real DirEntry objects where possible: they know their type without a `stat`, which matters in a folder of
        # a million images.
        if status_of(os.path.join(self._files.mirror(self._folder), HELD)) is None and not self._files.is_held(
            self._folder
        ):
            with contextlib.suppress(OSError):
                if os.path.samestat(real.stat(self._path), real.stat(self._folder)):
                    stock = {entry.name: entry for entry in real.scandir(self._path) if not entry.is_symlink()}
        for name in self.names:
            path = name if isinstance(self._path, int) else os.path.join(self._path, name)
            yield stock.get(name) or _Entry(
                name, path, os.path.join(self._files.seen_as(self._folder), os.fsdecode(name))
            )


class _Entry:
    """A substitute for `os.DirEntry`, which cannot be instantiated."""

    __class__ = os.DirEntry  # type: ignore[assignment]

    def __init__(self, name: Any, path: Any, whole_path: str) -> None:
        self.name, self.path, self._whole_path = name, path, whole_path

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole_path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, False)

    def is_junction(self) -> bool:
        return False

    def _is(self, test: Callable[[int], bool], follow: bool) -> bool:
        try:
            return test(self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False
