"""Script → Profile."""

import contextlib
import os
import runpy
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from fp16doctor.analysis.exceptions import raised
from fp16doctor.emulation.switch import cuda_numerics, describe
from fp16doctor.errors import InputError, is_out_of_memory
from fp16doctor.execution.summaries import inner_peaks, versions, with_peak
from fp16doctor.recording.ops import eager
from fp16doctor.records.profile import ModuleProfile, Profile, Run, Signal
from fp16doctor.records.ranges import Range
from fp16doctor.watch.probes import hooks
from fp16doctor.watch.probes.loop import Enough, Loop
from fp16doctor.workload.model_file import read_code

NOT_CHECKED = (
    "With no FP32 rerun, watch cannot check lost precision, gradient error, whether an overflow that the loss hides "
    "does harm, or whether FP32 fails too, and it sees only a step's first overflow. scan checks all of these."
)


class Watched(NamedTuple):
    """The result of watching a script."""

    profile: Profile
    # The script's own exception.
    crash: BaseException | None


def watch(script: Path, arguments: list[str], steps: int) -> Watched:
    if steps < 1:
        raise InputError(f"steps is {steps}, but must be at least 1.")
    read_code(script)
    loop, crash, started = Loop(steps), None, time.perf_counter()
    with _as_main(script, arguments), cuda_numerics(), eager():
        try:
            with hooks.installed(loop):
                runpy.run_path(str(script.resolve()), run_name="__main__")
        except Enough:
            pass
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            crash = None if isinstance(error, SystemExit) and not error.code else error
        loop.finish()
    loop.seen.asked_for_fp16 |= _trainer_asked_for_fp16()
    signals = loop.seen.signals(loop.tracer.saw_fp16)
    if crash is not None and not any(signal.kind == "half-parameters" for signal in signals):
        signals.append(_crash_signal(loop, crash))
    run = _describe(script, loop, steps, started)
    return Watched(Profile(run, tuple(signals), _modules(loop, signals), loop.seen.window()), crash)


@contextlib.contextmanager
def _as_main(script: Path, arguments: list[str]) -> Iterator[None]:
    argv, path, folder = sys.argv, list(sys.path), Path.cwd()
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = argv, path
        os.chdir(folder)


def _trainer_asked_for_fp16() -> bool:
    """On a CPU, Transformers' `fp16=True` reaches neither autocast nor a scaler, only Accelerate's state."""
    state = sys.modules.get("accelerate.state")
    return state is not None and state.AcceleratorState._shared_state.get("_mixed_precision") == "fp16"


def _crash_signal(loop: Loop, crash: BaseException) -> Signal:
    signal = raised(loop.tracker.site_of(crash, loop.tracer.running_op), crash, "forward")
    if loop.tracer.saw_fp16 and signal.values["cause"] != "other":
        return signal
    return Signal(
        "crash", signal.site._replace(op=None), {"exception": signal.values["exception"]}, step=loop.seen.steps
    )


def _describe(script: Path, loop: Loop, wanted: int, started: float) -> Run:
    weights = (weight for root in loop.tracker.roots for weight in root.parameters())
    device, steps = next(weights, torch.empty(0)).device, loop.seen.steps
    short = (f"The script ended after {steps} of {wanted} steps.",) if steps < wanted else ()
    seconds = round(time.perf_counter() - started, 2)
    return Run(
        "watch",
        str(script),
        steps,
        None,
        str(device),
        describe(device),
        "as written",
        seconds,
        versions(),
        (NOT_CHECKED, *short),
    )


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
