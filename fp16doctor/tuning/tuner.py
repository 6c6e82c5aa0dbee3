"""The entry point of `tune`: the search, the scaler's settings and `--verify`."""

import dataclasses
import math
import time
from dataclasses import dataclass
from typing import Any

from optuna.storages import BaseStorage

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.errors import InputError
from fp16doctor.formats import FP16
from fp16doctor.records.profile import Signal
from fp16doctor.records.tuning import Curve, Tuning
from fp16doctor.replay.half_storage import mode_for_weights
from fp16doctor.replay.opening import open_runner
from fp16doctor.replay.progress import OnProgress, quietly
from fp16doctor.replay.reference import Reference
from fp16doctor.replay.step_runner import Settings
from fp16doctor.replay.summaries import describe_run
from fp16doctor.tuning.conclusion import Found, conclude
from fp16doctor.tuning.evaluator import TrialEvaluator
from fp16doctor.tuning.sampler import PlanSampler, finished_trials, outcome_of
from fp16doctor.tuning.search import search
from fp16doctor.tuning.storage import open_storage, quiet_optuna
from fp16doctor.tuning.study import open_study
from fp16doctor.tuning.verification import MADE_UP_OPTIMIZER, verify
from fp16doctor.workload.workload import Workload

_VERIFY_TOLERANCE = 0.05
_MASTER_MODE = (
    "The trainable weights are FP16, which a GradScaler refuses, so the map is in master mode. Step the optimizer that "
    "precision.prepare(optimizer) returns."
)


@dataclass(frozen=True)
class Options:
    """The arguments of `tune` that concern the search."""

    mode: str = "autocast"
    headroom: float = DEFAULT_HEADROOM
    keep_fp32: tuple[str, ...] = ()
    keep_fp16: tuple[str, ...] = ()
    trials: int = 100
    timeout: float | None = None
    storage: str | BaseStorage | None = None
    verify: int = 0
    # Whether faults suggest the next trial. Only benchmarks turn it off, to measure bisection by itself.
    use_evidence: bool = True
    rescale: bool = False
    # What a scan of the same batches has found, which saves the first trial.
    evidence: tuple[Signal, ...] = ()

    def __post_init__(self) -> None:
        if not 1 <= self.headroom <= FP16.largest:
            raise InputError(f"headroom is {self.headroom:g}, but must be from 1 to {FP16.largest:,.0f}.")
        if self.trials < 1 or self.verify < 0 or not (self.timeout is None or self.timeout > 0):
            raise InputError("trials and timeout must be above 0, and verify cannot be below it.")
        if self.verify and self.mode == "inference":
            raise InputError("verify trains the model, so it is not for inference. Scan with the map instead.")


def tune(workload: Workload, settings: Settings, options: Options, on_progress: OnProgress = quietly) -> Tuning:
    """Find the cheapest precision map under which the workload matches FP32. If none does, the result says why."""
    started, deadline = time.perf_counter(), options.timeout and time.monotonic() + options.timeout
    with quiet_optuna():
        storage = options.storage
        if storage is None or isinstance(storage, str):
            storage = open_storage(storage)
        on_progress("Building the model", 0, None)
        with open_runner(workload, settings, options.mode) as runner:
            mode = mode_for_weights(runner, options.mode)
            evaluator = TrialEvaluator(
                Reference(runner), mode, settings.steps, options.headroom, on_progress, settings.dtype
            )
            evaluator.space.pin(options.keep_fp32, options.keep_fp16)
            evaluator.space.pin_each(workload.kept_in_fp32)
            evaluator.gives_suggestions = options.use_evidence
            if {one.site.module for one in options.evidence} <= {None, *runner.tracker.called}:
                evaluator.scanned = options.evidence
            found = _searched(evaluator, storage, _identity(settings, options), options.trials, deadline)
            on_progress("Tuning the scaler", 0, None)
            run = describe_run("tune", runner, settings, mode, started)
            tuning = conclude(evaluator, found, run, options.headroom, options.rescale)
            warnings = (_MASTER_MODE,) * (mode != options.mode) + tuning.warnings
            tuning = dataclasses.replace(
                tuning, warnings=warnings, run=describe_run("tune", runner, settings, mode, started)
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
    identity = {"steps": settings.steps, "seed": settings.seed} | {key: getattr(options, key) for key in deciding}
    # FP16 is left out, since the names of stored FP16 studies are hashed without a dtype.
    return identity | ({"dtype": settings.dtype} if settings.dtype != "fp16" else {})


def _searched(
    evaluator: TrialEvaluator, storage: BaseStorage, identity: dict[str, Any], most_trials: int, deadline: float | None
) -> Found:
    """Search in `storage`, and run the winner again here if its results came from the study or another worker.

    Stored trials may guide the search, but a map counts only once this process has proved it. If it fails here, the
    search starts again in a fresh study in memory.
    """
    sampler = PlanSampler(evaluator.space)
    for place in (storage, open_storage(None)):
        study = open_study(place, sampler, evaluator, identity, 2 * identity["steps"])
        reused = len(finished_trials(study))
        result = search(study, sampler, evaluator, most_trials, deadline)
        trials = [(sampler.candidate_of(trial), outcome_of(trial)) for trial in finished_trials(study)]
        if result.winner is None:
            return Found(result, trials, reused)
        evaluator.checkpoint = lambda: None
        outcomes = {candidate.key: outcome for candidate, outcome in trials}
        for candidate in (result.winner._replace(stage="check"), result.winner):
            if candidate.key not in evaluator.evaluated:
                outcomes[candidate.key] = evaluator(candidate)
        seen, unseen = outcomes[result.winner._replace(stage="check").key], outcomes[result.winner.key]
        if seen.passed and unseen.passed:
            break
    return Found(result, trials, reused, seen.measured, unseen.measured)


def _verify_warnings(curves: tuple[Curve, ...]) -> tuple[str, ...]:
    in_fp32, _, under_map = curves
    wanted, got = in_fp32.final_loss, under_map.final_loss
    if under_map.exception or got is None or wanted is None:
        return (f"Training under the map stopped: {under_map.exception}",)
    if not math.isclose(got, wanted, rel_tol=_VERIFY_TOLERANCE):
        return (f"Under the map the loss ended at {got:.4g}, and in FP32 at {wanted:.4g}.",)
    return ()
