"""The writing half of the overlay: creates, copies, renames and removes files for the script.

Each change first brings what it touches into the overlay, and then makes the real system call there. So errors and
atomicity are the kernel's own. `view.py` explains the layout and the terms.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import stat
from collections.abc import Callable

from .view import HELD, HIDDEN, MARK, ORIGIN, STATUS, STUB_TIME, Entry, View, error, is_within, real, status_of

_CHUNK = 2**20


class Overlay(View):
    """A View that can be changed."""

    def file_to_write(self, entry: Entry, keeps_content: bool, creates: bool = True, needs_folder: bool = False) -> str:
        """Return the path to open for writing. For one of the user's files, that is a copy in the overlay.

        The copy is empty unless `keeps_content`. `needs_folder` is for a writer that makes temporary files beside its
        target: a file that may be written is then copied too, if its folder is protected.
        """
        if (status := status_of(entry.actual)) is None:
            return self.place_for(entry) if creates else entry.actual
        passes = self.passes(os.path.dirname(entry.actual) if needs_folder else entry.actual)
        if entry.actual == entry.slot or not stat.S_ISREG(status.st_mode) or passes:
            return entry.actual
        _require_access(entry.actual)
        return self._copy_in(entry, keeps_content)

    def copy_to_change(self, entry: Entry) -> str:
        """Shadow a file, even a read-only one, with an empty writable one. A file that passes through is kept."""
        if self.passes(entry.actual):
            return entry.actual
        real.chmod(copy := self._copy_in(entry, False), 0o644)
        return copy

    def file_to_restamp(self, entry: Entry) -> str:
        """Return the path on which to change mode, owner or times: a copy of a file, or a folder's status file."""
        actual = os.path.normpath(entry.actual)
        mode = real.lstat(actual).st_mode
        if self.is_held(actual) or self.passes(actual):
            return actual
        return self._copy_in(entry, True) if stat.S_ISREG(mode) or stat.S_ISLNK(mode) else self._status_file(actual)

    def place_for(self, entry: Entry) -> str:
        """The path at which to make something new. Raises FileExistsError if the name is taken."""
        if status_of(entry.actual) is not None:
            raise error(errno.EEXIST)
        self._enter(entry)
        return entry.slot

    def make_folder(self, entry: Entry, mode: int) -> None:
        # A folder that passes through was made ahead of the script, which may expect to make it itself.
        seen = self.seen_as(entry.slot)
        if seen in self.passing and _is_folder(seen) and not real.listdir(seen):
            if status_of(entry.actual) is not None:
                return
            self._stub(self.place_for(entry), seen)
        else:
            real.mkdir(self.place_for(entry), mode)
        self.note(entry.slot)

    def remove_file(self, entry: Entry) -> None:
        real.unlink(self._take(entry))
        self.note(entry.slot)

    def remove_folder(self, entry: Entry) -> None:
        real.rmdir(self._take_if_empty(entry))
        self.note(entry.slot)

    def rename(self, source: Entry, target: Entry, kernels: Callable[[str, str], None]) -> None:
        """Rename an entry with `kernels`, which is the real `os.rename` or `os.replace`.

        Raises EXDEV where the caller must copy and remove instead.
        """
        is_folder = stat.S_ISDIR(real.lstat(source.actual).st_mode)
        old, new = self.seen_as(source.slot), self.seen_as(target.slot)
        if source.slot == target.slot:
            return
        if is_folder and is_within(new, old):
            raise error(errno.EINVAL)
        if is_within(old, new):
            raise error(errno.ENOTEMPTY)
        if not self.is_held(target.slot) and self.is_held(source.slot) and self._has_users_files(source):
            # Outside the overlay a stub would be just a file that holds a path, so the content must be copied.
            raise error(errno.EXDEV)
        if self.is_held(target.slot):
            self._refuse_to_lose(source.actual, new)
        kernels(self._take(source), self.cleared_for(target, is_folder))
        self.note(source.slot)
        self.note(target.slot)
        if is_folder and self.is_held(source.slot):
            self._append([old, new])

    def cleared_for(self, target: Entry, is_folder: bool) -> str:
        """Return the slot of a rename's target, filled in so that the kernel allows or refuses it as on the disk."""
        return self._take_if_empty(target) if is_folder else self._take(target)

    def copy(self, actual: str, destination: str) -> None:
        """Copy a file, a link or a whole folder, as the script sees it, to the real path `destination`."""
        status = self.status(actual)
        if stat.S_ISDIR(status.st_mode):
            _make_folders(destination)
            for name in self.names_in(actual):
                self.copy(self.child(actual, name).actual, os.path.join(destination, name))
            _restamp(destination, status)
        elif stat.S_ISREG(status.st_mode) or stat.S_ISLNK(status.st_mode):
            draft = _draft_of(actual, destination, True)
            try:
                real.replace(draft, destination)
            except OSError:
                real.unlink(draft)
                raise

    def note(self, slot: str) -> None:
        """Record a change in the journal, which the report and the script's other processes read."""
        if self.is_held(slot):
            self._append([self.seen_as(slot)])

    def changed(self) -> list[str]:
        """The paths that were changed, less those that were made and removed again."""

        def is_there(path: str) -> bool:
            with contextlib.suppress(OSError):
                return status_of(self.find(path, follow=False, is_read=True).actual) is not None
            return False

        paths = {path for line in set(self.read_journal()) for path in json.loads(line)}
        return [path for path in paths if status_of(path) is not None or is_there(path)]

    def _refuse_to_lose(self, actual: str, target: str) -> None:
        """Refuse to move an older file of the user's from an allowed path into the overlay, which is thrown away."""
        is_allowed = any(is_within(actual, path) and not is_new for path, is_new in self.allowed.items())
        is_old = _is_folder(actual) or real.lstat(actual).st_mtime < real.lstat(self.boot).st_mtime
        if is_allowed and is_old and not any(is_within(target, path) for path in self.allowed):
            # Not an OSError, since `shutil.move` would catch that, and then copy and remove.
            raise RuntimeError(f"{actual} would be lost, since {target} is held back. Pass --allow-writes for both.")

    def _has_users_files(self, entry: Entry) -> bool:
        if entry.actual != entry.slot:
            return True
        names = self.names_in(entry.actual) if _is_folder(entry.actual) else []
        return any(self._has_users_files(self.child(entry.actual, name)) for name in names)

    def _append(self, paths: list[str]) -> None:
        with real.open_file(self.journal, "ab", buffering=0) as journal:
            journal.write(json.dumps(paths).encode() + b"\n")

    def _enter(self, entry: Entry, changes_folder: bool = True) -> None:
        """Create the mirror folder for an entry's slot, and record the change.

        With `changes_folder`, as for a new or removed name, also check write access to the folder and update its time.
        """
        held = os.path.dirname(entry.slot)
        if os.path.basename(held) == HELD:
            if changes_folder:
                folder = self.real_folder(held)
                status = os.path.join(self.mirror(folder), STATUS)
                was_chmodded = status_of(status) and self.status(folder).st_mode != real.lstat(folder).st_mode
                _require_access(status if was_chmodded else folder)
                real.utime(self._status_file(folder))
            _make_folders(held)
        self.note(entry.slot)

    def _hide(self, entry: Entry) -> None:
        """Mark the user's own file of this name as replaced or removed."""
        held, name = os.path.split(entry.slot)
        if os.path.basename(held) == HELD:
            _make_folders(hidden := os.path.join(os.path.dirname(held), HIDDEN))
            real.open_file(os.path.join(hidden, name), "ab").close()

    def _take(self, entry: Entry) -> str:
        """Return an entry's slot, ready to be moved or removed. If the entry is the user's, a stub is put there."""
        self._enter(entry)
        if entry.actual != entry.slot and status_of(entry.slot) is None and status_of(entry.actual) is not None:
            self._stub(entry.slot, entry.actual)
            self._hide(entry)
        return entry.slot

    def _take_if_empty(self, entry: Entry) -> str:
        """Like `_take`, but the stub of a folder becomes an empty folder, if that is what the script sees."""
        if entry.actual == entry.slot or not _is_folder(entry.actual):
            return self._take(entry)
        if self.names_in(entry.actual):
            raise error(errno.ENOTEMPTY)
        real.unlink(os.path.join(self._take(entry), ORIGIN))
        return entry.slot

    def _stub(self, slot: str, origin: str) -> None:
        """Atomically put a stub in `slot` that points to the user's file or folder `origin`."""
        draft = _draft_beside(slot)
        if is_folder := _is_folder(origin):
            real.mkdir(draft)
        with real.open_file(os.path.join(draft, ORIGIN) if is_folder else draft, "wb") as file:
            file.write(os.fsencode(MARK + origin))
        real.utime(draft, (STUB_TIME, STUB_TIME))
        real.replace(draft, slot)

    def _copy_in(self, entry: Entry, keeps_content: bool) -> str:
        """Give the script a copy of one of the user's files. Of two processes that do so at once, the first wins."""
        self._enter(entry, changes_folder=False)
        draft = _draft_of(entry.actual, entry.slot, keeps_content)
        try:
            real.link(draft, entry.slot)
        except OSError:
            # The slot holds a stub, or this file system has no hard links.
            if self.child(*self._folder_and_name(entry)).actual != entry.slot:
                real.replace(draft, entry.slot)
        if status_of(draft) is not None:
            real.unlink(draft)
        self._hide(entry)
        return entry.slot

    def _folder_and_name(self, entry: Entry) -> tuple[str, str]:
        folder, name = os.path.split(entry.slot)
        return self.real_folder(folder) if os.path.basename(folder) == HELD else folder, name

    def _status_file(self, folder: str) -> str:
        """Return the file that holds a folder's mode and times for the script, creating it on first use."""
        path = os.path.join(self.mirror(folder), STATUS)
        if status_of(path) is None:
            _make_folders(os.path.dirname(path))
            real.close(real.open(path, os.O_CREAT | os.O_RDONLY))
            _restamp(path, real.lstat(folder))
            self._append([])
        return path


def _is_folder(path: str) -> bool:
    return stat.S_ISDIR(getattr(status_of(path), "st_mode", 0))


def _require_access(path: str) -> None:
    """Raise EACCES if the real path is not writable, so that the overlay grants no more than the disk would."""
    if not real.access(path, os.W_OK):
        raise error(errno.EACCES)


def _make_folders(path: str) -> None:
    if not _is_folder(path):
        _make_folders(os.path.dirname(path))
        try:
            real.mkdir(path)
        except FileExistsError:
            if not _is_folder(path):
                raise error(errno.ENOTDIR) from None


def _draft_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), MARK + os.urandom(8).hex())


def _draft_of(source: str, destination: str, keeps_content: bool) -> str:
    """Copy a file or a link to a hidden name beside `destination`."""
    draft, status = _draft_beside(destination), real.lstat(source)
    if stat.S_ISLNK(status.st_mode):
        real.symlink(real.readlink(source), draft)
        return draft
    try:
        with real.open_file(draft, "wb") as copy:
            if keeps_content:
                with real.open_file(source, "rb") as original:
                    copy.writelines(iter(lambda: original.read(_CHUNK), b""))
    except OSError as failure:
        real.unlink(draft)
        advice = "fp16doctor could not make the script its own copy; see TMPDIR and --allow-writes"
        raise OSError(failure.errno, f"{failure.strerror} ({advice})") from None
    _restamp(draft, status)
    return draft


def _restamp(path: str, like: os.stat_result) -> None:
    real.chmod(path, stat.S_IMODE(like.st_mode))
    real.utime(path, ns=(like.st_atime_ns, like.st_mtime_ns))
