"""Patches functions and classes of other modules, at once or when the module is imported."""

from __future__ import annotations

import functools
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class StandIn:
    """Calls `around(original, ...)`, and otherwise passes for `original`, which is a built-in function or a class.

    A Python function would not do: it becomes a method in a class's body, and is not in `os.supports_dir_fd`.
    """

    def __init__(self, original: Any, around: Callable[..., Any]) -> None:
        self.__wrapped__, self._around = original, around
        self.__module__, self.__doc__ = original.__module__, original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__wrapped__, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, self.__wrapped__)

    def __subclasscheck__(self, cls: type) -> bool:
        return issubclass(cls, self.__wrapped__)

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __or__(self, other: Any) -> Any:
        return self.__wrapped__ | other

    def __ror__(self, other: Any) -> Any:
        return other | self.__wrapped__


def replace_everywhere(replacements: dict[Any, Any]) -> None:
    """Replace each function under every name that an imported module has for it, and in `tempfile`'s defaults."""
    by_id = {id(original): replacement for original, replacement in replacements.items()}
    for module in list(sys.modules.values()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if id(value) in by_id:
                setattr(module, name, by_id[id(value)])
    closer = getattr(sys.modules.get("tempfile"), "_TemporaryFileCloser", object)
    for method in (one for one in vars(closer).values() if getattr(one, "__defaults__", None)):
        method.__defaults__ = tuple(by_id.get(id(value), value) for value in method.__defaults__)


def step_into(module: ModuleType, path: str, around: Callable[..., Any]) -> None:
    """Patch the function, class or method at the dotted `path` to call `around(original, ...)`, if it exists."""
    *owners, name = path.split(".")
    owner = functools.reduce(lambda parent, child: getattr(parent, child, None), owners, module)  # type: ignore[arg-type,return-value]
    if owner is None or (original := getattr(owner, name, None)) is None:
        return
    if not isinstance(owner, type):
        setattr(owner, name, StandIn(original, around))
        return
    is_static = isinstance(
        next(vars(cls)[name] for cls in owner.__mro__ if name in vars(cls)), (staticmethod, classmethod)
    )
    method = functools.wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
    setattr(owner, name, staticmethod(method) if is_static else method)


class _ImportHooks:
    """A finder that runs hooks on a module once it is imported. wrapt has one, but a child may lack wrapt."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Callable[[ModuleType], None]]] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if (hooks := self.hooks.pop(name, None)) is None:
            return None
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.hooks[name] = hooks
        # Built-in and frozen modules share one loader, which is a class.
        if spec is not None and hasattr(spec.loader, "exec_module") and not isinstance(spec.loader, type):
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                for hook in hooks if module.__name__ == name else ():
                    hook(module)

            spec.loader.exec_module = exec_module
        return spec


_finder = _ImportHooks()


def once_imported(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` with the module once it has been imported, or at once if it already is."""
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    if name in sys.modules:
        hook(sys.modules[name])
    else:
        _finder.hooks.setdefault(name, []).append(hook)
