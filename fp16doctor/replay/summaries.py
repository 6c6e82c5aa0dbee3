"""Fills in the parts of a Profile that are the same for every command."""

import dataclasses
import platform
import time

import torch

import fp16doctor
from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM, SAME_PEAK
from fp16doctor.emulation.switch import describe
from fp16doctor.formats import HALF
from fp16doctor.records.op_kinds import CASTS
from fp16doctor.records.profile import ModuleProfile, Run, Signal
from fp16doctor.records.ranges import Range
from fp16doctor.replay.comparison import PrecisionComparison
from fp16doctor.replay.step_runner import Settings, StepRunner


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
        mode=mode if runner.has_gradients else "inference",
        seconds=round(time.perf_counter() - started, 2),
        versions=versions(),
        caveats=runner.workload.caveats,
        dtype=settings.dtype,
        script=runner.workload.script,
        needs_amp=runner.workload.needs_amp,
    )


def module_profiles(
    comparison: PrecisionComparison, inner: dict[str | None, float], at_start: bool = False
) -> tuple[ModuleProfile, ...]:
    """Each module's ranges and errors. `inner` has the peaks inside modules' own code.

    Errors are those at each batch's best loss scale, or with `at_start` at the one that the scaler starts from.
    """
    runner, ranges = comparison.reference.runner, comparison.reference.ranges.ranges()
    fp32_modules = runner.fp32_modules(comparison.map)
    tally, profiles = comparison.tally, []
    weight_names, ids = {id(weight): name for name, weight in runner.weights.items()}, runner.tracker.parameter_ids()
    for name, module in runner.tracker.outermost().items():
        own = [weight_names[key] for key in ids[name] if key in weight_names]
        own = [weight for weight in own if not tally.noise_floors.is_pure_noise(weight)]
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
                error=(tally.at_start.pooled if at_start else tally.errors).error(own),
                floor=tally.noise_floors.error(own),
            )
        )
    return tuple(profiles)


def inner_peaks(signals: list[Signal]) -> dict[str | None, float]:
    """Large values inside a module's own code, which its output does not show."""
    peaks: dict[str | None, float] = {}
    for signal in signals:
        large = signal.values.get("peak", 0.0) > HALF.largest / DEFAULT_HEADROOM
        own = signal.site.op not in CASTS and "dropout" not in signal.values
        if large and own and signal.kind in ("peak", "overflow", "hidden-overflow"):
            peaks[signal.site.module] = max(signal.values["peak"], peaks.get(signal.site.module, 0.0))
    return peaks


def with_peak(measured: Range, peak: float | None) -> Range:
    """The range with its finding's peak as the maximum, so that a report gives one figure for the layer.

    An output that is clearly larger keeps its own.
    """
    if peak is None or peak * SAME_PEAK < (measured.max or 0.0):
        return measured
    return dataclasses.replace(measured, max=peak, histogram={int(peak).bit_length() - 1: 1} | measured.histogram)
