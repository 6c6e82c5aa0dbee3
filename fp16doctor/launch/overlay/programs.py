"""The shell's file commands in Python, so that a script's `os.system("rm -rf out")` goes through the overlay too."""

from __future__ import annotations

import getopt
import os
import re
import shutil
import stat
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


def _chmod(flags: set[str], path: str, mode: str) -> None:
    new = stat.S_IMODE(os.stat(path).st_mode)
    for who, sign, rights in re.findall(r"([ugoa]*)([-+=])([rwxX]*)", mode):
        scope = sum({"u": 0o700, "g": 0o070, "o": 0o007}.get(one, 0) for one in set(who.replace("a", "ugo") or "ugo"))
        bits = scope & sum({"r": 0o444, "w": 0o222, "x": 0o111}[one] for one in set(rights.lower()))
        new = {"+": new | bits, "-": new & ~bits, "=": new & ~scope | bits}[sign]
    os.chmod(path, int(mode, 8) if mode.isdecimal() else new)
    for name in os.listdir(path) if "R" in flags and os.path.isdir(path) and not os.path.islink(path) else ():
        _chmod(flags, os.path.join(path, name), mode)


def _inside(target: str, path: str) -> str:
    return os.path.join(target, os.path.basename(path.rstrip("/"))) if os.path.isdir(target) else target


# By program: the short flags supported here, the function for one path, and the position of its other operand.
PROGRAMS: dict[str, tuple[str, Callable[..., object], int | None]] = {
    "mkdir": ("pv", _mkdir, None),
    "rm": ("rRfv", _rm, None),
    "touch": ("", lambda _, path: Path(path).touch(), None),
    "chmod": ("Rfv", _chmod, 0),
    "cp": ("rRafpv", _cp, -1),
    "mv": ("fv", lambda _, path, target: shutil.move(path, _inside(target, path)), -1),
}


def main(folder: str, name: str, *arguments: str) -> int:
    """Run one of PROGRAMS for its wrapper script in `folder`. Unsupported arguments go to the real program."""
    known, act, position = PROGRAMS[name]
    try:
        options, paths = getopt.gnu_getopt(list(arguments), known)
    except getopt.GetoptError:
        options, paths = [], []
    other = [paths.pop(position)] if paths and position is not None else []
    if not paths or (position == -1 and len(paths) > 1 and not os.path.isdir(other[0])):
        others = os.pathsep.join(path for path in os.get_exec_path() if path != folder)
        os.execv(shutil.which(name, path=others) or name, [name, *arguments])
    status = 0
    for path in paths:
        try:
            act({flag[1] for flag, _ in options}, path, *other)
        except OSError as failure:
            status = 1
            print(f"{name}: {failure}", file=sys.stderr)
    return status
