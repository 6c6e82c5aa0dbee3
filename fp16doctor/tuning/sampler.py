"""The plan as an Optuna sampler, and candidates and outcomes as Optuna trials."""

from typing import Any

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from fp16doctor.tuning.plan import Candidate, Outcome, Plan, Result, Suggestion
from fp16doctor.tuning.search_space import SearchSpace

# Switches are packed into whole numbers, as each parameter is one write to the storage. Optuna keeps them as doubles.
_BITS = 48
_STAGES = ("survey", "follow", "check", "proof")


class PlanSampler(optuna.samplers.BaseSampler):
    """An Optuna sampler that asks the Plan for the next candidate."""

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._next: dict[str, Any] = {}

    def advance(self, trials: list[FrozenTrial], running: list[FrozenTrial]) -> Candidate | Result | None:
        """Replay the plan over the finished `trials`, and propose the first candidate that nobody has run.

        Returns that candidate, or the result if the plan has ended, or None if it must wait for a `running` trial.
        """
        finished = {self.candidate_of(trial).key: outcome_of(trial) for trial in reversed(trials)}
        taken = {self.candidate_of(trial).key for trial in running if "stage" in trial.params}
        plan, guessed = Plan(self._space).run(), False
        try:
            candidate = next(plan)
            while candidate.key in finished or candidate.key in taken:
                if candidate.key not in finished:
                    if candidate.stage != "check":
                        return None
                    # Another worker has this half of a bisection, so work ahead as if it failed.
                    guessed = True
                candidate = plan.send(finished.get(candidate.key, Outcome("assumed")))
        except StopIteration as stop:
            return None if guessed else stop.value
        if guessed and candidate.stage != "check":
            return None
        self.propose(candidate)
        return candidate

    def propose(self, candidate: Candidate) -> None:
        """Make `candidate` the one that the next trial samples."""
        self._next = {"round": candidate.round, "stage": candidate.stage}
        for name, part in self._parts().items():
            self._next[name] = sum(1 << bit for bit, switch in enumerate(part) if switch in candidate.switches)

    def suggest(self, trial: optuna.Trial) -> Candidate:
        """Store the proposed candidate in the trial's parameters, and return it."""
        for name in self._parts():
            trial.suggest_int(name, 0, 2**_BITS - 1)
        trial.suggest_int("round", 0, 100)
        # "stage" is written last, so other workers can tell from it that the parameters are complete.
        trial.suggest_categorical("stage", _STAGES)
        return self.candidate_of(trial)

    def candidate_of(self, trial: FrozenTrial | optuna.Trial) -> Candidate:
        params = trial.params
        chosen = (
            switch for name, part in self._parts().items() for bit, switch in enumerate(part) if params[name] >> bit & 1
        )
        return Candidate(frozenset(chosen), params["round"], params["stage"])

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        return {}

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self._next[param_name]

    def _parts(self) -> dict[str, tuple[str, ...]]:
        """The switches that each integer parameter holds, by the parameter's name."""
        switches = self._space.switches
        return {f"switches_{start}": switches[start : start + _BITS] for start in range(0, len(switches), _BITS)}


def finished_trials(study: optuna.Study) -> list[FrozenTrial]:
    return study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])


def record(trial: optuna.Trial, outcome: Outcome) -> None:
    """Store an outcome in its trial. The keys and the order of a suggestion's fields are fixed by study format 1."""

    def stored(suggestions: tuple[Suggestion, ...]) -> list[list[Any]]:
        return [
            [sorted(suggestion.switches), suggestion.reason, suggestion.certain, suggestion.divisible]
            for suggestion in suggestions
        ]

    fields = {"failure": outcome.failure, "hopeless": outcome.hopeless, "measured": outcome.measured}
    trial.set_user_attr("outcome", fields | {"leads": stored(outcome.suggestions), "guesses": stored(outcome.guesses)})


def outcome_of(trial: FrozenTrial) -> Outcome:
    """Read back the outcome that `record` stored."""
    saved = trial.user_attrs["outcome"]

    def loaded(rows: list[list[Any]]) -> tuple[Suggestion, ...]:
        return tuple(
            Suggestion(frozenset(names), reason, certain, divisible) for names, reason, certain, divisible in rows
        )

    return Outcome(
        saved["failure"], saved["hopeless"], loaded(saved["leads"]), loaded(saved["guesses"]), saved["measured"]
    )
