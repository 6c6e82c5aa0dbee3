"""Checks that a tape computes what the script did."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fp16doctor.analysis.errors_from_fp32 import GradientErrors
from fp16doctor.analysis.exceptions import one_line
from fp16doctor.analysis.thresholds import RERUN_TOLERANCE
from fp16doctor.errors import reraise_if_not_numerical
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.recording import sketch
from fp16doctor.recording.state import ModelState
from fp16doctor.records.quantities import number, percent
from fp16doctor.torch_support.random_draws import RandomState


def mismatch(tape: Tape, loss: Tensor, backward: Callable[[], None]) -> str | None:
    """Run the script's `backward`, replay the tape, and describe how the two differ. None if they agree.

    The replay leaves the gradients, buffers and random state as the script's own pass left them.
    """
    weights = tape.trainable_by_name()
    wanted = _gradients_from(backward, weights, keep=True)
    if tape.failure is not None:
        return tape.failure
    states: list[ModelState | RandomState] = [*map(ModelState, tape.models), RandomState()]
    losses: list[Tensor] = []

    def replay() -> None:
        losses.append(tape.replay(loss.device.type, honours_blocks=False))
        losses[0].backward()

    try:
        got = _gradients_from(replay, weights, keep=False)
    except Exception as error:
        reraise_if_not_numerical(error)
        return f"running it again raises {one_line(error)}"
    finally:
        for state in states:
            state.restore()
    return difference(float(losses[0].detach()), float(loss), got, wanted, RERUN_TOLERANCE)


def _gradients_from(backward: Callable[[], None], weights: dict[str, Any], keep: bool) -> sketch.Sketches:
    """Run `backward` and sketch the gradients of that pass alone. With `keep`, they accumulate into `.grad` too."""
    held = {name: weight.grad for name, weight in weights.items()}
    try:
        for weight in weights.values():
            weight.grad = None
        backward()
        return sketch.of_gradients(weights)
    finally:
        for name, weight in weights.items():
            if not keep or weight.grad is None:
                weight.grad = held[name]
            elif held[name] is not None:
                weight.grad = held[name].add_(weight.grad)


def difference(
    loss: float, wanted_loss: float, got: sketch.Sketches, wanted: sketch.Sketches | None, tolerance: float
) -> str | None:
    """How a replay's loss and gradients differ from the script's. Without `wanted`, only the loss is compared."""
    is_close = math.isclose(loss, wanted_loss, rel_tol=tolerance, abs_tol=1e-12)
    if not is_close and (math.isfinite(loss) or math.isfinite(wanted_loss)):
        return f"running it again gives a loss of {number(loss)}, where the script had {number(wanted_loss)}"
    if wanted is None:
        return None
    if not sketch.are_finite(wanted):
        if sketch.are_finite(got):
            return "running it again gives finite gradients, where the script's were not"
        return None
    error = GradientErrors(sketch.compare(got, wanted)).whole_error() or 0.0
    if error <= tolerance:
        return None
    return f"running it again gives gradients that are {percent(error)} from the script's"
