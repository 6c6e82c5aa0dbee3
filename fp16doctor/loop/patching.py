"""Process-wide changes to torch that last only while someone needs them."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def wrapped(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Let `around(original, *args, **kwargs)` stand in for a function of a class or module."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For what `wrapped` cannot take: a class, a class method or a property."""
    original, is_inherited = inspect.getattr_static(owner, name), name not in vars(owner)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if is_inherited:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


@contextlib.contextmanager
def once_imported(name: str, patch: Callable[[Any], contextlib.AbstractContextManager[None]]) -> Iterator[None]:
    """Enter `patch(module)` as soon as the module is imported. Importing a trainer ourselves would take seconds."""
    import wrapt

    with contextlib.ExitStack() as undo:
        # The hook cannot be taken back, so it is disarmed.
        armed = [undo]
        undo.callback(armed.clear)
        wrapt.register_post_import_hook(lambda module: [stack.enter_context(patch(module)) for stack in armed], name)
        yield


class SharedPatch:
    """Enters `patch()` for its first user and leaves it after its last. Uses may nest, overlap and cross threads."""

    def __init__(self, patch: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self.users = 0
        self._patch, self._undo, self._lock = patch, contextlib.ExitStack(), threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self.users:
                self._undo.enter_context(self._patch())
            self.users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self._undo.close()
