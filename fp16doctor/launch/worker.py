"""The process in which the user's code runs. It does one job for the command, and sends back the result."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing import connection
from pathlib import Path
from typing import Any, NoReturn, Protocol

from fp16doctor import credentials
from fp16doctor.errors import CaptureError, InputError, UserCodeError, is_out_of_memory, users_traceback
from fp16doctor.launch import landlock


class Services(Protocol):
    """A way to reach objects in the command's process, whose files are not held back."""

    def service(self, name: str) -> Any:
        """Return a proxy whose method calls run on the command's object of that name."""


class Link:
    """The worker's connection to the command that launched it. It is thread-safe."""

    def __init__(self, pipe: Any) -> None:
        self._pipe, self._lock, self._exit = pipe, threading.Lock(), os._exit

    def service(self, name: str) -> Any:
        return Remote(functools.partial(self._call, name))

    def finish(self, work: Callable[[], Any]) -> NoReturn:
        """Send the result of `work`, or its exception, and wait to be ended."""
        process = os.getpid()
        try:
            message = ("result", work())
        except BaseException as error:
            message = ("error", portable(error))
        if os.getpid() != process:
            # This is a fork made by the user's code. Only the original process may answer.
            self._exit(0)
        _flush()
        try:
            self._exchange(message)
        finally:
            self._exit(1)

    def _call(self, service: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
        result, error = self._exchange(("call", (service, method, args, kwargs)))
        if error is not None:
            raise error
        return result

    def _exchange(self, message: Any) -> Any:
        with self._lock:
            self._pipe.send(message)
            return self._pipe.recv()


class Remote:
    """A proxy that turns `proxy.method(...)` into `call("method", ...)`."""

    def __init__(self, call: Callable[..., Any]) -> None:
        self._call = call

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)


def silence() -> None:
    """End the current line, and discard all further output, since a script's progress bar may still be drawing."""
    _flush()
    os.write(2, b"\n")
    with Path(os.devnull).open("wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)


def main(handle: int) -> NoReturn:
    """The worker's entry point: read a job from the pipe with this handle, switch Landlock on, and run the job."""
    if sys.platform == "win32":
        pipe = connection.PipeConnection(handle)
    else:
        pipe = connection.Connection(handle)
        os.set_inheritable(handle, False)
    job, arguments, writable = pipe.recv()
    link = Link(pipe)

    def work() -> Any:
        if "_fp16doctor_overlay" not in sys.modules:
            raise OSError(f"{sys.executable} ignores PYTHONPATH, so your files cannot be protected. Nothing was run.")
        landlock.deny_writes_outside(writable)
        credentials.remember(arguments)
        return job(link)

    link.finish(work)


def _flush() -> None:
    """Flush stdout and stderr, which the script may have closed or replaced."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
        sys.stderr.flush()


def portable(error: BaseException) -> BaseException:
    """Convert an exception to one that the command can unpickle without torch, with secrets concealed.

    Any traceback that should be shown is attached as a note.
    """
    message, note = credentials.conceal(str(error)), None
    copy: BaseException
    if isinstance(error, InputError):
        copy = type(error)(message)
        if isinstance(error, (UserCodeError, CaptureError)) and error.__cause__ is not None:
            note = users_traceback(error.__cause__)
    elif is_out_of_memory(error):
        copy = MemoryError()
    elif isinstance(error, (KeyboardInterrupt, OSError)):
        copy = OSError(message) if isinstance(error, OSError) else KeyboardInterrupt()
    else:
        copy, note = RuntimeError(message), credentials.conceal("".join(traceback.format_exception(error)).rstrip())
    if note is not None:
        copy.add_note(note)
    return copy
