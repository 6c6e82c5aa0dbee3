"""Workload → Profile."""

import dataclasses
import itertools
import time

from fp16doctor.execution.comparison import Conclusion, PrecisionComparison
from fp16doctor.execution.half_storage import HalfModeWatch, bad_casts, stored_in_fp16, with_casts_first
from fp16doctor.execution.progress import OnProgress, quietly
from fp16doctor.execution.reference import Reference
from fp16doctor.execution.scaler_step import refused_by_stock_scaler
from fp16doctor.execution.step_runner import Settings, StepRunner, open_runner
from fp16doctor.execution.summaries import describe_run, module_profiles
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Profile, Signal, Site
from fp16doctor.records.resolution import is_within, matches
from fp16doctor.records.scaling import DEFAULT_SCALE
from fp16doctor.runtime.names import names_for
from fp16doctor.workload.workload import Workload


def profile(
    workload: Workload, settings: Settings, given: PrecisionMap | None, mode: str, on_progress: OnProgress = quietly
) -> Profile:
    """Run the workload's steps in FP32 and under the `given` map, or in plain FP16 in `mode` if there is none."""
    precision_map = given or PrecisionMap(mode=mode)
    on_progress("Building the model", 0, None)
    with open_runner(workload, settings) as runner:
        started, steps = time.perf_counter(), 0
        halves = stored_in_fp16(runner, precision_map)
        reference = Reference(runner, HalfModeWatch(halves) if precision_map.half_weights else None)
        comparison = PrecisionComparison(reference, precision_map, given.scaler.init_scale if given else DEFAULT_SCALE)
        casts, refusals = bad_casts(halves), list[Signal]()
        for steps, snapshot in enumerate(itertools.islice(reference.snapshots(), settings.steps), start=1):
            on_progress("Scanning", steps - 1, settings.steps)
            if steps == 1:
                reference.rerun(snapshot)
                # Autocast's gradients have the same dtypes. Under a map the scaler is ours, which takes any.
                if given is None and not precision_map.half_weights:
                    refusals = refused_by_stock_scaler(runner)
            comparison.examine(snapshot)
        on_progress("Weighing the evidence", steps, settings.steps)
        conclusion = comparison.conclude()
        signals = with_casts_first(casts, conclusion.signals) + refusals
        signals += reference.half_modes.typical() if reference.half_modes else []
        signals += reference.doubts() + _map_signals(runner, given, conclusion)
        if given is None and not comparison.half_runner.saw_fp16 and not comparison.faults:
            signals.append(Signal("fp16-unused", Site(module=""), {"products": runner.has_products}))
        giver = "The loop" if workload.is_captured else "batches()"
        short = (f"{giver} ended after {steps} of {settings.steps} steps.",) if steps < settings.steps else ()
        run = describe_run("scan", runner, settings, precision_map.mode, started)
        is_measured = not comparison.faults and not reference.doubts()
        return Profile(
            run=dataclasses.replace(run, steps=steps, caveats=run.caveats + short),
            signals=tuple(signals),
            modules=module_profiles(comparison, conclusion.signals),
            window=conclusion.window,
            gradient_error=comparison.tally.errors.whole_error() if is_measured else None,
            noise_floor=comparison.tally.noise_floors.whole_error() if is_measured else None,
            map=given,
        )


def _map_signals(runner: StepRunner, given: PrecisionMap | None, conclusion: Conclusion) -> list[Signal]:
    if given is None:
        return []
    named = names_for(runner.model, given.modules)
    called = [name for name, module in named if runner.tracker.names[module] in runner.tracker.called]
    signals = []
    for entry in given.modules:
        listed = [name for name, _ in named if matches(entry, name)]
        if not any(is_within(name, owner) for owner in listed for name in called):
            signals.append(Signal("unused-entry", Site(module=listed[0]), {"entry": entry}))
    if conclusion.window is not None and conclusion.window.max < given.scaler.min_scale:
        values = {"min_scale": given.scaler.min_scale, "highest": conclusion.window.max}
        signals.append(Signal("scaler-bounds", Site(module=""), values, "backward"))
    return signals
