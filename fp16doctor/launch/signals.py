"""Lets the command clean up after any signal that would end it."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

# Schedulers warn of a time limit with the last four. Windows has only the first two.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGALRM", "SIGXCPU")


class Signalled(BaseException):
    """A signal other than Ctrl-C is ending the command. Its argument is the signal's number."""


def raising() -> contextlib.AbstractContextManager[None]:
    """Raise Signalled for each signal that would otherwise end the process on the spot."""

    def handler(number: int, _: Any) -> NoReturn:
        raise Signalled(number)

    return _handled(handler, lambda before: before == signal.SIG_DFL)


def ignored() -> contextlib.AbstractContextManager[None]:
    """Ignore the signals that have a Python handler, so that a second Ctrl-C cannot cut a clean-up short."""
    return _handled(signal.SIG_IGN, callable)


@contextlib.contextmanager
def _handled(handler: Any, replaces: Any) -> Iterator[None]:
    """Install `handler` for each signal whose present one satisfies `replaces`. Only the main thread can do so."""
    is_main = threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as undo:
        for number in (getattr(signal, name) for name in _NAMES if is_main and hasattr(signal, name)):
            if replaces(signal.getsignal(number)):
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield
