"""Runs Python code under the real protection, with or without the kernel's help. It imports no torch."""

import os
import subprocess
import sys
from pathlib import Path

from fp16doctor.launch.protection import Protection

_WITH_LANDLOCK = (
    "import os, sys; from fp16doctor.launch import landlock; landlock.deny_writes_outside({!r}); "
    "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
)


def python(*arguments, allowed=(), landlock=False, **options):
    """The finished process, with the paths that were `held_back`."""
    protection = Protection(allowed)
    try:
        protection.prepare()
        first = ["-c", _WITH_LANDLOCK.format(protection.writable)] if landlock else []
        command = [sys.executable, *first, *map(str, arguments)]
        done = subprocess.run(command, env=protection.environment(), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        protection.deliver()
        done.held_back = protection.held_back()
    finally:
        protection.remove()
    return done


def snapshot(folder="."):
    """All that can be told about the files in a folder, the time of each one's last change of any kind included."""
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".fp16doctor"]
        for path in (Path(parent, name) for name in (*folders, *files)):
            status = path.lstat()
            content = path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes()
            found[str(path)] = (status.st_mode, status.st_ino, status.st_mtime_ns, status.st_ctime_ns, content)
    return found
