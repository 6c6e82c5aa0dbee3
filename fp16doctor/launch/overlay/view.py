"""The reading half of the overlay: resolves a path as the script sees it, with its changes laid over the disk.

The overlay mirrors each of the user's folders that the script has changed. In the mirror of /home/me:

    /home/me/.fp16doctor-held/best.pt      the script's own best.pt, which may be a file, a folder or a link
    /home/me/.fp16doctor-hidden/best.pt    a mark that the user's best.pt has been replaced, moved or removed
    /home/me/.fp16doctor-status            a file whose mode and times stand for those of the folder

A file or folder of the user's that is moved is not copied: a stub in its new place holds its real path. All this
lies on disk, so the script's processes share it.

A path is *held* if it lies in the overlay, and *passes* if changes to it reach the real disk. An *actual* path is one
that the kernel can open, in either place.
"""

from __future__ import annotations

import errno
import io
import json
import os
import stat
import types
from typing import NamedTuple

# The file calls as they are before any is redirected.
real = types.SimpleNamespace(**{**vars(os), "open_file": io.open})

MARK = ".fp16doctor-"
HELD, HIDDEN, STATUS, ORIGIN = (MARK + name for name in ("held", "hidden", "status", "origin"))
# A stub for a file has this modification time, and starts with MARK. One for a folder has an ORIGIN file in it.
STUB_TIME = 16_161_616
_MOST_LINKS = 40
# How a Windows drive's colon is spelt inside the overlay.
_COLON = "%3A"


class Entry(NamedTuple):
    """A name in a folder. Its contents, if any, are at `actual`, and the script's own version belongs at `slot`."""

    actual: str
    slot: str


class View:
    """The disk as the script sees it.

    Args:
        folder: Where the overlay and its journal are kept.
        passing: Files and folders whose changes are not held back.
        project: A folder that is protected even if it lies in one of those, as it may in /dev/shm.
        allowed: The passing paths that the user has named, each with whether it had to be created for Landlock.
    """

    def __init__(self, folder: str, passing: list[str], project: str | None, allowed: dict[str, bool]) -> None:
        self.root, self.journal, self.passing = os.path.join(folder, "files"), os.path.join(folder, "journal"), passing
        self.boot = os.path.join(folder, "boot")
        self._project, self.allowed = project, allowed
        self._open = tuple(os.path.join(path, "") for path in passing)
        # The bytes of the journal read so far, the folder moves in them, and a cache of lookups made since.
        self._length, self._moves = 0, list[list[str]]()
        self._folders: dict[tuple[str, str], str] = {}

    def has_changes(self) -> bool:
        """Read any new lines of the journal, and return whether the script's view differs from the disk."""
        length = getattr(status_of(self.journal), "st_size", 0)
        if length != (start := self._length):
            added = self.read_journal(start)
            if start == self._length:
                self._length, self._folders = start + sum(map(len, added)), {}
                self._moves = self._moves + [paths for paths in map(json.loads, added) if len(paths) == 2]
        return bool(length) or any(self.allowed.values())

    def read_journal(self, start: int = 0) -> list[bytes]:
        """Return the complete lines from byte `start`. Each is a JSON list: a changed path, or a folder's move.

        A move is the old path and the new one. An empty list only signals that something has changed.
        """
        if status_of(self.journal) is None:
            return []
        with real.open_file(self.journal, "rb") as file:
            file.seek(start)
            return [line for line in file if line.endswith(b"\n")]

    def find(self, path: str, follow: bool = True, start: str | None = None, is_read: bool = False) -> Entry:
        """Look a path up from the folder `start`, as the kernel would. With `follow`, a link at its end is followed."""
        self.has_changes()
        if self.is_held(path):
            path = self.seen_as(path)
        if os.name == "nt":
            path = os.path.join(self.seen_as(start or real.getcwd()), path).replace("/", os.sep)
        start = "" if os.path.isabs(path) else start or real.getcwd()
        parent, name = os.path.split(path)
        folders = self._folders
        if not is_read or (start, parent) not in folders:
            folders[start, parent] = os.path.dirname(self._walk(start, os.path.join(parent, "."), True).actual)
        return self._walk(folders[start, parent], name or ".", follow)

    def child(self, folder: str, name: str) -> Entry:
        """The entry of this name in a folder, which is given by its actual path."""
        path = os.path.join(folder, name)
        if self.passes(folder):
            return Entry(path, path)
        slot = path if self.is_held(folder) else os.path.join(self.mirror(folder), HELD, name)
        if (status := status_of(slot)) is not None:
            return Entry(_origin_of(slot, status) or slot, slot)
        is_gone = slot == path or status_of(os.path.join(self.mirror(folder), HIDDEN, name)) is not None
        return Entry(slot if is_gone or self.is_placeholder(path) else path, slot)

    def is_placeholder(self, path: str) -> bool:
        """Whether this is an allowed path that did not exist, and into which nothing has been written yet."""
        if not self.allowed.get(path) or (status := status_of(path)) is None:
            return False
        return not (real.listdir(path) if stat.S_ISDIR(status.st_mode) else status.st_size)

    def names_in(self, folder: str) -> list[str]:
        """List a folder, given by its actual path, as the script sees it."""
        names = dict.fromkeys(real.listdir(folder))
        if not self.is_held(folder) and not self.passes(folder):
            absent = [name for name in names if self.allowed and self.is_placeholder(os.path.join(folder, name))]
            for name in (*_listed(os.path.join(self.mirror(folder), HIDDEN)), *absent):
                names.pop(name, None)
            names.update(dict.fromkeys(_listed(os.path.join(self.mirror(folder), HELD))))
        return [name for name in names if not name.startswith(MARK)]

    def status(self, actual: str) -> os.stat_result:
        """What `lstat` gives, with the script's changes to the mode and the times of one of the user's folders."""
        status: os.stat_result = real.lstat(actual)
        is_mirrored = stat.S_ISDIR(status.st_mode) and not self.is_held(actual)
        if not is_mirrored or (own := status_of(os.path.join(self.mirror(actual), STATUS))) is None:
            return status
        # Only a result's pickled form has the times in nanoseconds.
        times = {name: value for name, value in own.__reduce__()[1][1].items() if "time" in name}  # type: ignore[union-attr]
        fields = (stat.S_IFDIR | stat.S_IMODE(own.st_mode), *status[1:7], *own[7:])
        return os.stat_result(fields, status.__reduce__()[1][1] | times)  # type: ignore[operator]

    def seen_as(self, actual: str) -> str:
        """Translate the actual path of a folder, or of anything held, to the path by which the script knows it."""
        self.has_changes()
        inside = ""
        if self.is_held(actual):
            actual, inside = self.real_folder(actual), actual.partition(os.sep + HELD)[2]
        for old, new in self._moves:
            if is_within(actual, old):
                actual = new + actual[len(old) :]
        return actual.rstrip(os.sep) + inside if inside else actual

    def real_folder(self, held: str) -> str:
        """The user's folder whose mirror contains this held path."""
        folder = held[len(self.root) :].partition(os.sep + HELD)[0] or os.sep
        return folder.replace(_COLON, ":", 1).lstrip(os.sep) if os.name == "nt" else folder

    def mirror(self, folder: str) -> str:
        return os.path.join(self.root, (folder.replace(":", _COLON, 1) if os.name == "nt" else folder).lstrip(os.sep))

    def is_held(self, actual: str) -> bool:
        """Whether this lies inside the overlay."""
        return actual.startswith(self.root + os.sep)

    def passes(self, actual: str) -> bool:
        """Whether changes to this file, or inside this folder, are really made."""
        if not (actual + os.sep).startswith(self._open) or self.is_held(actual):
            return False
        if self._project is None or not is_within(actual, self._project):
            return True
        return any(is_within(actual, path) and is_within(path, self._project) for path in self.passing)

    def _walk(self, folder: str, path: str, follow: bool) -> Entry:
        """Resolve `path` one name at a time from the actual path `folder`, following links and stubs."""
        drive, rest = os.path.splitdrive(path)
        folder = drive + os.sep if os.path.isabs(path) else folder
        names, links = rest.split(os.sep)[::-1], 0
        while True:
            name = names.pop()
            if is_within(folder, "/proc"):
                # Its links name open files, and only the kernel can follow them.
                return Entry(*[os.path.join(folder, name, *names[::-1])] * 2)
            if name == "..":
                folder = os.path.dirname(
                    self._walk("", os.path.join(os.path.dirname(self.seen_as(folder)), "."), True)[0]
                )
            if name in ("", ".", ".."):
                if not names:
                    # With the dot, the kernel refuses to make, move or remove it, as it would the script's path.
                    return Entry(*[os.path.join(folder, ".")] * 2)
                continue
            entry = self.child(folder, name)
            mode = getattr(status_of(entry.actual), "st_mode", 0)
            if stat.S_ISLNK(mode) and (names or follow):
                if (links := links + 1) > _MOST_LINKS:
                    raise error(errno.ELOOP)
                drive, target = os.path.splitdrive(real.readlink(entry.actual))
                folder = drive + os.sep if os.path.isabs(drive + target) else folder
                names += target.split(os.sep)[::-1]
            elif not names:
                return entry
            elif stat.S_ISDIR(mode):
                folder = entry.actual
            else:
                real.lstat(entry.actual)
                raise error(errno.ENOTDIR)


def status_of(path: str) -> os.stat_result | None:
    """What `lstat` really gives, or None if there is nothing there."""
    try:
        status: os.stat_result = real.lstat(path)
    except OSError:
        return None
    return status


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _listed(folder: str) -> list[str]:
    return [] if status_of(folder) is None else real.listdir(folder)


def _origin_of(slot: str, status: os.stat_result) -> str | None:
    """The real path that a stub holds. None if this is no stub."""
    if stat.S_ISDIR(status.st_mode):
        slot = os.path.join(slot, ORIGIN)
        if status_of(slot) is None:
            return None
    elif status.st_mtime != STUB_TIME or not stat.S_ISREG(status.st_mode):
        return None
    with real.open_file(slot, "rb") as file:
        content = os.fsdecode(file.read(2**16))
    return content[len(MARK) :] if content.startswith(MARK) else None
