"""The lowest loss scale that keeps gradients faithful."""

import math

from fp16doctor.analysis.errors_from_fp32 import GradientErrors
from fp16doctor.analysis.loss_scale import LOWEST_SCALE, lowest_scale_from_histograms
from fp16doctor.analysis.thresholds import NARROWEST_WINDOW
from fp16doctor.execution.half_runs import HalfRun, HalfRunner
from fp16doctor.execution.reference import Reference, StepSnapshot
from fp16doctor.formats import power_of_two_below
from fp16doctor.records.scaling import ScaleWindow


def find_window(
    reference: Reference, half_runner: HalfRunner, snapshot: StepSnapshot, good: HalfRun, ceiling: float, start: float
) -> ScaleWindow:
    """Read off the histograms where that leaves plenty of room, and measured on `snapshot` where it matters."""
    lowest = lowest_scale_from_histograms(reference.ranges.ranges(), half_runner.returns_fp16)
    if good.scale > start or lowest > start or lowest * NARROWEST_WINDOW > ceiling:
        lowest = _measure(reference, half_runner, snapshot, good)
    return ScaleWindow(min(lowest, ceiling), ceiling)


def _measure(reference: Reference, half_runner: HalfRunner, snapshot: StepSnapshot, good: HalfRun) -> float:
    floor = reference.floor(snapshot, max(len(snapshot.floors), 1))
    regardless = {each.parameter for each in GradientErrors(good.squares).deviations(floor)}
    # FP16 spans 2^40, so whatever is faithful at one scale has flushed 2^40 below it.
    high = int(math.log2(power_of_two_below(good.scale)))
    low = max(high - 40, int(math.log2(LOWEST_SCALE)) - 1)
    while high - low > 1:
        middle = (low + high) // 2
        squares = half_runner.run(snapshot, 2.0**middle).squares
        faithful = (
            squares is not None and {each.parameter for each in GradientErrors(squares).deviations(floor)} <= regardless
        )
        low, high = (low, middle) if faithful else (middle, high)
    return 2.0**high
