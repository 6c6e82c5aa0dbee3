"""Checks what loss scaling rests on: that scaling the loss scales every gradient alike."""

from fp16doctor.analysis.errors_from_fp32 import Deviation
from fp16doctor.analysis.loss_scale import first_to_drop_scale
from fp16doctor.analysis.thresholds import REPRODUCED_SHARE
from fp16doctor.errors import user_code
from fp16doctor.recording.backward_log import BackwardLog
from fp16doctor.records.facts import BackwardEvent
from fp16doctor.records.profile import Signal, Site
from fp16doctor.replay.step import StepSnapshot
from fp16doctor.replay.step_runner import StepRunner


def ignored_scale(runner: StepRunner, snapshot: StepSnapshot, scale: float, worst: Deviation) -> Signal | None:
    """The signal for a backward that drops the loss scale, if that alone gives the `worst` parameter its error."""
    scaled = _logged_run(runner, snapshot, scale)
    errors = runner.errors_from(snapshot, scale)
    if errors is None or (error := errors.error_of(worst.parameter)) < REPRODUCED_SHARE * min(worst.error, 1.0):
        return None
    site = first_to_drop_scale(_logged_run(runner, snapshot, 1.0), scaled, scale)
    owner = Site(module=worst.parameter.rpartition(".")[0])
    return Signal("ignores-scale", site or owner, worst._replace(error=error).values() | {"scale": scale}, "backward")


def _logged_run(runner: StepRunner, snapshot: StepSnapshot, scale: float) -> list[BackwardEvent]:
    log = BackwardLog(runner.tracker)
    with runner.step(snapshot, recorder=log) as step, user_code("loss()"):
        loss = step.forward()
        log.follow(loss)
        step.backward(loss, scale)
    return log.events
