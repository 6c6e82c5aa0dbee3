"""Script → Profile."""

import dataclasses
import time
from typing import NamedTuple

import torch

from fp16doctor.analysis.exceptions import raised, scaler_misuse
from fp16doctor.emulation.switch import as_on_a_gpu, describe
from fp16doctor.errors import InputError
from fp16doctor.launch.script import Script
from fp16doctor.listeners.watch import hooks
from fp16doctor.listeners.watch.listener import Loop
from fp16doctor.recording.ops import eager
from fp16doctor.records.profile import ModuleProfile, Profile, Run, Signal, Site
from fp16doctor.records.ranges import Range
from fp16doctor.replay.summaries import inner_peaks, versions, with_peak

NOT_CHECKED = (
    "With no FP32 rerun, watch cannot check lost precision, gradient error, whether an overflow that the loss hides "
    "does harm, or whether FP32 fails too, and it sees only a step's first overflow. scan checks all of these."
)


class Watched(NamedTuple):
    """The result of watching a script."""

    profile: Profile
    # The script's own exception.
    crash: BaseException | None


def watch(script: Script, steps: int, device: str | None = None) -> Watched:
    if steps < 1:
        raise InputError(f"steps is {steps}, but must be at least 1.")
    loop, started = Loop(steps), time.perf_counter()
    with as_on_a_gpu(device, script.package), eager():
        with hooks.installed(loop):
            crash = script.execute().crash
        loop.finish(crash is not None)
    signals, count = loop.seen.signals(loop.tracer.saw_fp16), loop.seen.steps
    if crash is not None and not any(signal.kind == "half-parameters" for signal in signals):
        signals.append(_crash_signal(loop, crash))
    elif not loop.has_trained and loop.tracer.saw_fp16 and (count := loop.tracker.outermost_calls):
        signals.append(Signal("no-training", Site(module=""), {"calls": count}))
    device_used = next(iter(loop.tracker.weights()), torch.empty(0)).device
    short = (f"The script ended after {count} of {steps} steps.",) * (count < steps and loop.has_trained)
    if loop.seen.skipped_every_step:
        short += (f"The scaler skipped all {count} steps, so no update was checked.",)
    run = Run(
        command="watch",
        source=str(script),
        steps=count,
        seed=None,
        device=str(device_used),
        numerics=describe(device_used),
        mode="as written",
        seconds=round(time.perf_counter() - started, 2),
        versions=versions(),
        caveats=(NOT_CHECKED, *short),
        script=script.command(),
    )
    return Watched(Profile(run, tuple(signals), _modules(loop, signals), loop.seen.window()), crash)


def watch_instead(script: Script, steps: int, device: str | None, reason: str) -> Watched:
    """For a script whose steps `scan` could not capture."""
    profile, crash = watch(script, steps, device)
    signals = (*profile.signals, Signal("not-captured", Site(module=""), {"reason": reason}))
    run = dataclasses.replace(
        profile.run, caveats=(reason, NOT_CHECKED.partition(" scan checks")[0], *profile.run.caveats[1:])
    )
    return Watched(dataclasses.replace(profile, run=run, signals=signals), crash)


def _crash_signal(loop: Loop, crash: BaseException) -> Signal:
    signal = raised(loop.tracker.site_of(crash, loop.tracer.running_op), crash, "forward")
    values = {"exception": signal.values["exception"]}
    if (cause := scaler_misuse(crash)) is not None:
        site = loop.early_exits.latest if cause == "no-update" else None
        return Signal(
            "scaler-misuse", site or signal.site.whole_line, values | {"cause": cause}, "optimizer", loop.seen.steps
        )
    if loop.tracer.saw_fp16 and signal.values["cause"] != "other":
        return signal
    return Signal("crash", signal.site.whole_line, values, step=loop.seen.steps)


def _modules(loop: Loop, signals: list[Signal]) -> tuple[ModuleProfile, ...]:
    loop.seen.ranges.flush()
    ranges, inner = loop.seen.ranges.ranges(), inner_peaks(signals)
    profiles = []
    for module, name in loop.tracker.names.items():
        kinds = ranges.get(name, {})
        kinds["activation"] = with_peak(kinds.get("activation", Range()), inner.get(name))
        returns_fp16 = name in loop.seen.returns_fp16 or name in inner
        profiles.append(ModuleProfile(name, type(module).__name__, "fp16", returns_fp16, **kinds))  # type: ignore[arg-type]
    return tuple(profiles)
