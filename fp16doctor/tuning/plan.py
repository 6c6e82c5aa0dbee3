"""Which set to try next: follow the evidence, else bisect; then prune, and prove on unseen batches.

The plan is a generator that is sent each candidate's outcome. It holds no other state, so replaying it over a
study's finished trials resumes the search, in this process or in another.
"""

from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fp16doctor.tuning.search_space import SearchSpace, Switches

# Each round that fails its proof adds the proof's batches to the search.
_MOST_ROUNDS = 4
# Limits on the guesses and on the prunings in one search. Beyond them, bisection takes fewer trials.
_MOST_GUESSES = 3
_MOST_PRUNINGS = 6


class Candidate(NamedTuple):
    """A set of switches to run in FP32. `round` says how many batches to try it on: each round adds --steps more."""

    switches: Switches
    round: int
    # "survey" runs every batch and "follow" stops at the first that fails; both give evidence.
    # "check" only passes or fails. "proof" runs on unseen batches.
    stage: str

    @property
    def key(self) -> tuple[Switches, int, bool]:
        """Equal for candidates that run the same map on the same batches, and so can share an outcome."""
        return self.switches, self.round, self.stage == "proof"


class Suggestion(NamedTuple):
    """Switches that the evidence points to, and why."""

    switches: Switches
    reason: str
    # No other switch could cure the fault, so pruning does not try to take these out.
    certain: bool = False
    # Only some of these switches are likely to be needed, so pruning bisects them.
    divisible: bool = False


@dataclass(frozen=True)
class Outcome:
    """How a candidate did. `failure` is None if it passed."""

    failure: str | None
    # The fault is there in FP32 too, so no map can cure it.
    hopeless: bool = False
    suggestions: tuple[Suggestion, ...] = ()
    # To be tried one at a time, if the suggestions are no help.
    guesses: tuple[Suggestion, ...] = ()
    # After a pass: the window, ceilings, peak and gradient error. After a failure: any large peaks by module.
    measured: dict[str, Any] = field(default_factory=dict)

    @property
    def passed(self) -> bool:
        return self.failure is None


class Result(NamedTuple):
    """The end of the search, with the reason for each switch."""

    # None if nothing passes.
    winner: Candidate | None
    failure: str | None
    reasons: dict[str, str]


class Plan:
    """The search itself: `run` yields candidates, is sent their outcomes, and returns the result."""

    def __init__(self, space: SearchSpace) -> None:
        self._space = space
        self._reasons: dict[str, str] = {}
        self._failure: str | None = None
        self._round = 0

    def run(self) -> Generator[Candidate, Outcome, Result]:
        start = self._space.pinned
        for self._round in range(_MOST_ROUNDS):
            winner = yield from self._search(start)
            if winner is None:
                return Result(None, self._failure, {})
            proof = yield Candidate(winner, self._round, "proof")
            if proof.passed:
                return Result(Candidate(winner, self._round, "proof"), None, self._reasons)
            if proof.hopeless:
                return Result(None, f"FP32 fails too, so no map can cure it. {proof.failure}", {})
            start = winner.union(*(suggestion.switches for suggestion in self._new(proof.suggestions, winner)))
        return Result(
            None, f"Each map that passed then failed on unseen batches. Try more --steps. {proof.failure}", {}
        )

    def _search(self, start: Switches) -> Generator[Candidate, Outcome, Switches | None]:
        """Find a cheap set that holds `start` and passes on this round's batches, or None if none passes."""
        chosen, followed, guesses = start, list[Suggestion](), 0
        outcome = yield Candidate(chosen, self._round, "survey")
        while not outcome.passed and not outcome.hopeless:
            suggestions = self._new(outcome.suggestions, chosen)
            if not suggestions and guesses < _MOST_GUESSES:
                suggestions, guesses = self._new(outcome.guesses, chosen)[:1], guesses + 1
            if not suggestions:
                break
            followed += suggestions
            chosen = chosen.union(*(suggestion.switches for suggestion in suggestions))
            outcome = yield Candidate(chosen, self._round, "follow")
        if outcome.hopeless:
            self._failure = f"FP32 fails too, so no map can cure it. {outcome.failure}"
            return None
        if outcome.passed:
            return (yield from self._prune(chosen, followed))
        widest = yield Candidate(self._space.everything, self._round, "follow")
        if not widest.passed:
            self._failure = f"It fails even with all that may be in FP32. {widest.failure}"
            return None
        certain = start.union(*(suggestion.switches for suggestion in followed if suggestion.certain))
        return (yield from self._bisect(certain, self._space.everything - certain))

    def _new(self, suggestions: tuple[Suggestion, ...], chosen: Switches) -> list[Suggestion]:
        """Strip the suggestions of switches that are chosen, forbidden or in an earlier one, and record the reasons.

        Each switch is then in one suggestion only, so that pruning can take a suggestion out again.
        """
        fresh = []
        for suggestion in suggestions:
            if switches := suggestion.switches - chosen - self._space.forbidden:
                fresh.append(suggestion._replace(switches=switches))
                self._reasons |= dict.fromkeys(switches, suggestion.reason)
                chosen |= switches
        return fresh

    def _prune(self, chosen: Switches, followed: list[Suggestion]) -> Generator[Candidate, Outcome, Switches]:
        """Take out the suggestions that the passing set `chosen` can do without, dearest first."""
        doubtful = sorted(
            (suggestion for suggestion in followed if not suggestion.certain),
            key=lambda suggestion: -self._space.cost(suggestion.switches),
        )
        for suggestion in doubtful[:_MOST_PRUNINGS]:
            rest = chosen - suggestion.switches
            if suggestion.divisible:
                chosen = yield from self._bisect(rest, suggestion.switches)
            elif (yield Candidate(rest, self._round, "check")).passed:
                chosen = rest
        return chosen

    def _bisect(self, needed: Switches, others: Switches) -> Generator[Candidate, Outcome, Switches]:
        """Return `needed` plus those of `others` that it takes to pass. All of them together must be known to pass.

        With `others` sorted cheapest first, the shortest prefix that passes must end in a switch that is needed.
        Finding that one assumes nothing about how faults combine, so it also finds two that only work together.
        """
        order = {name: index for index, name in enumerate(self._space.switches)}
        ranked = sorted(others, key=lambda name: (self._space.cost([name]), order[name]))
        while ranked and not (yield Candidate(needed, self._round, "check")).passed:
            failing, passing = 0, len(ranked)
            while passing - failing > 1:
                middle = (failing + passing) // 2
                outcome = yield Candidate(needed.union(ranked[:middle]), self._round, "check")
                failing, passing = (failing, middle) if outcome.passed else (middle, passing)
            self._reasons[ranked[failing]] = "Found by bisection: the trial without it failed."
            needed, ranked = needed | {ranked[failing]}, ranked[:failing]
        return needed
