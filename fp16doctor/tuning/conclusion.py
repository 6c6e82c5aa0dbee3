"""Turns the search's result into a Tuning: the map with its factors, scaler and reasons, and the warnings."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from fp16doctor.analysis.thresholds import SAME_PEAK
from fp16doctor.formats import HALF, reworded
from fp16doctor.records.precision_map import LOSS, PrecisionMap, default_loss
from fp16doctor.records.profile import Run
from fp16doctor.records.quantities import number, scale
from fp16doctor.records.scaling import ScalerSettings, ScaleWindow
from fp16doctor.records.tuning import TimeEstimate, TrialRow, Tuning
from fp16doctor.replay.comparison import PrecisionComparison
from fp16doctor.replay.summaries import module_profiles
from fp16doctor.tuning import rescale_search
from fp16doctor.tuning.evaluator import TrialEvaluator
from fp16doctor.tuning.factors import Costs, Cure, possible_cures
from fp16doctor.tuning.plan import Candidate, Outcome, Result
from fp16doctor.tuning.rescale_search import entries_for
from fp16doctor.tuning.scaler_search import tune_scaler
from fp16doctor.tuning.search_space import SearchSpace

# With half the products in FP32, even infinitely fast FP16 gains less than 2×, and the casts eat much of that.
_NO_LONGER_PAYS = 0.5
# If unseen batches peak this much higher than the search's, the sample was too short to show the largest values.
_STILL_RISING = 1.25


@dataclass(frozen=True)
class Found:
    """The search's result and trials.

    `seen` and `unseen` are the winner's `Outcome.measured` on the search's batches and on the proof's.
    """

    result: Result
    trials: list[tuple[Candidate, Outcome]]
    # How many of the trials were in the study already.
    reused: int
    seen: dict[str, Any] = field(default_factory=dict)
    unseen: dict[str, Any] = field(default_factory=dict)

    @property
    def peaks(self) -> dict[str | None, float]:
        """By module, the value near or past FP16's limit that the earliest trial to see one measured inside it."""
        return {
            name: peak
            for _, outcome in reversed(self.trials)
            for name, peak in outcome.measured.get("peaks", {}).items()
        }

    @property
    def window(self) -> ScaleWindow | None:
        """The loss scales that suit both the search's batches and the proof's. None if the loss is not scaled."""
        if self.seen["window"] is None:
            return None
        highest = min(self.seen["window"][1], self.unseen["window"][1])
        return ScaleWindow(min(max(self.seen["window"][0], self.unseen["window"][0]), highest), highest)


def conclude(evaluator: TrialEvaluator, found: Found, run: Run, headroom: float, rescale: bool) -> Tuning:
    """Build the Tuning for a finished search, and tune its scaler.

    With `rescale`, it first runs further trials to replace FP32 entries with power-of-two factors.
    """
    space, winner = evaluator.space, found.result.winner
    history = [_row(space, at, *trial, {}) for at, trial in enumerate(found.trials)]
    if winner is None:
        modules = module_profiles(PrecisionComparison(evaluator.reference, space.to_map(space.pinned)), found.peaks)
        return Tuning(None, found.result.failure, tuple(history), None, None, modules, run, reused_trials=found.reused)
    chosen, factors, estimate = winner.switches, dict[Cure, float](), None
    if chosen - space.pinned:
        costs = Costs(evaluator, chosen)
        cures = possible_cures(evaluator, chosen, costs, found.window, headroom)
        if rescale and cures:
            trials = rescale_search.search(evaluator, winner, cures, found.window, run.seed or 0)
            history += [
                _row(space, len(history) + at, one.candidate, one.outcome, one.factors) for at, one in enumerate(trials)
            ]
            last = trials[-1]
            if last.candidate.stage == "proof" and last.outcome.passed:
                chosen, factors = last.candidate.switches, last.factors
                seen = next(one.outcome.measured for one in trials if one.factors == factors)
                found = dataclasses.replace(found, seen=seen, unseen=last.outcome.measured)
        cures = list(factors) if rescale else cures
        estimate = TimeEstimate(
            costs.relative_time(winner.switches, []), costs.relative_time(winner.switches, cures) if cures else None
        )
    precision_map = _map_for(space, chosen, factors, found, run, headroom)
    share = space.flop_share(chosen)
    return Tuning(
        map=precision_map,
        failure=None,
        history=tuple(history),
        fp32_flop_share=share,
        loss_scale=found.window,
        warnings=_warnings(share, found.seen["peak"], found.unseen["peak"], headroom, evaluator),
        layers=module_profiles(PrecisionComparison(evaluator.reference, precision_map), found.peaks),
        run=run,
        proof_was_unseen=not evaluator.reference.ran_out,
        reused_trials=found.reused,
        estimated_time=estimate,
        fp32_shares={name: space.flop_share([name]) for name in chosen},
    )


def _map_for(
    space: SearchSpace, chosen: frozenset[str], factors: dict[Cure, float], found: Found, run: Run, headroom: float
) -> PrecisionMap:
    window, bare, rounds = found.window, space.to_map(chosen), found.result.winner.round if found.result.winner else 0
    error_name = "output_error" if run.mode == "inference" else "gradient_error"
    measured = {
        "fp32_flop_share": round(space.flop_share(chosen), 4),
        error_name: round(found.unseen["gradient_error"] or 0.0, 5),
        "largest_fp16_value": max(found.seen["peak"], found.unseen["peak"]),
        "loss_scale": window.to_dict() if window else None,
        "batches": (rounds + 2) * run.steps,
        "headroom": headroom,
        "seed": run.seed,
        "device": run.device,
        "numerics": run.numerics,
        "versions": run.versions,
    }
    ceilings = found.seen["ceilings"] + found.unseen["ceilings"]
    scaler = tune_scaler(window, ceilings, run.seed or 0) if window else ScalerSettings()
    reasons = _reasons(space, bare, found.result) | {
        cure.module: _reason_for(cure, factor, found.peaks.get(cure.module)) for cure, factor in factors.items()
    }
    return dataclasses.replace(bare, scaler=scaler, reasons=reasons, measured=measured, rescale=entries_for(factors))


def _row(space: SearchSpace, at: int, candidate: Candidate, outcome: Outcome, factors: dict[Cure, float]) -> TrialRow:
    names = tuple(name for name in space.switches if name in candidate.switches)
    stage = "proof" if candidate.stage == "proof" else "search"
    return TrialRow(at, stage, names, space.flop_share(names), outcome.passed, outcome.failure, entries_for(factors))


def _reasons(space: SearchSpace, found: PrecisionMap, result: Result) -> dict[str, str]:
    """For each entry of the map, the sentence that says why it is there."""
    entries = found.modules | ({LOSS: "fp32"} if found.loss == "fp32" != default_loss(found.mode) else {})
    asked = dict.fromkeys(space.pinned, "Asked for, with keep-fp32.")
    asked |= dict.fromkeys(space.kept_by_script, "The script keeps it in FP32 already.")
    asked |= dict.fromkeys(space.forbidden, "Asked for, with keep-fp16.")
    return {
        name: asked.get(name)
        or (result.reasons.get(name, "") if precision == "fp32" else reworded("It passed in FP16."))
        for name, precision in entries.items()
    }


def _reason_for(cure: Cure, factor: float, reported_peak: float | None) -> str:
    if cure.kind == "output" and reported_peak is not None and reported_peak * SAME_PEAK >= cure.peak:
        cure = cure._replace(peak=reported_peak)
    before, after = (
        f"{number(cure.scaled(cure.typical, by))} to {number(cure.scaled(cure.peak, by))}" for by in (1.0, factor)
    )
    what = "values" if cure.kind == "output" else "gradients, before the loss scale,"
    return f"Median to peak, its {what} run from {before}. A factor of {scale(factor)} makes that {after}."


def _warnings(
    share: float, seen_peak: float, unseen_peak: float, headroom: float, evaluator: TrialEvaluator
) -> tuple[str, ...]:
    warnings, reference = [], evaluator.reference
    if share > _NO_LONGER_PAYS:
        warnings.append(f"{share:.0%} of matrix FLOPs stay in FP32, so FP16 may no longer pay. Measure it with bench.")
    if unseen_peak > _STILL_RISING * seen_peak and unseen_peak * headroom > HALF.largest:
        rise = f"from {seen_peak:,.0f} to {unseen_peak:,.0f}"
        warnings.append(
            f"The largest FP16 value rose {rise} on unseen batches. The sample looks short: try more --steps."
        )
    if reference.ran_out and reference.runner.workload.is_captured:
        if reference.runner.has_gradients:
            warnings.append("The captured steps ran out, so the proof saw some of the search's again.")
    elif reference.ran_out:
        warnings.append(
            "batches() ran out, so the proof saw some of the search's batches again, with new random draws."
        )
    return (*map(reworded, warnings), *map(evaluator.reason, reference.doubts()))
