"""Tells the user's stack frames from torch's and ours, to find the line that a finding should blame."""

import contextlib
import functools
import itertools
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

import torch

_OURS, _TORCH = Path(__file__).parents[1], Path(torch.__file__).parent
# Our code that runs in the middle of the user's, so that the search for the user's line must look past it.
_INSIDE_A_STEP = ["torch_support", "emulation", "recording", "runtime", "loop", "listeners"]
_INSIDE_A_STEP += ["replay/attention.py", "fix/probes.py"]
_SEEN_THROUGH = [_TORCH, Path(contextlib.__file__), *(_OURS / name for name in _INSIDE_A_STEP)]
# The search stops at a replay: the user's line outside it is `scaler.update()`, which is not to blame.
_REPLAY = _OURS / "runtime" / "catch" / "replay.py"
_RECORDERS = ("recording", "analysis", "listeners/watch", "listeners/capture", "listeners/scan")
# The recorders' functions that only run the user's op, or check it as a GPU would. An error there is the op's.
_PASSING_ON = (
    "__torch_dispatch__",
    "__torch_function__",
    "record",
    "run",
    "_run",
    "__call__",
    "followed",
    "_raise_if_nan",
)

Line = tuple[str, int] | tuple[None, None]


@functools.cache
def _role(filename: str) -> str:
    """Classify a file as "user", as "through" (skipped in a search), or as "ours" (where a search stops)."""
    path = Path(filename)
    if path == _REPLAY:
        return "ours"
    if any(path.is_relative_to(folder) for folder in _SEEN_THROUGH) or filename.startswith("<frozen"):
        return "through"
    return "ours" if path.is_relative_to(_OURS) else "user"


def is_users(frame: FrameType) -> bool:
    return _role(frame.f_code.co_filename) == "user"


def users_frames(start: FrameType | None = None) -> Iterator[FrameType]:
    """Yield the user's frames outwards from the caller or `start`, up to the code of ours that called them."""
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None and (role := _role(frame.f_code.co_filename)) != "ours":
        if role == "user":
            yield frame
        frame = frame.f_back


def is_called_by_us() -> bool:
    """Whether the patched torch function that is running was called by fp16doctor's own code."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    names = (f"{frame.f_globals.get('__name__', '')}:{frame.f_code.co_name}" for frame in frames)
    # Skip the listeners: they run inside the function's one patch, and are not its caller.
    outside = itertools.dropwhile(lambda name: name != "fp16doctor.loop.patching:wrapper", names)
    callers = (name for name in outside if not name.startswith(("fp16doctor.loop", "contextlib")))
    return next(callers, "").startswith("fp16doctor.")


def is_our_hook(hook: object) -> bool:
    """Whether a hook, or the function inside a `partial`, is fp16doctor's own."""
    return str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith("fp16doctor.")


def calling_line() -> Line:
    """The file and line of the innermost frame of the user's, or (None, None)."""
    frame = next(users_frames(), None)
    return (None, None) if frame is None else (frame.f_code.co_filename, frame.f_lineno)


def module_being_entered() -> object:
    """The module whose arguments a precision map is casting right now, or None.

    It is read from the stack, since the cast comes before any of the module's hooks.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code.co_name != "_call_impl" and _role(frame.f_code.co_filename) == "through":
        if frame.f_code.co_name == "call_converted":
            return frame.f_locals["module"]
        frame = frame.f_back
    return None


def is_raised_by_a_recorder(error: BaseException) -> bool:
    """Whether the error comes from our own measuring, and not from an op of the user's that we only passed on."""
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    code = next((one for one in reversed(codes) if not Path(one.co_filename).is_relative_to(_TORCH)), None)
    is_ours = code is not None and any(Path(code.co_filename).is_relative_to(_OURS / name) for name in _RECORDERS)
    return is_ours and code is not None and code.co_name not in _PASSING_ON


def raising_line(error: BaseException) -> Line:
    """The file and line of the user's innermost frame in the error's traceback, or (None, None)."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if _role(frame.f_code.co_filename) == "user":
            return frame.f_code.co_filename, line
    return None, None
