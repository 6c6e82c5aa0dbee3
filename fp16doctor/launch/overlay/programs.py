"""mkdir, rm, cp, mv and touch in Python, so that a script's `os.system("rm -rf out")` goes through the overlay too."""

from __future__ import annotations

import functools
import getopt
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path


def _mkdir(flags: set[str], path: str) -> None:
    os.makedirs(path, exist_ok=True) if "p" in flags else os.mkdir(path)


def _rm(flags: set[str], path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path) and flags & {"r", "R"}:
        shutil.rmtree(path)
    elif os.path.lexists(path) or "f" not in flags:
        os.remove(path)


def _cp(flags: set[str], path: str, target: str) -> None:
    if os.path.isdir(path) and flags & {"r", "R", "a"}:
        shutil.copytree(path, _inside(target, path), symlinks=True, dirs_exist_ok=True)
    else:
        shutil.copy2(path, target)


def _inside(target: str, path: str) -> str:
    return os.path.join(target, os.path.basename(path.rstrip("/"))) if os.path.isdir(target) else target


# Each program's short flags that are understood here, what it does with one path, and whether it takes a target.
PROGRAMS: dict[str, tuple[str, Callable[..., object], bool]] = {
    "mkdir": ("pv", _mkdir, False),
    "rm": ("rRfv", _rm, False),
    "touch": ("", lambda _, path: Path(path).touch(), False),
    "cp": ("rRafpv", _cp, True),
    "mv": ("fv", lambda _, path, target: shutil.move(path, _inside(target, path)), True),
}


def main(folder: str, name: str, *arguments: str) -> int:
    """Act as the program, whose stand-in lies in `folder`. With any other flag, the real one is run."""
    known, act, has_target = PROGRAMS[name]
    try:
        options, paths = getopt.gnu_getopt(list(arguments), known)
    except getopt.GetoptError:
        options, paths = [], []
    if len(paths) <= has_target or (has_target and len(paths) > 2 and not os.path.isdir(paths[-1])):
        others = os.pathsep.join(path for path in os.get_exec_path() if path != folder)
        os.execv(shutil.which(name, path=others) or name, [name, *arguments])
    act = functools.partial(act, target=paths.pop()) if has_target else act
    status = 0
    for path in paths:
        try:
            act({flag[1] for flag, _ in options}, path)
        except OSError as failure:
            status = 1
            print(f"{name}: {failure}", file=sys.stderr)
    return status
