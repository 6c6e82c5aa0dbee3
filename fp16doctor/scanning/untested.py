"""Says what a scan of a script did not test, in a line each."""

from collections.abc import Sequence

from fp16doctor.listeners.scan.listener import Phase, ScanListener
from fp16doctor.listeners.scan.steps import TapedStep
from fp16doctor.records.profile import Profile
from fp16doctor.records.quantities import counted

SIDE_CODE = "The code beside the training step was checked for NaN, and could not be compared with FP32."
NEVER_IN_FP16 = "The script has no FP16 of its own. Its calls were only replayed as they would run after .half()."
NOT_RUN = "The script was recorded in FP32 and its steps replayed. Its own FP16 run, and its loop, were not checked."
_NEVER_TRAINED = "The script made an optimizer and never trained, so only inference was tested."
_ADDED_AMP = "The script has no FP16 of its own, so it ran as under `fp16doctor run --amp`."
_DATA_PARALLEL = "Trainer gives DataParallel no autocast, so `python` trains this in FP32. `run` and this scan add it."
_RESCUED = "The script would have ended at its first exception. That call was made again in FP32, so that it went on."
_WIDENED = "Its trainable weights are bfloat16, and were widened to FP32, as under `--amp`."


def of_run(listener: ScanListener, live: Profile, has_crashed: bool) -> list[str]:
    """Caveats on how far the script ran, what the scan changed in it, and what it never reached."""
    lines = [listener.obstacle] if listener.obstacle else []
    if listener.inference.is_on:
        if listener.was_stopped and (uncalled := listener.inference.uncalled()):
            lines.append(f"{counted(len(uncalled), 'layer')} of other models had not been called when it was stopped.")
        stopped = (
            f"The script was stopped after {counted(listener.inference.calls, 'call')}, so its later code never ran."
        )
        return lines + [stopped] * listener.was_stopped + [_NEVER_TRAINED] * listener.inference.may_train
    lines += [_ADDED_AMP] * listener.precision.has_added_amp + [_WIDENED] * listener.precision.has_widened
    lines += [_DATA_PARALLEL] * listener.precision.trainers_autocast.has_acted
    lines += [_RESCUED] * listener.rescue.has_acted
    request, count = listener.request, listener.count
    if listener.fault:
        lines.append(f"The first fault came in step {listener.fault[0].number}.")
    elif listener.phase in (Phase.WAITING, Phase.EXAMINING):
        ending = "The time ran out after" if listener.is_out_of_time else "The script ran for"
        lines.append(f"{ending} {counted(count, 'step')}. This verdict is that of the last ones.")
    elif 0 < (taken := count - listener.first_watched) < request.steps:
        lines.append(f"The loop ended after {taken} of {request.steps} steps.")
    if not count and not has_crashed and listener.obstacle is None:
        lines.append("If the script only evaluates, scan it with --mode inference.")
    if not count or has_crashed:
        return lines
    if not live.run.steps:
        lines.append("No optimizer step was reached, so no update was checked. More --steps reach one.")
    lines += live.run.caveats
    if not listener.side.has_evaluated:
        lines.append("No evaluation ran in these steps, so none was tested.")
    return lines


def of_steps(steps: Sequence[TapedStep], compared: Sequence[TapedStep]) -> list[str]:
    """Caveats on the steps that were not compared with FP32, or were compared on another step's weights."""
    lines = []
    if compared and (missing := len(steps) - len(compared)):
        lines.append(f"{missing} of {len(steps)} steps were not compared with FP32, as NaN had reached their inputs.")
    if inexact := sum(not step.is_exact for step in compared):
        lines.append(f"{inexact} of {len(steps)} steps were compared with FP32 on the weights of a step near them.")
    return lines


def of_calls(compared: int, count: int) -> list[str]:
    """The caveat for an inference script of whose `count` calls only some were compared with FP32."""
    line = f"{compared} of {count} calls were compared with FP32. The others were checked for NaN."
    return [line] if compared < count else []


def not_compared(failure: str | None) -> str:
    because = f", since {failure}" if failure else ""
    return f"No step was compared with FP32{because}. So lost precision would not show."
