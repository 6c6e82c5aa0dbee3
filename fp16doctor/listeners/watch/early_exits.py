"""Finds the `continue`, `break` or `return` by which a loop got past `scaler.update()`."""

import linecache
import sys
from types import FrameType
from typing import Any

from fp16doctor.records.profile import Site
from fp16doctor.torch_support import frames

_JUMPS = ("continue", "break", "return")


class EarlyExits:
    """Traces the lines of one frame, from `start` to `stop`. Under a debugger or a coverage tool it does nothing."""

    def __init__(self) -> None:
        self.latest: Site | None = None
        self._frame: FrameType | None = None

    def start(self) -> None:
        if sys.gettrace() is None and (frame := next(frames.users_frames(), None)) is not None:
            self._frame, frame.f_trace = frame, self._on_line
            # Python calls a frame's own function only while there is a global one.
            sys.settrace(_ignore)

    def stop(self) -> None:
        if self._frame is not None:
            sys.settrace(None)
            self._frame.f_trace = None
        self._frame = None

    def forget(self) -> None:
        self.stop()
        self.latest = None

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Any:
        file, line = frame.f_code.co_filename, frame.f_lineno
        words = linecache.getline(file, line).partition("#")[0].split() if event == "line" else []
        if self.latest is None and words and (words[0] in _JUMPS or words[-1] in _JUMPS):
            self.latest = Site(None, None, file, line)
        return self._on_line


def _ignore(frame: FrameType, event: str, argument: Any) -> None:
    return None
