"""Finds the loss scales that keep gradients inside FP16's range, and the faults in a scaler's history."""

import math
from collections.abc import Container

from fp16doctor.analysis.thresholds import FEWEST_SETTLED_STEPS, RERUN_TOLERANCE, STUCK_SCALE_STEPS, TENSOR_TOLERANCE
from fp16doctor.formats import HALF, power_of_two_below
from fp16doctor.records.facts import BackwardEvent
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.ranges import Range
from fp16doctor.records.scaling import ScaleWindow

# The bounds of any search for a loss scale.
LOWEST_SCALE, HIGHEST_SCALE = 2.0**-16, 2.0**60

# For each module, its "activation", "gradient" and "weight_gradient".
ModuleRanges = dict[str, dict[str, Range]]


def lowest_scale_from_histograms(ranges: ModuleRanges, fp16_modules: Container[str]) -> float:
    """The lowest loss scale at which no FP16 layer with weights loses more than TENSOR_TOLERANCE to underflow."""
    weighted = [kinds for name, kinds in ranges.items() if name in fp16_modules and "weight_gradient" in kinds]
    scale = LOWEST_SCALE
    for measured in (kinds[kind] for kinds in weighted for kind in ("gradient", "weight_gradient") if kind in kinds):
        while scale < HIGHEST_SCALE and measured.underflow_error(scale) > TENSOR_TOLERANCE:
            scale *= 2
    return scale


def window_from_histograms(ranges: ModuleRanges, fp16_modules: Container[str]) -> ScaleWindow | None:
    """Estimate the usable loss scales from gradient ranges, for a run that cannot be repeated at other scales.

    Returns None if no gradient passed through an FP16 module.
    """
    halves = (kinds for name, kinds in ranges.items() if name in fp16_modules)
    peaks = (measured.max or 0.0 for kinds in halves for kind, measured in kinds.items() if kind != "activation")
    if not (peak := max(peaks, default=0.0)):
        return None
    highest = power_of_two_below(HALF.largest / peak)
    return ScaleWindow(min(lowest_scale_from_histograms(ranges, fp16_modules), highest), highest)


def window_values(window: ScaleWindow, start: float) -> dict[str, float]:
    """The window and the scaler's starting scale as entries for `Signal.values`."""
    return {"scale": start, "lowest": window.min, "highest": window.max, "suggested": window.suggested}


def window_signal(window: ScaleWindow, start: float) -> Signal:
    """The "window" signal, with how many times a scaler that begins at `start` must back off to get inside."""
    backoffs = max(0, math.ceil(math.log2(start / window.max)))
    values = window_values(window, start) | {"width": window.width, "backoffs": backoffs}
    return Signal("window", Site(module=""), values, "backward")


def scale_history_signal(first: float, last: float, skipped: list[bool]) -> Signal:
    """Summarise a run whose scale went from `first` to `last`. `skipped` says which steps the scaler skipped."""
    settled = skipped[skipped.index(False) :] if False in skipped else []
    late_skips = sum(settled) / len(settled) if len(settled) >= FEWEST_SETTLED_STEPS else 0.0
    values = {"first": first, "last": last, "steps": len(skipped), "skipped": sum(skipped), "late_skips": late_skips}
    return Signal("scale-history", Site(module=""), values, "optimizer")


def stuck_scale(scales: list[float], skipped: list[bool], site: Site) -> list[Signal]:
    """A "scale-stuck" signal if the latest steps all overflowed and the scale did not back off."""
    latest = scales[-STUCK_SCALE_STEPS:]
    is_stuck = len(latest) == STUCK_SCALE_STEPS and all(skipped[-STUCK_SCALE_STEPS:]) and min(latest) == max(latest) > 1
    return [Signal("scale-stuck", site, {"scale": latest[0], "steps": len(latest)}, "optimizer")] if is_stuck else []


def restarted_scale(scales: list[float], skipped: list[bool], new_runs: Container[int], site: Site) -> list[Signal]:
    """A "scale-restarts" signal if the scale jumped back to its initial value, as when a loop makes a new scaler.

    Jumps at `new_runs`, the steps that begin another training run such as a new fold, do not count.
    """
    leaps = (
        step for step in range(1, len(scales)) if scales[step] == scales[0] > scales[step - 1] * (2 - skipped[step - 1])
    )
    since = skipped[next((step for step in leaps if step not in new_runs), len(skipped)) :]
    if len(since) < FEWEST_SETTLED_STEPS:
        return []
    return [Signal("scale-restarts", site, {"scale": scales[0], "share": sum(since) / len(since)}, "optimizer")]


def first_to_drop_scale(unscaled: list[BackwardEvent], scaled: list[BackwardEvent], scale: float) -> Site | None:
    """The first site in the backward pass whose output does not grow with the loss scale.

    `unscaled` and `scaled` are the logs of the same step at a scale of 1 and at `scale`.
    """

    def carries(before: float, after: float) -> bool:
        return before > 0 and math.isclose(after, before * scale, rel_tol=RERUN_TOLERANCE)

    for plain, event in zip(unscaled, scaled, strict=False):
        if plain.site != event.site:
            # The code has branched on the size of a gradient.
            return event.site
        made = [pair for pair in zip(plain.made, event.made, strict=False) if any(pair)]
        if any(map(carries, plain.given, event.given)) and not all(carries(*pair) for pair in made):
            return event.site
    return None
