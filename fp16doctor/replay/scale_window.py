"""Finds the lowest loss scale that keeps gradients faithful."""

import math

from fp16doctor.analysis.loss_scale import LOWEST_SCALE, lowest_scale_from_histograms
from fp16doctor.analysis.thresholds import NARROWEST_WINDOW
from fp16doctor.formats import HALF, power_of_two_below
from fp16doctor.records.scaling import ScaleWindow
from fp16doctor.replay.half_runs import HalfRun, HalfRunner
from fp16doctor.replay.noise_floor import noise_floors
from fp16doctor.replay.reference import Reference
from fp16doctor.replay.step import StepSnapshot


def find_window(
    reference: Reference, half_runner: HalfRunner, snapshot: StepSnapshot, good: HalfRun, ceiling: float, start: float
) -> ScaleWindow:
    """The loss scales that work, up to `ceiling`.

    The lowest is read off the histograms where that leaves plenty of room, and else measured on `snapshot`.
    """
    lowest = lowest_scale_from_histograms(reference.ranges.ranges(), half_runner.returns_fp16)
    matters = good.scale > start or lowest > start or lowest * NARROWEST_WINDOW > ceiling
    if matters and reference.is_reproducible:
        lowest = _measure(half_runner, snapshot, good)
    return ScaleWindow(min(lowest, ceiling), ceiling)


def _measure(half_runner: HalfRunner, snapshot: StepSnapshot, good: HalfRun) -> float:
    """Bisect for the lowest scale at which no more parameters deviate than at the `good` one."""
    floors = noise_floors(half_runner.runner, snapshot, max(len(snapshot.noise_floors), 1))

    def deviating(run: HalfRun) -> set[str] | None:
        return None if run.errors is None else {deviation.parameter for deviation in run.errors.deviations(floors)}

    regardless = deviating(good) or set()
    # Whatever is faithful at one scale has flushed a whole range below it.
    high = int(math.log2(power_of_two_below(good.scale)))
    low = max(high - HALF.octaves, int(math.log2(LOWEST_SCALE)) - 1)
    while high - low > 1:
        middle = (low + high) // 2
        found = deviating(half_runner.run(snapshot, 2.0**middle))
        low, high = (low, middle) if found is not None and found <= regardless else (middle, high)
    return 2.0**high
