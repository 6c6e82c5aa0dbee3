"""Workload → Tuning."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import optuna

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.errors import InputError
from fp16doctor.execution.comparison import PrecisionComparison
from fp16doctor.execution.progress import OnProgress, quietly
from fp16doctor.execution.reference import Reference
from fp16doctor.execution.step_runner import Settings, open_runner
from fp16doctor.execution.summaries import describe_run, module_profiles
from fp16doctor.formats import FP16
from fp16doctor.records.precision_map import LOSS, PrecisionMap
from fp16doctor.records.profile import Run
from fp16doctor.records.scaling import ScaleWindow
from fp16doctor.records.tuning import Curve, TrialRow, Tuning
from fp16doctor.tuning.evaluator import TrialEvaluator
from fp16doctor.tuning.plan import Candidate, Outcome, Result
from fp16doctor.tuning.sampler import PlanSampler, finished_trials, outcome_of
from fp16doctor.tuning.scaler_search import tune_scaler
from fp16doctor.tuning.search import search
from fp16doctor.tuning.search_space import SearchSpace
from fp16doctor.tuning.storage import open_storage, study_name
from fp16doctor.tuning.verification import MADE_UP_OPTIMIZER, verify
from fp16doctor.workload.workload import Workload

# With half the products in FP32, even infinitely fast FP16 gains less than 2×, and the casts eat much of that.
_NO_LONGER_PAYS = 0.5
# Unseen batches that peak this much higher show that the sample has not found the top.
_STILL_RISING = 1.25
_VERIFY_TOLERANCE = 0.05


@dataclass(frozen=True)
class Options:
    """The arguments of `tune` that concern the search."""

    mode: str = "autocast"
    headroom: float = DEFAULT_HEADROOM
    keep_fp32: tuple[str, ...] = ()
    keep_fp16: tuple[str, ...] = ()
    trials: int = 100
    timeout: float | None = None
    storage: str | None = None
    verify: int = 0
    # Off only to measure the search by itself.
    use_evidence: bool = True

    def __post_init__(self) -> None:
        if not 1 <= self.headroom <= FP16.largest:
            raise InputError(f"headroom is {self.headroom:g}, but must be from 1 to {FP16.largest:,.0f}.")
        if self.trials < 1 or self.verify < 0 or not (self.timeout is None or self.timeout > 0):
            raise InputError("trials and timeout must be above 0, and verify cannot be below it.")


def tune(workload: Workload, settings: Settings, options: Options, on_progress: OnProgress = quietly) -> Tuning:
    started, deadline = time.perf_counter(), options.timeout and time.monotonic() + options.timeout
    with _quiet_optuna():
        storage = open_storage(options.storage)
        on_progress("Building the model", 0, None)
        with open_runner(workload, settings) as runner:
            evaluator = TrialEvaluator(Reference(runner), options.mode, settings.steps, options.headroom, on_progress)
            evaluator.space.pin(options.keep_fp32, options.keep_fp16)
            evaluator.gives_suggestions = options.use_evidence
            sampler, name = PlanSampler(evaluator.space), study_name(evaluator, _identity(settings, options))
            study = optuna.create_study(storage=storage, sampler=sampler, study_name=name, load_if_exists=True)
            result = search(study, sampler, evaluator, options.trials, deadline)
            trials = [(sampler.candidate_of(trial), outcome_of(trial)) for trial in finished_trials(study)]
            on_progress("Tuning the scaler", 0, None)
            tuning = _conclude(
                evaluator, result, trials, describe_run("tune", runner, settings, options.mode, started), options
            )
    if tuning.map is None or not options.verify:
        return tuning
    curves = verify(workload, settings, tuning.map, options.verify, on_progress)
    caveats = tuning.run.caveats + (() if workload.build_optimizer else (MADE_UP_OPTIMIZER,))
    run = dataclasses.replace(tuning.run, caveats=caveats, seconds=round(time.perf_counter() - started, 2))
    return dataclasses.replace(tuning, curves=curves, run=run, warnings=tuning.warnings + _verify_warnings(curves))


def _identity(settings: Settings, options: Options) -> dict[str, Any]:
    """The options that change a trial's outcome. A larger budget resumes the same study."""
    deciding = ("mode", "headroom", "keep_fp32", "keep_fp16", "use_evidence")
    return {"steps": settings.steps, "seed": settings.seed} | {key: getattr(options, key) for key in deciding}


def _conclude(
    evaluator: TrialEvaluator, result: Result, trials: list[tuple[Candidate, Outcome]], run: Run, options: Options
) -> Tuning:
    space = evaluator.space
    history = tuple(_row(space, number, *trial) for number, trial in enumerate(trials))
    chosen = result.winner.switches if result.winner else space.pinned
    modules = module_profiles(PrecisionComparison(evaluator.reference, space.to_map(chosen)), [])
    if result.winner is None:
        return Tuning(None, result.failure, history, None, None, modules, run)
    outcomes = {candidate.key: outcome.measured for candidate, outcome in reversed(trials)}
    seen, unseen = outcomes[(chosen, result.winner.round, False)], outcomes[result.winner.key]
    highest = min(seen["window"][1], unseen["window"][1])
    window = ScaleWindow(min(max(seen["window"][0], unseen["window"][0]), highest), highest)
    share, peak = space.flop_share(chosen), max(seen["peak"], unseen["peak"])
    measured = {
        "fp32_flop_share": round(share, 4),
        "gradient_error": round(unseen["gradient_error"] or 0.0, 5),
        "largest_fp16_value": peak,
        "loss_scale": window.to_dict(),
        "batches": (result.winner.round + 2) * run.steps,
        "headroom": options.headroom,
        "seed": run.seed,
        "device": run.device,
        "numerics": run.numerics,
        "versions": run.versions,
    }
    scaler = tune_scaler(window, seen["ceilings"] + unseen["ceilings"], run.seed or 0)
    bare = space.to_map(chosen)
    found = dataclasses.replace(bare, scaler=scaler, reasons=_reasons(space, bare, result), measured=measured)
    warnings = _warnings(share, seen["peak"], unseen["peak"], options.headroom, evaluator.reference.ran_out)
    warnings += tuple(map(evaluator.reason, evaluator.reference.doubts()))
    return Tuning(found, None, history, share, window, modules, run, warnings, (), not evaluator.reference.ran_out)


def _row(space: SearchSpace, number: int, candidate: Candidate, outcome: Outcome) -> TrialRow:
    names = tuple(name for name in space.switches if name in candidate.switches)
    stage = "proof" if candidate.stage == "proof" else "search"
    return TrialRow(number, stage, names, space.flop_share(names), outcome.passed, outcome.failure)


def _reasons(space: SearchSpace, found: PrecisionMap, result: Result) -> dict[str, str]:
    entries = found.modules | ({LOSS: "fp32"} if found.loss == "fp32" and not found.half_weights else {})
    asked = dict.fromkeys(space.pinned, "Asked for, with keep-fp32.")
    asked |= dict.fromkeys(space.forbidden, "Asked for, with keep-fp16.")
    return {
        name: asked.get(name) or (result.reasons.get(name, "") if precision == "fp32" else "It passed in FP16.")
        for name, precision in entries.items()
    }


def _warnings(share: float, seen_peak: float, unseen_peak: float, headroom: float, ran_out: bool) -> tuple[str, ...]:
    warnings = []
    if share > _NO_LONGER_PAYS:
        warnings.append(f"{share:.0%} of matrix FLOPs stay in FP32, so FP16 may no longer pay. Measure it with bench.")
    if unseen_peak > _STILL_RISING * seen_peak and unseen_peak * headroom > FP16.largest:
        rise = f"from {seen_peak:,.0f} to {unseen_peak:,.0f}"
        warnings.append(
            f"The largest FP16 value rose {rise} on unseen batches. The sample looks short: try more --steps."
        )
    if ran_out:
        warnings.append(
            "batches() ran out, so the proof saw some of the search's batches again, with new random draws."
        )
    return tuple(warnings)


def _verify_warnings(curves: tuple[Curve, ...]) -> tuple[str, ...]:
    wanted, got = curves[0].final_loss, curves[2].final_loss
    if curves[2].exception or got is None or wanted is None:
        return (f"Training under the map stopped: {curves[2].exception}",)
    if not math.isclose(got, wanted, rel_tol=_VERIFY_TOLERANCE):
        return (f"Under the map the loss ended at {got:.4g}, and in FP32 at {wanted:.4g}.",)
    return ()


@contextlib.contextmanager
def _quiet_optuna() -> Iterator[None]:
    before = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(before)
