"""Workload → Profile."""

import dataclasses
import itertools
import platform
import time
from collections.abc import Callable, Mapping

import torch
from torch import nn

import fp16doctor
from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.emulation.switch import describe
from fp16doctor.execution.comparison import Conclusion, PrecisionComparison
from fp16doctor.execution.half_storage import HalfModeWatch, bad_casts
from fp16doctor.execution.reference import Reference
from fp16doctor.execution.step_runner import Settings, StepRunner, open_runner
from fp16doctor.formats import FP16
from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.records.op_kinds import CASTS
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.profile import ModuleProfile, Profile, Run, Signal, Site
from fp16doctor.records.ranges import Range
from fp16doctor.records.resolution import is_within, matches, modules_in_fp32
from fp16doctor.records.scaling import DEFAULT_SCALE
from fp16doctor.runtime.half_weights import with_tied_owners
from fp16doctor.runtime.names import names_for
from fp16doctor.workload.workload import Workload

# What is being done, how much of it is done, and of how much.
OnProgress = Callable[[str, int, int | None], None]


def quietly(stage: str, done: int, total: int | None) -> None:
    """The default OnProgress."""


def profile(
    workload: Workload, settings: Settings, given: PrecisionMap | None, mode: str, on_progress: OnProgress = quietly
) -> Profile:
    precision_map = given or PrecisionMap(mode=mode)
    on_progress("Building the model", 0, None)
    with open_runner(workload, settings) as runner:
        started, steps = time.perf_counter(), 0
        halves = stored_in_fp16(runner, precision_map)
        reference = Reference(runner, HalfModeWatch(halves) if precision_map.half_weights else None)
        comparison = PrecisionComparison(reference, precision_map, given.scaler.init_scale if given else DEFAULT_SCALE)
        casts = bad_casts(halves)
        for steps, snapshot in enumerate(itertools.islice(reference.snapshots(), settings.steps), start=1):
            on_progress("Scanning", steps - 1, settings.steps)
            comparison.examine(snapshot)
        on_progress("Weighing the evidence", steps, settings.steps)
        conclusion = comparison.conclude()
        extra = (reference.half_modes.typical() if reference.half_modes else []) + _map_signals(
            runner, given, conclusion
        )
        short = (f"batches() ended after {steps} of {settings.steps} steps.",) if steps < settings.steps else ()
        run = describe_run("scan", runner, settings, precision_map.mode, started)
        return Profile(
            run=dataclasses.replace(run, steps=steps, caveats=run.caveats + short),
            signals=(*with_casts_first(casts, conclusion.signals), *extra),
            modules=module_profiles(comparison, conclusion.signals),
            window=conclusion.window,
            gradient_error=None if comparison.faults else comparison.errors.whole_error(),
            map=given,
        )


def stored_in_fp16(runner: StepRunner, precision_map: PrecisionMap) -> Mapping[nn.Module, str]:
    names = runner.tracker.names
    fp32_modules = with_tied_owners(_fp32_modules(runner, precision_map), list(names))
    halves = ((module, name) for module, name in names.items() if module not in fp32_modules)
    return IdentityDict(halves if precision_map.half_weights else ())


def with_casts_first(casts: list[Signal], signals: list[Signal]) -> list[Signal]:
    """An infinite weight is the cause of whatever is non-finite after it."""
    infinite = any(each.values["peak"] > FP16.largest for each in casts)
    return casts + [each for each in signals if not (infinite and each.kind in ("non-finite", "rounding"))]


def versions() -> dict[str, str]:
    return {"fp16doctor": fp16doctor.__version__, "torch": str(torch.__version__), "python": platform.python_version()}


def describe_run(command: str, runner: StepRunner, settings: Settings, mode: str, started: float) -> Run:
    return Run(
        command=command,
        source=runner.workload.source,
        steps=settings.steps,
        seed=settings.seed,
        device=str(runner.device),
        numerics=describe(runner.device),
        mode=mode,
        seconds=round(time.perf_counter() - started, 2),
        versions=versions(),
        caveats=runner.workload.caveats,
    )


def module_profiles(comparison: PrecisionComparison, signals: list[Signal]) -> tuple[ModuleProfile, ...]:
    runner, ranges = comparison.reference.runner, comparison.reference.ranges.ranges()
    fp32_modules, inner = _fp32_modules(runner, comparison.map), inner_peaks(signals)
    profiles = []
    for module, name in runner.tracker.names.items():
        own = [f"{name}.{key}" if name else key for key, _ in module.named_parameters(recurse=False)]
        own = [each for each in own if not comparison.floors.is_pure_noise(each)]
        kinds = ranges.get(name, {})
        profiles.append(
            ModuleProfile(
                name=name,
                type=type(module).__name__,
                precision="fp32" if module in fp32_modules else "fp16",
                returns_fp16=name in comparison.half_runner.returns_fp16 or name in inner,
                activation=with_peak(kinds.get("activation", Range()), inner.get(name)),
                gradient=kinds.get("gradient", Range()),
                weight_gradient=kinds.get("weight_gradient", Range()),
                error=comparison.errors.error(own),
                floor=comparison.floors.error(own),
            )
        )
    return tuple(profiles)


def inner_peaks(signals: list[Signal]) -> dict[str | None, float]:
    """Large values inside a module's own code, which its output does not show."""
    peaks: dict[str | None, float] = {}
    for signal in signals:
        large = signal.values.get("peak", 0.0) > FP16.largest / DEFAULT_HEADROOM
        own = signal.site.op not in CASTS and "dropout" not in signal.values
        if large and own and signal.kind in ("peak", "overflow", "hidden-overflow"):
            peaks[signal.site.module] = max(signal.values["peak"], peaks.get(signal.site.module, 0.0))
    return peaks


def with_peak(measured: Range, peak: float | None) -> Range:
    # Within rounding, it is the output itself.
    if peak is None or peak < 1.01 * (measured.max or 0.0):
        return measured
    return dataclasses.replace(measured, max=peak, histogram={int(peak).bit_length() - 1: 1} | measured.histogram)


def _fp32_modules(runner: StepRunner, precision_map: PrecisionMap) -> IdentitySet[nn.Module]:
    return modules_in_fp32(precision_map.modules, names_for(runner.model, precision_map.modules))


def _map_signals(runner: StepRunner, given: PrecisionMap | None, conclusion: Conclusion) -> list[Signal]:
    if given is None:
        return []
    named = names_for(runner.model, given.modules)
    called = [name for name, module in named if runner.tracker.names[module] in runner.tracker.called]
    signals = []
    for entry in given.modules:
        listed = [name for name, _ in named if matches(entry, name)]
        if not any(is_within(name, each) for each in listed for name in called):
            signals.append(Signal("unused-entry", Site(module=listed[0]), {"entry": entry}))
    if conclusion.window is not None and conclusion.window.max < given.scaler.min_scale:
        values = {"min_scale": given.scaler.min_scale, "highest": conclusion.window.max}
        signals.append(Signal("scaler-bounds", Site(module=""), values, "backward"))
    return signals
