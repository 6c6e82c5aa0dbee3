"""How near FP16 came to FP32, in words that the terminal and the pages share."""

import math

from fp16doctor.records.quantities import counted, percent
from fp16doctor.records.tuning import Tuning

# FP16 has three digits, so a smaller error is its rounding alone.
_LEAST_SHOWN = 0.001


def error_text(share: float) -> str:
    """Format a relative error, so that one that is not zero never reads as zero."""
    return f"<{percent(_LEAST_SHOWN)}" if 0 < share < _LEAST_SHOWN else percent(share)


def against_fp32(tuning: Tuning) -> str | None:
    """Say how near the map comes to FP32: in the proof's gradients, and with `--verify`, in the final loss."""
    if tuning.map is None or (error := tuning.map.measured.get("gradient_error")) is None:
        return None
    gradients = f"the map's gradients differ by {error_text(error)} on the proof's batches."
    curves = {curve.name: curve for curve in tuning.curves}
    if not curves:
        return f"{gradients} To compare whole training runs, add --verify 100."
    wanted, got = curves["fp32"].final_loss, curves["map"].final_loss
    if curves["map"].exception or got is None or not math.isfinite(got):
        return f"{gradients} But training under it fails."
    if not wanted or not math.isfinite(wanted):
        return f"{gradients} Training in FP32 gave no loss to compare with."
    steps = counted(len(curves["map"].losses), "step")
    return f"{gradients} After {steps} of training, the loss differs by {error_text(abs(got / wanted - 1))}."
