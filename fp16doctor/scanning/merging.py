"""Joins what a script's real run showed with what its replays did. A replay explains a fault, and never acquits."""

import dataclasses
from collections.abc import Sequence

from fp16doctor.diagnosis.signals import is_error
from fp16doctor.records.profile import Signal

# The real run's signals that only say that something went wrong, and not what.
UNPLACED = ("non-finite", "bad-values", "poisoned", "scale-history", "crash")
# A replay's signals that show that FP16 is not the cause.
IN_FP32_TOO = ("fp32-fault", "bad-values")
# A signal of the real run, and those of a replay that say the same thing better.
_BETTER = {"starved": ("needs-scale", "underflow"), "growth": ("growth",), "poisoned": ("poisoned",)}
# A signal of a replay, and those of the real run that say the same thing better.
_WORSE = {"needs-scale": ("no-scaler",), "fp16-unused": ("no-fp16",), "stale-cast": ("stale-cache",)}
# Each says how the run ended, and comes after any cause.
_ENDINGS = ("scale-history", "crash")


def merged(live: Sequence[Signal], replayed: Sequence[Signal]) -> list[Signal]:
    """One signal for each fault, in the order of the steps. Within a step, the replay's come first."""
    live_kinds, kinds = {signal.kind for signal in live}, {signal.kind for signal in replayed}
    replayed = [signal for signal in replayed if live_kinds.isdisjoint(_WORSE.get(signal.kind, ()))]
    if any(signal.kind not in UNPLACED and is_error(signal) for signal in live):
        replayed = [signal for signal in replayed if not _is_a_guess(signal, live_kinds)]
    faults = [signal for signal in replayed if signal.kind != "peak" and is_error(signal)]
    lines = {_line_of(signal) for signal in faults if signal.site.file}
    # Only a replay can show that an overflow which left the results finite does no harm.
    judged = {_line_of(signal) for signal in replayed if signal.kind == "hidden-overflow"}
    in_fp32_too = min((signal.step for signal in faults if signal.kind in IN_FP32_TOO), default=None)

    def is_new(signal: Signal) -> bool:
        if signal.kind == "crash":
            return True
        if in_fp32_too is not None and (signal.step >= in_fp32_too or signal.kind in UNPLACED):
            return False
        if signal.values.get("is_untraced"):
            # The value may have gone on into the step, as a teacher's output does.
            is_explained = any(fault.step == signal.step for fault in faults)
            return not is_explained and kinds.isdisjoint(("side-fault", "side-overflow"))
        if signal.kind in UNPLACED:
            return not faults
        is_named = signal.phase != "optimizer" and _line_of(signal) in lines
        is_named |= signal.kind == "hidden-overflow" and _line_of(signal) in judged
        return not is_named and kinds.isdisjoint(_BETTER.get(signal.kind, ()))

    signals = [*replayed, *filter(is_new, live)]
    return sorted(signals, key=lambda signal: (signal.kind in _ENDINGS, signal.step))


def _is_a_guess(signal: Signal, live_kinds: set[str]) -> bool:
    """Whether a replay only met a NaN whose birth it did not see, as it does not inside `autograd.grad`."""
    if "inner-gradient" in live_kinds:
        return signal.kind in ("non-finite", "rounding")
    return signal.kind == "non-finite" and not signal.site.file


def _line_of(signal: Signal) -> tuple[str | None, int | None]:
    return signal.site.file, signal.site.line


def renumbered(signals: Sequence[Signal], numbers: Sequence[int]) -> list[Signal]:
    """Change each signal's step from a replay's tape index to the script's own step, `numbers[index]`."""
    return [dataclasses.replace(signal, step=numbers[min(signal.step, len(numbers) - 1)]) for signal in signals]
