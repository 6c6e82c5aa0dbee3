"""Checks whether autocast's weight cache is why a step's results are wrong."""

import torch

from fp16doctor.analysis.errors_from_fp32 import Deviation
from fp16doctor.analysis.thresholds import REPRODUCED_SHARE
from fp16doctor.records.profile import Signal
from fp16doctor.replay.half_runs import HalfRunner
from fp16doctor.replay.step import StepSnapshot


def stale_cast(half_runner: HalfRunner, snapshot: StepSnapshot, scale: float, worst: Deviation) -> Signal | None:
    """If the step writes to a weight, run it without the cache, and see whether the `worst` error goes away."""
    writes = [site for weight, site in half_runner.runner.self_updating.items() if weight.requires_grad]
    if not writes or not torch.is_autocast_cache_enabled():
        return None
    torch.set_autocast_cache_enabled(False)
    try:
        errors = half_runner.backing_off(snapshot, scale).errors
    finally:
        torch.set_autocast_cache_enabled(True)
    is_cured = errors is not None and errors.error_of(worst.parameter) < REPRODUCED_SHARE * min(worst.error, 1.0)
    return Signal("stale-cast", writes[0], worst.values()) if is_cured else None
