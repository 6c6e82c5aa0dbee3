"""Passes the overlay on to the script's child processes, whatever environment it gives them."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any

from .changes import Overlay
from .stand_ins import StandIn, once_imported, replace_everywhere, step_into

Original = Callable[..., Any]

# Each makes Python ignore PYTHONPATH. Beside it are the flags that keep the rest of its meaning.
_ISOLATING = {"-I": ["-s"], "-E": []}


def pass_on(files: Overlay, boot: str) -> None:
    """`boot` is the folder whose `sitecustomize` installs the overlay in a Python that has it on its PYTHONPATH."""

    def with_boot(value: Any) -> str:
        others = [path for path in os.fsdecode(value).split(os.pathsep) if path not in ("", boot)]
        return os.pathsep.join([boot, *others])

    def environment(given: Mapping[Any, Any] | None) -> dict[str, Any]:
        variables = {os.fsdecode(name): value for name, value in (os.environ if given is None else given).items()}
        return {**variables, "PYTHONPATH": with_boot(variables.get("PYTHONPATH", ""))}

    def set_variable(_: Original, name: Any, value: Any = None) -> None:
        if os.fsdecode(name) == "PYTHONPATH":
            value = with_boot(value or "")
        stock_unset(name) if value is None else stock_set(name, value)

    def execute(original: Original, path: Any, argv: Any, env: Any, **kwargs: Any) -> Any:
        return original(path, argv, environment(env), **kwargs)

    def popen(original: Original, process: Any, args: Any, *more: Any, **kwargs: Any) -> None:
        kwargs["env"] = environment(kwargs.get("env"))
        if kwargs.get("cwd") is not None:
            with contextlib.suppress(OSError):
                kwargs["cwd"] = files.find(os.fsdecode(kwargs["cwd"])).actual
        if isinstance(args, (list, tuple)) and args and not kwargs.get("shell"):
            args = _with_actual_paths(files, list(map(os.fsdecode, args)), kwargs.get("cwd"))
        original(process, args, *more, **kwargs)

    stock_set, stock_unset = os.putenv, os.unsetenv
    arounds: dict[str, Original] = {"putenv": set_variable, "unsetenv": set_variable}
    arounds.update(dict.fromkeys(("execve", "posix_spawn", "posix_spawnp"), execute))
    stock = {getattr(os, name): around for name, around in arounds.items() if hasattr(os, name)}
    replace_everywhere({original: StandIn(original, around) for original, around in stock.items()})
    once_imported("subprocess", functools.partial(step_into, path="Popen.__init__", around=popen))


def _with_actual_paths(files: Overlay, words: list[str], folder: str | None) -> list[str]:
    """A program is given the actual path of what the script has written. Python needs only that of its own script."""

    def actual(word: str) -> str:
        with contextlib.suppress(OSError, ValueError):
            entry = files.find(word, start=folder and os.path.normpath(folder), is_read=True)
            if word and files.is_held(entry.actual) and not word.startswith("-"):
                return str(entry.actual)
        return word

    program = actual(words[0]) if os.sep in words[0] else words[0]
    if not os.path.basename(program).startswith("python"):
        return [program, *map(actual, words[1:])]
    count = next((index for index, word in enumerate(words[1:]) if word in ("-c", "-m") or word[:1] != "-"), len(words))
    flags = [flag for word in words[1 : 1 + count] for flag in _ISOLATING.get(word, [word])]
    return [program, *flags, *map(actual, words[1 + count : 2 + count]), *words[2 + count :]]
