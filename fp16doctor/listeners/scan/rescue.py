"""Lets a training step go on after FP16 has made one of its calls raise, so that one run shows all that follows too."""

import ast
import functools
import linecache
from collections.abc import Callable
from typing import Any

from fp16doctor.analysis.exceptions import raised
from fp16doctor.listeners.capture.tape import Call
from fp16doctor.listeners.watch.listener import WatchListener
from fp16doctor.loop.loop import Loop
from fp16doctor.loop.points import autocast_left_off
from fp16doctor.torch_support.full_precision import outside_autocast


class Rescue:
    """Notes the exception as a fault, and makes the call again in FP32."""

    def __init__(self, loop: Loop, watch: WatchListener) -> None:
        self.has_acted = False
        self._loop, self._watch = loop, watch

    def __call__(self, error: Exception, call: Call, widened: Callable[[], Any]) -> Any:
        """Return the FP32 result. Re-raises `error` if FP16 is not plainly its cause, or the script may catch it."""
        site = self._watch.tracker.site_of(error, self._watch.tracer.running_op)
        signal = raised(site if site.file else site._replace(file=call.line[0], line=call.line[1]), error, "forward")
        if signal.values["cause"] == "other" or _is_in_a_try(*call.line):
            raise error
        if call.state is not None:
            call.state.restore()
        try:
            with self._loop.unseen(), outside_autocast(), autocast_left_off():
                result = widened()
        except Exception:
            raise error from None
        self._watch.seen.add(signal)
        self._watch.tracer.running_op, self.has_acted = None, True
        return result


@functools.cache
def _is_in_a_try(file: str | None, line: int | None) -> bool:
    try:
        tree = ast.parse("".join(linecache.getlines(file or "")))
    except SyntaxError:
        return True
    bodies = (node.body for node in ast.walk(tree) if isinstance(node, ast.Try) and node.handlers)
    return any(body[0].lineno <= (line or 0) <= (body[-1].end_lineno or 0) for body in bodies)
