"""Process-wide changes to torch that last only while someone needs them."""

import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from functools import partial, reduce, wraps
from typing import Any

Around = Callable[..., Any]


class Point:
    """A function or method that several parties may step into. It is patched once, while any of them does."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self.name = owner, name
        self._arounds: list[Around] = []
        self._patch = SharedPatch(self._patched)
        # The function inside every `around` but one, by that one. Compiled code needs the same object each time.
        self._chains: dict[Around | None, Callable[..., Any]] = {}
        self._bypassed: Around | None = None
        # The function as it was found, and that inside every `around`.
        self._original: Callable[..., Any]
        self._call: Callable[..., Any]

    @contextlib.contextmanager
    def around(self, around: Around, is_outermost: bool = False) -> Iterator[None]:
        """Let `around(original, *args, **kwargs)` stand in for the function. Uses may end in any order."""
        with self._patch:
            self._arounds.insert(len(self._arounds) if is_outermost else 0, around)
            self._chain()
            try:
                yield
            finally:
                self._arounds.remove(around)
                self._chain()

    def bypass(self, around: Around | None) -> None:
        """Leave one `around` out of every call, until this is given None. Unlike leaving it, this is quick."""
        self._bypassed = around
        if around not in self._chains:
            used = [one for one in self._arounds if one != around]
            self._chains[around] = reduce(lambda call, one: partial(one, call), used, self._original)
        self._call = self._chains[around]

    def _chain(self) -> None:
        self._chains = {}
        self.bypass(self._bypassed)

    def _patched(self) -> contextlib.AbstractContextManager[None]:
        stock = getattr(self._owner, self.name)
        static: Any = inspect.getattr_static(self._owner, self.name, None)
        # `Function.apply` is a class method, written in Python or in C according to torch's version.
        is_class_method = isinstance(static, (classmethod, types.ClassMethodDescriptorType))

        def unbound(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return static.__get__(None, cls)(*args, **kwargs)

        @wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return self._call(*args, **kwargs)

        self._original = self._call = unbound if is_class_method else stock
        return replaced(self._owner, self.name, classmethod(wrapper) if is_class_method else wrapper)


def wrapped(owner: Any, name: str, around: Around) -> contextlib.AbstractContextManager[None]:
    """Step into a function that nobody else does."""
    return Point(owner, name).around(around)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Put `value` in place of any attribute, such as a class or a property."""
    original, is_inherited = vars(owner).get(name), name not in vars(owner)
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
