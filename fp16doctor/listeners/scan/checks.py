"""Replays a tape as the script ran it, to check that it is faithful or to find what caused an exception."""

import contextlib
import enum
import math
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fp16doctor.analysis.exceptions import one_line
from fp16doctor.analysis.non_finite import NonFiniteCauses
from fp16doctor.analysis.thresholds import TOLERANCE
from fp16doctor.errors import reraise_if_not_numerical
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.listeners.capture.tape_check import difference
from fp16doctor.listeners.capture.taping import Failure
from fp16doctor.listeners.capture.workloads import device_of
from fp16doctor.listeners.ranks import alone
from fp16doctor.listeners.scan.steps import TapedStep
from fp16doctor.loop.points import autocast_left_off
from fp16doctor.recording import sketch
from fp16doctor.recording.fp32_guard import Fp32Guard
from fp16doctor.recording.ops import OpRecorder
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.runtime.swaps import widening_layers
from fp16doctor.torch_support import frames
from fp16doctor.torch_support.trees import are_finite

Context = contextlib.AbstractContextManager[Any]
# Given a device type, returns a context that is equivalent to the script's FP16 autocast blocks.
Region = Callable[[str], Context]


class Blame(enum.Enum):
    """Why a script raised."""

    # As far as can be told, it would have in FP32 too.
    SCRIPT = enum.auto()
    FP16 = enum.auto()
    # Our own tracing or taping caused it.
    RECORDING = enum.auto()


def mismatch(step: TapedStep, region: Region) -> str | None:
    """How the tape's replay differs from the step that it was taped from, if it does."""
    tape, weights = step.tape, step.tape.trainable_by_name()
    if tape.failure is not None:
        return tape.failure
    collectives = alone.collectives_so_far()
    # A script that has ended may have left a gradient on a weight that belongs to no model.
    for weight in weights.values():
        weight.grad = None
    try:
        # A dispatch mode changes which kernels run, and the step itself ran under one.
        with OpRecorder(ModuleTracker(), equal_draws=False):
            loss = _replayed(tape, region)
            value = float(loss.detach())
            scale = min((step.scale, 1.0), key=lambda one: abs(value * one - step.loss))
            if step.gradients:
                (loss.float() * scale).backward()
        got = sketch.of_gradients(weights)
    except Exception as error:
        reraise_if_not_numerical(error)
        return f"running it again raises {one_line(error)}"
    finally:
        for weight in weights.values():
            weight.grad = None
    # Not comparable: only the real run overflows in a loss made of scaled gradients, or has other ranks' values.
    if not math.isfinite(step.loss) or alone.collectives_so_far() > collectives:
        return None
    # A gradient penalty may overflow only here, since the tape drops the scale of its `autograd.grad` call.
    wanted = step.gradients if step.gradients and sketch.are_finite(got) else None
    return difference(value, step.loss / scale, got, wanted, TOLERANCE)


def is_finite_in_fp32(tape: Tape) -> bool:
    """Whether the tape replays in FP32 without raising, and gives a finite result."""
    try:
        with _in_fp32():
            return are_finite(_replayed(tape, _nothing))
    except Exception as error:
        reraise_if_not_numerical(error)
        return False


def blame(crash: BaseException, failure: Failure | None, region: Region) -> Blame:
    """Find what caused `crash`, by replaying the failed call as written, in FP32 and under the tracer.

    `failure` is the latest exception that a taped call raised, which may be another one that the script caught.
    """
    if frames.is_raised_by_a_recorder(crash):
        return Blame.RECORDING
    if failure is None or failure.error is not crash or failure.tape.failure or not failure.tape.models:
        return Blame.SCRIPT
    if _raises(failure, region, contextlib.nullcontext()):
        return Blame.SCRIPT if _raises(failure, _nothing, _in_fp32()) else Blame.FP16
    tracer = ShadowFp32Mode(ModuleTracker(), NonFiniteCauses(), live=True)
    with tracer.calls:
        # Our NaN check in `multinomial` and similar ops emulates a GPU's assertion, so it is not the tracer's fault.
        is_check = traceback.extract_tb(crash.__traceback__)[-1].name == "_raise_if_nan"
        return Blame.RECORDING if not is_check and _raises(failure, region, tracer) else Blame.SCRIPT


def _raises(failure: Failure, region: Region, surroundings: Context) -> bool:
    try:
        with surroundings:
            result = _replayed(failure.tape, region)
            if failure.in_backward:
                result.backward()
    except Exception as error:
        reraise_if_not_numerical(error)
        return True
    return False


def _replayed(tape: Tape, region: Region) -> Any:
    device = device_of([tape]).type
    torch.clear_autocast_cache()
    with region(device):
        return tape.replay(device, honours_blocks=True)


@contextlib.contextmanager
def _in_fp32() -> Iterator[None]:
    with autocast_left_off(), widening_layers(), Fp32Guard(ModuleTracker(), True, (), lambda *_: None):
        yield


def _nothing(_: str) -> Context:
    return contextlib.nullcontext()
