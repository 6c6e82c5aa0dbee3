"""The checks on a patch beyond a clean scan: FP32 results are unchanged, and unrelated products stay in FP16."""

import ast
import functools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from fp16doctor.analysis.thresholds import FP32_CHANGE_ALLOWED, MASK_MAGNITUDE
from fp16doctor.errors import InputError
from fp16doctor.fix.patch import Patch
from fp16doctor.records.observation import Fp32Results, Line, Observation, Product
from fp16doctor.records.report import Report

# The contents to use in place of some files, by path.
Sources = Mapping[str, bytes]
# What a run of the user's program raises if a patch has broken it.
FAILURES = (InputError, ChildProcessError, RuntimeError)


class Program(Protocol):
    """The user's program, run with `sources` in place of those files' contents. The files stay as they are."""

    def scan(self, sources: Sources) -> Report: ...

    def observe(self, sources: Sources) -> Observation: ...

    def in_fp32(self, sources: Sources) -> Fp32Results: ...


class Fp32Comparison:
    """Measures patched programs against the original, all in FP32."""

    def __init__(self, program: Program) -> None:
        self._program = program

    @functools.cached_property
    def _original(self) -> Fp32Results | None:
        return self._results({})

    @functools.cached_property
    def _repeats(self) -> bool:
        """Whether a second run of the original gives the same results."""
        return self._change({}) <= FP32_CHANGE_ALLOWED

    def change(self, patch: Patch) -> float | None:
        """The largest relative change of a result. None if the original cannot be recorded, or does not repeat."""
        if self._original is None:
            return None
        change = self._change(patch.sources)
        return change if change <= FP32_CHANGE_ALLOWED or self._repeats else None

    def _results(self, sources: Sources) -> Fp32Results | None:
        try:
            return self._program.in_fp32(sources)
        except FAILURES:
            return None

    def _change(self, sources: Sources) -> float:
        old, new = self._original, self._results(sources)
        if old is None or new is None or old.arrays.keys() != new.arrays.keys():
            return np.inf
        return max((_relative_error(new.arrays[name], wanted) for name, wanted in old.arrays.items()), default=0.0)


def _relative_error(got: np.ndarray, wanted: np.ndarray) -> float:
    """The norm of the difference over that of `wanted`. Masked values depend on the dtype, and are left out."""
    if got.shape != wanted.shape:
        return np.inf
    counts = np.isfinite(wanted) & ((wanted > -MASK_MAGNITUDE) | (got > -MASK_MAGNITUDE))
    error = np.linalg.norm(got[counts] - wanted[counts]) / max(np.linalg.norm(wanted[counts]), np.finfo(float).tiny)
    return float(np.nan_to_num(error, nan=np.inf))


def widened_elsewhere(before: set[Product], after: set[Product], patch: Patch, places: Iterable[Line]) -> Line | None:
    """A line whose matrix products the patch moved from FP16 to FP32 without need, or None.

    `places` are the lines of the faults and the edits. A product may be widened anywhere in their functions, but a
    layer only if it is called on one of those very lines.
    """
    lines = set(places)
    functions = {function_at(patch, line) for line in lines}
    for product in sorted(one._replace(line=patch.old_line(one.line)) for one in after if not one.is_half):
        is_called_for = (
            product.line in lines if product.is_in_a_layer else function_at(patch, product.line) in functions
        )
        if product not in before and product._replace(is_half=True) in before and not is_called_for:
            return product.line
    return None


def function_at(patch: Patch, line: Line) -> Line:
    """The first line of the function around a line of the unpatched program. Line 0 for module-level code."""
    is_on_disk = line.file not in patch.files and Path(line.file).is_file()
    source = Path(line.file).read_bytes() if is_on_disk else patch.files.get(line.file, (b"",))[0]
    return Line(line.file, max((one.start for one in _functions(source) if line.number in one), default=0))


@functools.lru_cache(maxsize=32)
def _functions(source: bytes) -> list[range]:
    found = (one for one in ast.walk(ast.parse(source)) if isinstance(one, ast.FunctionDef))
    return [range(one.lineno, (one.end_lineno or one.lineno) + 1) for one in found]
