"""Passes the overlay on to the script's child processes, whatever environment it gives them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any

from .changes import Overlay
from .stand_ins import StandIn, once_imported, replace_everywhere, step_into

Original = Callable[..., Any]

# Flags that keep Python from loading our `sitecustomize`, each with its nearest harmless replacement.
_ISOLATING = {"-I": ["-s"], "-E": [], "-S": []}
_TAKING_A_VALUE = ("-W", "-X")
# The position of `cwd` among Popen's arguments after `args`. `env` comes next.
_CWD = 8


def pass_on(files: Overlay) -> None:
    """Keep `files.boot` on each child's PYTHONPATH. Its `sitecustomize` installs the overlay."""
    boot = files.boot

    def in_shell(text: Any) -> str:
        return re.sub(r"\bPYTHONPATH=", lambda found: found[0] + shlex.quote(boot + os.pathsep), os.fsdecode(text))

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
        if len(more) > _CWD:
            names = original.__code__.co_varnames[2:]
            more, kwargs = (), {**dict(zip(names, more)), **kwargs}  # noqa: B905 (the names go on)
        kwargs["env"] = environment(kwargs.get("env"))
        if kwargs.get("cwd") is not None:
            with contextlib.suppress(OSError):
                kwargs["cwd"] = files.find(os.fsdecode(kwargs["cwd"])).actual
        if isinstance(args, (list, tuple)):
            args = _with_actual_paths(files, list(map(in_shell, args)), kwargs.get("cwd")) if args else args
        elif kwargs.get("shell"):
            args = in_shell(args)
        original(process, args, *more, **kwargs)

    stock_set, stock_unset = os.putenv, os.unsetenv
    arounds: dict[str, Original] = {"putenv": set_variable, "unsetenv": set_variable}
    arounds.update(dict.fromkeys(("execve", "posix_spawn", "posix_spawnp"), execute))
    arounds["system"] = lambda original, command: original(in_shell(command))
    stock = {getattr(os, name): around for name, around in arounds.items() if hasattr(os, name)}
    replace_everywhere({original: StandIn(original, around) for original, around in stock.items()})
    once_imported("subprocess", functools.partial(step_into, path="Popen.__init__", around=popen))


def _with_actual_paths(files: Overlay, words: list[str], folder: str | None) -> list[str]:
    """Rewrite a command's arguments that name held-back files to their paths in the overlay.

    A Python child installs the overlay itself, so only its script's path is rewritten, and its isolating flags.
    """

    def actual(word: str) -> str:
        with contextlib.suppress(OSError, ValueError):
            entry = files.find(word, start=folder and os.path.normpath(folder), is_read=True)
            # A bare word, such as the `log` of `git log`, may match a file's name by chance.
            if files.is_held(entry.actual) and not word.startswith("-") and (os.sep in word or "." in word[1:]):
                return str(entry.actual)
        return word

    program = actual(words[0]) if os.sep in words[0] else words[0]
    if not os.path.basename(program).startswith("python"):
        return [program, *map(actual, words[1:])]
    count = 0
    while words[1 + count :] and words[1 + count].startswith("-") and words[1 + count] not in ("-c", "-m"):
        count += 2 if words[1 + count] in _TAKING_A_VALUE else 1
    flags = [flag for word in words[1 : 1 + count] for flag in _ISOLATING.get(word, [word])]
    return [program, *flags, *map(actual, words[1 + count : 2 + count]), *words[2 + count :]]
