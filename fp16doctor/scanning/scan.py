"""Scans a Workload: runs each batch in FP32 and in FP16, and turns the differences into a Report."""

import dataclasses
import itertools
import time
from collections.abc import Callable

from fp16doctor.diagnosis.engine import diagnose
from fp16doctor.diagnosis.selection import Selection
from fp16doctor.emulation.dtypes import also_emulating
from fp16doctor.errors import UserCodeError
from fp16doctor.formats import BF16, judging
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import Profile, Run, Signal, Site
from fp16doctor.records.quantities import counted
from fp16doctor.records.report import Report
from fp16doctor.records.resolution import lineage, matching
from fp16doctor.records.scaling import DEFAULT_SCALE
from fp16doctor.replay.comparison import Conclusion, PrecisionComparison
from fp16doctor.replay.generation import pooled
from fp16doctor.replay.half_storage import (
    HalfModeWatch,
    bad_casts,
    mode_for_weights,
    stored_in_fp16,
    with_casts_first,
)
from fp16doctor.replay.opening import open_runner
from fp16doctor.replay.progress import OnProgress, quietly
from fp16doctor.replay.reference import Reference
from fp16doctor.replay.scaler_step import refused_by_stock_scaler
from fp16doctor.replay.step_runner import Settings, StepRunner
from fp16doctor.replay.summaries import describe_run, inner_peaks, module_profiles
from fp16doctor.runtime.hardware import has_bf16
from fp16doctor.runtime.names import named_modules_for
from fp16doctor.workload.workload import Workload

# Says whether `export` would cure the batches with these numbers.
TryExport = Callable[[StepRunner, set[int]], bool]


def scan(
    workload: Workload,
    settings: Settings,
    given: PrecisionMap | None,
    mode: str,
    selection: Selection,
    on_progress: OnProgress = quietly,
    amend: Callable[[Profile], Profile] = lambda found: found,
    try_export: TryExport | None = None,
    on_fault: Callable[[list[Signal]], None] = lambda _: None,
) -> Report:
    """Compare the workload's FP16 steps with FP32, under the `given` map or plainly, and diagnose them.

    Where plain FP16 is broken, the failing batch is also tried in bfloat16, and an inference model with `try_export`.
    `amend` adds what was seen elsewhere, and `on_fault` is given the faults so far after each batch.
    """
    on_progress("Building the model", 0, None)
    with open_runner(workload, settings, mode) as runner:
        start = runner.save_state()
        found, comparison = _measured(runner, settings, given, mode, on_progress, on_fault)
        report, own = diagnose(amend(found), selection), diagnose(found, selection)
        is_plain_fp16 = given is None and settings.dtype == "fp16" and report.run.mode in ("autocast", "inference")
        if not is_plain_fp16 or not {report.verdict, own.verdict} <= {"broken", "at-risk"}:
            return report
        started, in_bf16, can_export = time.perf_counter(), None, None
        if report.verdict == "broken" == own.verdict and has_bf16(runner.device):
            on_progress("Trying bfloat16", 0, None)
            in_bf16 = _verdict_in_bf16(comparison, found.run, selection)
        if try_export is not None and not runner.has_gradients:
            start.restore()
            can_export = _would_export(runner, report, own, try_export, on_progress)
    seconds = round(report.run.seconds + time.perf_counter() - started, 2)
    run = dataclasses.replace(report.run, seconds=seconds, can_export=can_export)
    return dataclasses.replace(report, run=run, bfloat16=in_bf16, evidence=_evidence(workload, found))


def _evidence(workload: Workload, found: Profile) -> tuple[Signal, ...]:
    """The signals that let `tune` skip its own first scan. Empty unless every fault is an overflow.

    A script gives none, since `tune` tapes other steps of it.
    """
    faults = [one for one in found.signals if one.kind not in ("peak", "growth")]
    if workload.is_captured or not faults or any(one.kind != "overflow" or one.related for one in faults):
        return ()
    return (*faults, *(one for one in found.signals if one.kind == "peak"))


def _would_export(
    runner: StepRunner, report: Report, replayed: Report, try_export: TryExport, on_progress: OnProgress
) -> bool:
    """Whether `export` would cure the batches that had findings.

    `replayed` numbers its steps as the runner's batches, where a script's `report` has the script's own numbers.
    """
    is_outside = any(one.op and one.module is None and one.severity == "error" for one in report.findings)
    # Without `infer`, an export covers the model's own calls, and none of the code around them.
    if is_outside and runner.workload.infer is None:
        return False
    on_progress("Trying an export", 0, None)
    return try_export(runner, {one.step for one in replayed.findings if one.severity != "note"} or {0})


def _verdict_in_bf16(failed: PrecisionComparison, run: Run, selection: Selection) -> str | None:
    """The verdict in bfloat16 on the one batch at which FP16 failed. None if the step runs only in FP16."""
    if (snapshot := failed.batch_at_fault) is None:
        return None
    with judging("bf16"), also_emulating(BF16.dtype):
        comparison = PrecisionComparison(failed.reference, PrecisionMap(run.mode, dtype="bf16"))
        try:
            comparison.examine(snapshot.without_half_runs())
            signals = tuple(comparison.conclude().signals)
        except UserCodeError:
            return None
    return diagnose(Profile(dataclasses.replace(run, steps=1, dtype="bf16"), signals, ()), selection).verdict


def profile(workload: Workload, settings: Settings, given: PrecisionMap | None, mode: str) -> Profile:
    """Run the workload's steps in FP32 and under the `given` map, or plainly in `mode` if there is none."""
    with open_runner(workload, settings, mode) as runner:
        return _measured(runner, settings, given, mode, quietly)[0]


def _measured(
    runner: StepRunner,
    settings: Settings,
    given: PrecisionMap | None,
    mode: str,
    on_progress: OnProgress,
    on_fault: Callable[[list[Signal]], None] = lambda _: None,
) -> tuple[Profile, PrecisionComparison]:
    """Take every batch through both precisions. Gives the Profile, and the comparison that it came from."""
    precision_map = given or PrecisionMap(mode_for_weights(runner, mode), dtype=settings.dtype)
    runner.is_plain = given is None
    started, steps, dead = time.perf_counter(), 0, list[str]()
    halves = stored_in_fp16(runner, precision_map)
    reference = Reference(runner, HalfModeWatch(halves) if precision_map.half_weights else None)
    start = runner.workload.starting_scale or (given.scaler.init_scale if given else DEFAULT_SCALE)
    comparison = PrecisionComparison(reference, precision_map, start)
    casts, refusals = bad_casts(halves, precision_map.mode), _half_parameters(runner, mode)
    for steps, snapshot in enumerate(itertools.islice(reference.snapshots(), settings.steps), start=1):
        on_progress("Scanning", steps - 1, settings.steps)
        if steps == 1:
            dead = _layers_without_gradient(reference)
            reference.rerun(snapshot)
            # Autocast's gradients have the same dtypes. Under a map the scaler is ours, which takes any.
            if given is None and precision_map.scales_loss and not precision_map.half_weights and runner.weights:
                refusals += refused_by_stock_scaler(runner)
        comparison.examine(snapshot)
        on_fault(with_casts_first(casts, comparison.faults))
    on_progress("Weighing the evidence", steps, settings.steps)
    conclusion, generation = comparison.conclude(), pooled(comparison.generations)
    signals = with_casts_first(casts, conclusion.signals) + refusals
    signals += reference.half_modes.typical() if reference.half_modes else []
    signals += reference.doubts() + _map_signals(runner, given, conclusion)
    if given is None and not comparison.half_runner.saw_fp16 and not comparison.faults:
        signals.append(Signal("fp16-unused", Site(module=""), {"products": runner.has_products}))
    is_measured = not comparison.faults and not reference.doubts()
    if generation is not None and is_measured:
        signals.append(Signal("generation", Site(module=""), dataclasses.asdict(generation)))
    run = describe_run("scan", runner, settings, precision_map.mode, started)
    errors, has_gradients = comparison.tally.errors, is_measured and runner.has_gradients
    caveats = (
        run.caveats
        + _caveats(runner, steps, settings.steps)
        + (_without_gradient(reference, dead) if has_gradients else ())
    )
    found = Profile(
        run=dataclasses.replace(run, steps=steps, caveats=caveats),
        signals=tuple(signals),
        modules=module_profiles(comparison, inner_peaks(signals), any(one.kind == "needs-scale" for one in signals)),
        window=conclusion.window if runner.has_gradients else None,
        gradient_error=errors.whole_error() if has_gradients else None,
        noise_floor=comparison.tally.noise_floors.whole_error() if is_measured else None,
        map=given,
        starting_scale=comparison.start if precision_map.scales_loss and runner.has_gradients else None,
        output_error=errors.worst_output_error() if is_measured and not has_gradients else None,
        generation=generation,
    )
    return found, comparison


def _half_parameters(runner: StepRunner, mode: str) -> list[Signal]:
    """The signal for trainable weights that were loaded in FP16, if the scan had to give them master weights."""
    if mode_for_weights(runner, mode) == mode:
        return []
    owner = next(iter(runner.trainable_in_half)).rpartition(".")[0]
    return [Signal("half-parameters", Site(module=owner), {"count": len(runner.trainable_in_half)})]


def _caveats(runner: StepRunner, steps: int, wanted: int) -> tuple[str, ...]:
    giver = "The loop" if runner.workload.is_captured else "batches()"
    short = (f"{giver} ended after {steps} of {wanted} steps.",) if steps < wanted else ()
    was_widened = runner.trainable_in_half and mode_for_weights(runner, "autocast") == "autocast"
    return short + (
        ("The trainable weights are 16-bit, and were widened to FP32. Load them so to train.",) if was_widened else ()
    )


def _layers_without_gradient(reference: Reference) -> list[str]:
    """The layers whose gradient has been zero so far, as it is behind a gain that starts at zero."""
    ranges = reference.ranges.ranges()
    return [name for name, kinds in ranges.items() if "weight_gradient" in kinds and kinds["weight_gradient"].max == 0]


def _without_gradient(reference: Reference, at_first: list[str]) -> tuple[str, ...]:
    """The caveat for layers that got no gradient, or else for those that got none `at_first`."""
    if not (dead := _layers_without_gradient(reference)) and not at_first:
        return ()
    first, *others = dead or at_first
    which = first + f" and {counted(len(others), 'other layer')}" * bool(others)
    later = "--skip lets the script train first." if reference.runner.workload.is_captured else "Try trained weights."
    if dead:
        return (f"No gradient reached {which}, so the backward pass was not tested there. {later}",)
    return (f"At first no gradient reached {which}, so only their first small ones were tested. {later}",)


def _map_signals(runner: StepRunner, given: PrecisionMap | None, conclusion: Conclusion) -> list[Signal]:
    """What is wrong with the given map itself: entries that never took effect, and a scaler floor that is too high."""
    if given is None:
        return []
    named = named_modules_for(runner.model, given)
    called = [name for name, module in named if runner.tracker.names.get(module) in runner.tracker.called]
    signals = []
    used = {owner for name in called for owner in lineage(name)}
    for entry, hits in matching({*given.modules, *given.rescale}, named):
        if not any(name in used for name, _ in hits):
            signals.append(Signal("unused-entry", Site(module=hits[0][0]), {"entry": entry}))
    if conclusion.window is not None and conclusion.window.max < given.scaler.min_scale:
        values = {"min_scale": given.scaler.min_scale, "highest": conclusion.window.max}
        signals.append(Signal("scaler-bounds", Site(module=""), values, "backward"))
    return signals
