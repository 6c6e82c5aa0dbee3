"""Detects NumPy overflow in a float16 array that came from an FP16 tensor."""

import ast
import functools
import inspect
import linecache
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch

from fp16doctor.loop import events, holders
from fp16doctor.loop.loop import Loop
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support import frames

_WIDE_DTYPES = (float, np.float32, np.float64, "float", "float32", "float64", "double")


class ArrayProbe:
    """Reports the first NumPy overflow that occurs while the latest float tensor converted to NumPy was FP16.

    That stands in for the dtype of the overflow, which NumPy's error callback does not give. An overflow is
    excused if its expression shows a wider array or dtype, to which NumPy would have promoted the float16 one.
    """

    def __init__(self, loop: Loop) -> None:
        self.signals: list[Signal] = []
        self._is_half = False
        loop.on(events.ToNumpy, self._on_numpy)
        loop.hold(np.errstate(over="call", call=self._on_overflow))

    def _on_numpy(self, call: events.ToNumpy) -> Any:
        if next(frames.users_frames(), None) is not None and call.subject.is_floating_point():
            self._is_half = call.subject.dtype == torch.float16
        return call.proceed()

    def _on_overflow(self, *_: Any) -> None:
        outside = (
            one for one in frames.users_frames() if not Path(one.f_code.co_filename).is_relative_to(np.__path__[0])
        )
        if self._is_half and not self.signals and (frame := next(outside, None)) and not _computes_wide(frame):
            self.signals.append(Signal("array-overflow", Site(None, None, frame.f_code.co_filename, frame.f_lineno)))


def _computes_wide(frame: FrameType) -> bool:
    """Whether the expression that the frame is evaluating is known to be in float32 or float64."""
    source = "".join(linecache.getlines(frame.f_code.co_filename))
    node = _expression_at(source, inspect.getframeinfo(frame, 0).positions)
    return node is not None and _is_wide(node, frame.f_globals | holders.variables_of(frame) | {"float": float})


@functools.lru_cache(maxsize=64)
def _expression_at(source: str, span: Any) -> ast.AST | None:
    """The innermost expression, or statement such as `a *= b`, that covers an instruction's span."""
    try:
        nodes = [one for one in ast.walk(ast.parse(source)) if isinstance(one, (ast.expr, ast.AugAssign))]
    except SyntaxError:
        return None
    start, end = (span.lineno or 0, span.col_offset or 0), (span.end_lineno or 0, span.end_col_offset or 0)
    begun = (one for one in reversed(nodes) if (one.lineno, one.col_offset) <= start)
    return next((one for one in begun if end <= (one.end_lineno or 0, one.end_col_offset or 0)), None)


def _is_wide(node: ast.AST, variables: dict[str, Any]) -> bool:
    """Whether an expression reads a wide array or names a wide dtype, other than in an index or a comparison."""
    match node:
        case ast.Compare() | ast.Call(func=ast.Name("float" | "int" | "len")) | ast.Attribute(attr="shape" | "size"):
            return False
        case ast.Subscript(value=whole) if _is_wide(whole, variables):
            return True
    value = _value_of(node, variables)
    if isinstance(value, (list, tuple)) and value:
        value = value[0]
    if isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind == "f" and value.dtype.itemsize > 2
    if isinstance(value, (type, str)):
        return value in _WIDE_DTYPES
    parts = () if isinstance(node, ast.Subscript) else ast.iter_child_nodes(node)
    return any(_is_wide(part, variables) for part in parts)


def _value_of(node: ast.AST, variables: dict[str, Any]) -> Any:
    """The value of a constant, variable, attribute or dict entry, read without running any code. Otherwise None."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return variables.get(name)
        case ast.Attribute(owner, name):
            return inspect.getattr_static(_value_of(owner, variables), name, None)
        case ast.Subscript(owner, index):
            entries, key = _value_of(owner, variables), _value_of(index, variables)
            return dict.get(entries, key) if isinstance(entries, dict) and isinstance(key, (str, int)) else None
    return None
