"""Replaces a proved map's FP32 entries with factors, wherever those pass the same proof."""

from typing import NamedTuple

from fp16doctor.records.scaling import ScaleWindow
from fp16doctor.tuning.evaluator import TrialEvaluator
from fp16doctor.tuning.factors import Cure, widest_margins
from fp16doctor.tuning.plan import Candidate, Outcome

# If the factors fail together, this many are tried one by one.
_MOST_SINGLE_TRIES = 6

Entries = dict[str, dict[str, float]]


class RescaleTrial(NamedTuple):
    """One run of the model with some factors, and the rest of the map in FP32."""

    candidate: Candidate
    factors: dict[Cure, float]
    outcome: Outcome


def entries_for(factors: dict[Cure, float]) -> Entries:
    """The factors as a map's `rescale` entries."""
    return {cure.module: {cure.kind: factor} for cure, factor in factors.items()}


def search(
    evaluator: TrialEvaluator, winner: Candidate, cures: list[Cure], window: ScaleWindow | None, seed: int
) -> list[RescaleTrial]:
    """Try all the cures together, or failing that one by one, and prove those that pass.

    Returns every trial that was run. If the last is a proof that passed, its factors are the result.
    """
    trials: list[RescaleTrial] = []

    def passes(factors: dict[Cure, float], stage: str) -> bool:
        candidate = Candidate(winner.switches.difference(*(cure.switches for cure in factors)), winner.round, stage)
        trials.append(RescaleTrial(candidate, factors, evaluator(candidate, entries_for(factors))))
        return trials[-1].outcome.passed

    kept = tuned = widest_margins(cures, window, seed)
    if not passes(tuned, "check"):
        kept = {}
        for cure in cures[:_MOST_SINGLE_TRIES]:
            # Use the first guess, not the tuned factor. For an output it is the smallest, and flushes the fewest
            # values.
            trying = kept | {cure: 2.0**cure.octaves}
            kept = trying if trying != tuned and passes(trying, "check") else kept
    if kept:
        passes(kept, "proof")
    return trials
