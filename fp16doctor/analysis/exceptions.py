"""Classifies the exceptions that a step raises in FP16 by their cause."""

import linecache
import re

from fp16doctor.credentials import conceal
from fp16doctor.records.profile import Signal, Site

# Torch has no exception types for these causes, so they are told apart by the message.
_PHRASES = {
    "constant": ("without overflow",),
    "refused": ("unsafe to autocast",),
    "no-kernel": ("not implemented for", "low precision", "powers of two", "half precision", "unsupported dtype"),
    "mixed-dtypes": ("same dtype", "same type", "same scalar type", "dtypes match", "should be the same",
                     "expected scalar type", "expected dtype", "mixed dtype"),
}  # fmt: skip
_SCALER_PHRASES = {
    "no-update": "since the last update()",
    "unscale-after-step": "unscale_() is being called after step()",
    "no-gradients": "No inf checks were recorded for this optimizer",
    "no-step": "No inf checks were recorded prior to update",
    "no-scale": "_scale is None",
    "closure": "Closure use is not currently supported",
}
# The op behind each cause that raises before any recorder sees it.
_RAISING_OPS = {"constant": "masked_fill", "refused": "binary_cross_entropy"}
_MOST_CHARACTERS = 200
_JUMP = re.compile(r"(^|:)\s*(continue|break|return)\b")


def one_line(error: BaseException) -> str:
    """An exception's type and the start of its message on one line, with secrets concealed."""
    return f"{type(error).__name__}: {' '.join(conceal(str(error)).split())[:_MOST_CHARACTERS]}"


def raised(site: Site, error: BaseException, phase: str) -> Signal:
    """The "raises" signal for an exception at `site`, with the cause read from its message."""
    text = " ".join(str(error).split()).lower()
    known = (cause for cause, phrases in _PHRASES.items() if any(phrase in text for phrase in phrases))
    cause = next(known, "no-kernel" if "half" in text else "other")
    values = {"cause": cause, "exception": one_line(error)}
    return Signal("raises", site._replace(op=site.op or _RAISING_OPS.get(cause)), values, phase)


def scaler_misuse(error: BaseException) -> str | None:
    """Which misuse of a GradScaler the exception reports, as a key of `_SCALER_PHRASES`, or None."""
    return next((cause for cause, phrase in _SCALER_PHRASES.items() if phrase in str(error)), None)


def is_from_anomaly_mode(error: BaseException) -> bool:
    return "returned nan values in its" in str(error)


def jump_past_update(after: Site) -> Site | None:
    """Find the `continue`, `break` or `return` that skips `scaler.update()`, by reading the source below `after`.

    Returns None unless exactly one lies before the next `.update()`.
    """
    jumps: list[int] = []
    for number, line in enumerate(linecache.getlines(after.file or "")[after.line or 0 :], (after.line or 0) + 1):
        if ".update()" in (code := line.partition("#")[0]):
            return Site(None, None, after.file, jumps[0]) if len(jumps) == 1 else None
        jumps += [number] if _JUMP.search(code) else []
    return None
