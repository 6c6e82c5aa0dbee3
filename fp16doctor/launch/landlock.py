"""Uses Linux's Landlock to deny a process and its children any write that the overlay did not redirect."""

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable
from typing import Any

# From linux/landlock.h and linux/prctl.h. The system calls have these numbers on x86 and on Arm.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVS = 1, 1, 38
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
# Removing files and folders, and making each of the seven kinds of file.
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 13))


def version() -> int:
    """The kernel's version of Landlock, or 0 if it has none."""
    return max(_call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION), 0) if sys.platform == "linux" else 0


def deny_writes_outside(writable: Iterable[str]) -> None:
    """Irreversibly limit the writes of this thread, and all that it starts, to these paths. No-op without Landlock."""
    if not (supported := version()):
        return
    handled = _WRITE_FILE | _CHANGE_FOLDER | _REFER * (supported >= 2) | _TRUNCATE * (supported >= 3)
    ruleset = _checked(_call("syscall", _CREATE_RULESET, struct.pack("=Q", handled), 8, 0))
    # A program may reopen /dev/stderr, which can lead to a log file outside the writable paths.
    for path in (*writable, "/dev/stderr"):
        # Not `os.open`, which would go through the overlay.
        if (handle := _call("open", os.fsencode(path), os.O_PATH)) >= 0:
            rights = handled if stat.S_ISDIR(os.fstat(handle).st_mode) else handled & (_WRITE_FILE | _TRUNCATE)
            _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0)
            os.close(handle)
    _checked(_call("prctl", _NO_NEW_PRIVS, 1, 0, 0, 0))
    _checked(_call("syscall", _RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def _call(function: str, *arguments: Any) -> int:
    """Call a function of the C library."""
    given = (ctypes.c_long(one) if isinstance(one, int) else one for one in arguments)
    return int(getattr(ctypes.CDLL(None, use_errno=True), function)(*given))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(f"Landlock could not be switched on: {os.strerror(ctypes.get_errno())}. Nothing was run.")
    return result
