"""Redirects the file calls of `os` and `io`, on which all the rest of the standard library is built."""

from __future__ import annotations

import contextlib
import errno
import functools
import genericpath
import io
import os
import stat
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .changes import Overlay
from .listing import Listing
from .stand_ins import StandIn, replace_everywhere
from .view import Entry, error, real, status_of

Original = Callable[..., Any]

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# The calls that change a file's mode, owner or times, and whether each follows a link.
_RESTAMPING = dict.fromkeys(("chmod", "chown", "utime", "chflags", "setxattr", "removexattr", "fchmod", "fchown"), True)
_RESTAMPING.update(dict.fromkeys(("lchmod", "lchown", "lchflags"), False))


def redirect(files: Overlay) -> None:
    calls = _Calls(files)
    arounds: dict[str, Any] = {
        **dict.fromkeys(("access", "chdir", "statvfs", "pathconf", "getxattr", "listxattr"), calls.read),
        **dict.fromkeys(_RESTAMPING, calls.restamp),
        **dict.fromkeys(("mkfifo", "mknod"), calls.make),
        **dict.fromkeys(("remove", "unlink"), functools.partial(calls.remove, files.remove_file)),
        **dict.fromkeys(("rename", "replace"), calls.rename),
        **dict.fromkeys(("getcwd", "getcwdb"), calls.getcwd),
        **dict.fromkeys(("stat", "lstat"), calls.stat),
        **dict.fromkeys(("listdir", "scandir"), calls.list),
        **{name: getattr(calls, name) for name in ("open", "mkdir", "symlink", "link", "truncate")},
        "rmdir": functools.partial(calls.remove, files.remove_folder),
        "readlink": calls.read,
    }
    stock = {getattr(os, name): around for name, around in arounds.items() if hasattr(os, name)}
    replacements: dict[Any, Any] = {one: StandIn(one, _naming_paths(around)) for one, around in stock.items()}
    replacements.update({io.open: StandIn(io.open, _open_file), io.FileIO: _file_class()})
    if sys.platform == "win32":
        # From Python 3.12 these go straight to the system.
        names = [name for name in ("exists", "lexists", "isdir", "isfile", "islink") if hasattr(genericpath, name)]
        replacements.update({getattr(os.path, name): getattr(genericpath, name) for name in names})
        vars(__import__("_winapi")).pop("CopyFile2", None)
    replace_everywhere(replacements)


class _Calls:
    """Replacements for the file functions of `os`. Each takes the original function, then the caller's arguments."""

    def __init__(self, files: Overlay) -> None:
        self._files = files

    def read(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(path, int) or not self._files.has_changes():
            return original(path, *args, **kwargs)
        follow = kwargs.get("follow_symlinks", original is not real.readlink)
        try:
            actual = self._to_read(path, follow, kwargs.pop("dir_fd", None))
        except OSError:
            if original is real.access:
                return False
            raise
        return original(os.fsencode(actual) if isinstance(os.fspath(path), bytes) else actual, *args, **kwargs)

    def stat(self, original: Original, path: Any, **kwargs: Any) -> Any:
        if isinstance(path, int) or not self._files.has_changes():
            return original(path, **kwargs)
        follow = kwargs.get("follow_symlinks", original is real.stat)
        actual = self._to_read(path, follow, kwargs.pop("dir_fd", None))
        return (
            original(actual, **kwargs) if self._files.passes(actual) else self._files.status(os.path.normpath(actual))
        )

    def list(self, original: Original, path: Any = None) -> Any:
        if not self._files.has_changes():
            return original(path)
        folder = _path_of(path) if isinstance(path, int) else self._to_read("." if path is None else path, True, None)
        listing = Listing(self._files, os.path.normpath(folder), path)
        return listing if original is real.scandir else listing.names

    def getcwd(self, original: Original) -> Any:
        seen = self._files.seen_as(real.getcwd())
        return seen if original is real.getcwd else os.fsencode(seen)

    def open(self, original: Original, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> Any:
        is_exclusive = flags & os.O_CREAT and flags & os.O_EXCL
        follow = not (is_exclusive or flags & getattr(os, "O_NOFOLLOW", 0))
        if not flags & _WRITING:
            if not self._files.has_changes():
                return original(path, flags, mode, dir_fd=dir_fd)
            return original(self._to_read(path, follow, dir_fd), flags, mode)
        entry = self._to_change(path, follow, dir_fd)
        if os.fsdecode(path).endswith("/") and flags & os.O_CREAT:
            raise error(errno.EISDIR)
        if is_exclusive:
            return original(self._files.place_for(entry), flags, mode)
        return original(self._files.file_to_write(entry, not flags & os.O_TRUNC, bool(flags & os.O_CREAT)), flags, mode)

    def truncate(self, original: Original, path: Any, length: int) -> None:
        if not isinstance(path, int):
            path = self._files.file_to_write(self._to_change(path, True, None), length > 0, creates=False)
        original(path, length)

    def restamp(self, original: Original, path: Any, *args: Any, **kwargs: Any) -> None:
        """Replace the calls that change a file's mode, owner or times."""
        follow = kwargs.get("follow_symlinks", _RESTAMPING[original.__name__])
        if not isinstance(path, int):
            original(
                self._files.file_to_restamp(self._to_change(path, follow, kwargs.pop("dir_fd", None))), *args, **kwargs
            )
        elif self._is_users(actual := _path_of(path)):
            # The descriptor was opened for reading, so it leads to the user's real file. Go by path instead.
            by_path = getattr(os, original.__name__.removeprefix("f"))
            by_path(self._files.seen_as(actual), *args, **kwargs)
        else:
            original(path, *args, **kwargs)

    def make(self, original: Original, path: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any) -> None:
        original(self._files.place_for(self._to_change(path, False, dir_fd)), *args, **kwargs)

    def mkdir(self, _: Original, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        self._files.make_folder(self._files.find(_text(path).rstrip("/") or "/", False, _start(dir_fd)), mode)

    def symlink(
        self, original: Original, src: Any, dst: Any, *args: Any, dir_fd: int | None = None, **kwargs: Any
    ) -> None:
        original(src, slot := self._files.place_for(self._to_change(dst, False, dir_fd)), *args, **kwargs)
        self._files.note(slot)

    def remove(self, remove: Callable[[Entry], None], _: Original, path: Any, *, dir_fd: int | None = None) -> None:
        remove(self._to_change(path, False, dir_fd))

    def link(self, original: Original, src: Any, dst: Any, **kwargs: Any) -> None:
        source = self._to_change(src, False, kwargs.pop("src_dir_fd", None))
        real.lstat(source.actual)
        slot = self._files.place_for(self._to_change(dst, False, kwargs.pop("dst_dir_fd", None)))
        if stat.S_ISDIR(real.lstat(source.actual).st_mode):
            raise error(errno.EPERM)
        # Both names must lead to the script's own copy, or a write through the new one would reach the user's file.
        with _copying_across_devices(lambda: self._files.copy(source.actual, slot)):
            original(self._files.file_to_restamp(source), slot, **kwargs)

    def rename(self, original: Original, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
        source, target = self._to_change(src, False, src_dir_fd), self._to_change(dst, False, dst_dir_fd)

        def copy_and_remove() -> None:
            import shutil

            is_folder = stat.S_ISDIR(real.lstat(source.actual).st_mode)
            slot = self._files.cleared_for(target, is_folder)
            if is_folder and status_of(slot) is not None:
                real.rmdir(slot)
            self._files.copy(source.actual, slot)
            self._files.note(slot)
            (shutil.rmtree if is_folder else os.unlink)(self._files.seen_as(source.slot))

        if "/" in (_text(src)[-1], _text(dst)[-1]) and not stat.S_ISDIR(real.lstat(source.actual).st_mode):
            raise error(errno.ENOTDIR)
        with _copying_across_devices(copy_and_remove):
            self._files.rename(source, target, original)

    def _is_users(self, actual: str) -> bool:
        """Whether this is a real file that must be protected."""
        is_named = os.path.isabs(actual) and status_of(actual) is not None
        return is_named and not self._files.is_held(actual) and not self._files.passes(actual)

    def _to_read(self, path: Any, follow: bool, dir_fd: int | None) -> str:
        return str(self._files.find(_text(path), follow, _start(dir_fd), is_read=True).actual)

    def _to_change(self, path: Any, follow: bool, dir_fd: int | None) -> Entry:
        name = _text(path).rstrip("/") or "/"
        entry = self._files.find(name, follow, _start(dir_fd))
        if name != _text(path) and not stat.S_ISDIR(getattr(status_of(entry.actual), "st_mode", stat.S_IFDIR)):
            raise error(errno.ENOTDIR)
        return entry


def _naming_paths(around: Original) -> Original:
    """Wrap a replacement so that its OSErrors name the paths that the script gave, not those in the overlay."""

    def named(original: Original, *args: Any, **kwargs: Any) -> Any:
        try:
            return around(original, *args, **kwargs)
        except OSError as failure:
            paths = [*args, *(kwargs[name] for name in ("path", "src", "dst") if name in kwargs)]
            paths = [os.fspath(one) for one in paths if isinstance(one, (str, bytes, os.PathLike))]
            for attribute, path in zip(("filename", "filename2"), paths):  # noqa: B905 (there may be none)
                setattr(failure, attribute, path)
            raise

    return named


def _open_file(original: Original, *args: Any, **kwargs: Any) -> Any:
    """Replace `open`, which makes its own system call unless it is given an opener, so that it uses `os.open`."""
    if len(args) < 8 and kwargs.get("opener") is None:
        kwargs["opener"] = _opener
    return original(*args, **kwargs)


def _file_class() -> type:
    """Make a replacement for `io.FileIO` that opens through `os.open`, and that stock files are instances of."""
    stock = io.FileIO

    class LikeStock(type):
        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, stock) if cls is FileIO else super().__instancecheck__(value)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, stock) if cls is FileIO else super().__subclasscheck__(other)

    class FileIO(stock, metaclass=LikeStock):  # type: ignore[valid-type,misc]
        def __init__(self, file: Any, mode: str = "r", closefd: bool = True, opener: Any = None) -> None:
            super().__init__(file, mode, closefd, opener or _opener)

    return FileIO


def _opener(path: Any, flags: int) -> int:
    return os.open(path, flags, 0o666)


@contextlib.contextmanager
def _copying_across_devices(copy: Callable[[], None]) -> Iterator[None]:
    """Call `copy` if the block fails with EXDEV. The overlay may be on another device than the user's files."""
    try:
        yield
    except OSError as failure:
        if failure.errno != errno.EXDEV:
            raise
        copy()


def _text(path: Any) -> str:
    if not (text := os.fsdecode(path)):
        raise error(errno.ENOENT)
    return text


def _start(dir_fd: int | None) -> str | None:
    return None if dir_fd is None else _path_of(dir_fd)


def _path_of(descriptor: int) -> str:
    """The actual path of an open file or folder."""
    if sys.platform == "darwin":
        import fcntl

        with contextlib.suppress(OSError):
            return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return str(real.readlink(f"/proc/self/fd/{descriptor}")) if sys.platform == "linux" else ""
