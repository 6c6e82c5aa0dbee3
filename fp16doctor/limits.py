"""FP16's limits, and the thresholds that more than one package needs."""

import math

FP16_MAX = 65504.0
SMALLEST_NORMAL = 2.0**-14
SMALLEST_SUBNORMAL = 2.0**-24
# Below half the smallest subnormal, round-to-nearest gives zero.
FLUSHES_TO_ZERO = 2.0**-25
# A tensor whose largest value is this small has at most four bits left, and its typical values one or two.
STARVED = 2.0**-20
# The gap between neighbouring FP16 values, relative to the lower power of two.
SPACING = 2.0**-10

# Where a stock GradScaler starts.
DEFAULT_SCALE = 65536.0
# Peaks on unseen batches reach two to three times those of a short sample.
DEFAULT_HEADROOM = 4.0
# Gradients vary from batch to batch, and a scaler needs room to back off.
NARROWEST_WINDOW = 16.0


def power_of_two_below(value: float) -> float:
    return 2.0 ** math.floor(math.log2(value))
