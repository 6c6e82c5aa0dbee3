"""Chooses the fold: traces the calls, solves for the exponents, and weighs headroom against what an eps changes."""

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM, MASK_MAGNITUDE
from fp16doctor.export import solver, unreached
from fp16doctor.export.batches import Sample
from fp16doctor.export.calls import Call
from fp16doctor.export.trace import Cause, Exponent, Magnitude, Trace, combined, evaluated, joined, of_weight
from fp16doctor.export.tracer import magnitude_of
from fp16doctor.export.trials import Trials
from fp16doctor.export.weights import Fold, Weights
from fp16doctor.formats import FP16
from fp16doctor.records.op_kinds import PRODUCTS
from fp16doctor.records.profile import Site
from fp16doctor.replay.progress import OnProgress

# The most that a fold may change the outputs in FP32. Any change comes from an eps, which is not scaled.
FP32_TOLERANCE = 0.01
# A little more headroom than a scan asks for, so that the exported model passes a scan on other batches.
_AMPLE = 1.25 * DEFAULT_HEADROOM
# The trade-offs to try, in order: a headroom, whether an eps in the config may change, and the FP32 error allowed.
_BARGAINS = (
    (_AMPLE, False, 0.001),
    (DEFAULT_HEADROOM, False, 0.001),
    (2.0, False, 0.003),
    (_AMPLE, True, 0.001),
    (2.0, False, FP32_TOLERANCE),
    (1.25, False, FP32_TOLERANCE),
    (1.0, False, FP32_TOLERANCE),
    (1.0, True, FP32_TOLERANCE),
)


@dataclass(frozen=True)
class Plan:
    """A fold, with the calls that the solver did not see, the trace of all calls, and the weights that none read."""

    fold: Fold
    unseen: list[Call]
    trace: Trace
    unreached: unreached.Unreached

    def only_seen(self, calls: Sequence[Call]) -> list[Call]:
        """The `calls` of any kind for which no unseen call is left, as for a model that is called only once."""
        kinds = {call.kind for call in self.unseen}
        return [call for call in calls if call.kind not in kinds]

    def peaks(self) -> Iterator[tuple[Exponent, Site, Magnitude, float]]:
        """Each value that must fit in FP16, with its peak under the fold.

        A mask's large negative values need not fit, and nor need the input of a tanh or a sigmoid.
        """
        for (exponent, site), size in self.trace.values.items():
            octaves = evaluated(exponent, self.fold.exponents)
            may_be_masked = not octaves and site.op not in PRODUCTS and size.below > MASK_MAGNITUDE * max(size.above, 1)
            size = size._replace(below=0.0) if may_be_masked else size
            if site not in self.trace.squashed:
                yield exponent, site, size, size.peak * 2.0**octaves


def plan(sample: Sample, config_eps: Collection[float], on_progress: OnProgress) -> Plan:
    """Find a fold for the sample's `seen` calls. If it does not suit another call, add that one and solve again.

    `config_eps` are the eps values that may be changed in the model's config.
    """
    trials, seen, weights = sample.trials, sample.seen, Weights(sample.trials.model)
    traces = _traces(trials, weights, on_progress)
    on_progress("Solving", 0, None)
    sizes = {name: magnitude_of(tensor.data) for group in weights.tied for name, tensor in group.items()}
    while True:
        trace = joined(traces[call] for call in seen)
        unreached.constrain(trace, trials.model, weights)
        _add_weights(trace, weights, sizes, sample.read_outside)
        fold = _best_fold(trials, seen, trace, weights, config_eps)
        unseen = [call for call in traces if call not in seen]
        if (unsuited := next((call for call in unseen if not _suits(fold, traces[call], trace)), None)) is None:
            idle = unreached.constrain(joined(traces.values()), trials.model, weights)
            return Plan(fold, unseen, joined([trace, *map(traces.__getitem__, unseen)]), idle)
        seen = [call for call in traces if call in seen or call is unsuited]


def _traces(trials: Trials, weights: Weights, on_progress: OnProgress) -> dict[Call, Trace]:
    widened, traces = trials.widened_places(), {}
    trials.rewind()
    for done, call in enumerate(trials.calls):
        on_progress("Tracing", done, len(trials.calls))
        traces[call] = trials.traced(call, weights, widened)
    trials.rewind()
    return traces


def _add_weights(trace: Trace, weights: Weights, sizes: dict[str, Magnitude], read_outside: Collection[str]) -> None:
    """Add the weights' own sizes and equations to the trace."""
    offsets, ways = dict(trace.reads), Counter(number for number, _ in trace.reads)
    for name, number in weights.numbers.items():
        site, size, offset = Site(module=name), sizes[name], abs(offsets.get(number, 0.0))
        if name in read_outside:
            trace.require_zero(of_weight(number), Cause(site, "code outside the model reads this weight"))
        if ways[number] != 1:
            why = "this weight is used both with a constant added and without" if ways[number] else "no batch reads it"
            trace.require_zero(of_weight(number), Cause(site, why))
        # A tiny bias is no reason to raise its layer. A tiny gain shows in the values that it multiplies.
        least = FP16.spacing * (weights.tied[number][name].dim() < 2)
        trace.add_value((of_weight(number), site), size._replace(above=max(size.above + offset, least)))


def _best_fold(trials: Trials, seen: Sequence[Call], trace: Trace, weights: Weights, eps: Collection[float]) -> Fold:
    """The fold for the first of `_BARGAINS` whose FP32 error is within its tolerance, or else for the last."""
    solved = functools.cache(functools.partial(_solved, trace, weights))
    errors: dict[tuple[int, ...], float] = {}
    for headroom, may_change_config, tolerance in _BARGAINS:
        fold, is_exact = solved(headroom, tuple(sorted(eps)) * may_change_config)
        if not is_exact and fold.exponents not in errors:
            errors[fold.exponents] = trials.judged(trials.folded(fold, seen), seen)
        if is_exact or errors[fold.exponents] <= tolerance:
            break
    return fold


def _solved(trace: Trace, weights: Weights, headroom: float, free_eps: tuple[float, ...]) -> tuple[Fold, bool]:
    """The fold for this headroom, and whether every eps stays negligible under it. `free_eps` may be scaled too."""
    unknowns = {eps: number for number, eps in enumerate(free_eps, start=len(weights))}
    offsets = {number: offset for number, offset in trace.reads if offset}
    # Avoid shrinking a gain c + w: w would near -c, where FP16 has few digits left for the difference.
    digits = [(combined((-1, of_weight(number))), 0.0) for number in offsets]
    in_range, with_room = (solver.limits(solver.ceilings(trace, times)) for times in (1.0, headroom))
    negligible, floors = (
        solver.limits(solver.eps_limits(trace, unknowns)),
        solver.limits([*solver.floors(trace), *digits]),
    )
    found = solver.solve(len(weights) + len(unknowns), trace.equations, [in_range, with_room, negligible, floors])
    epsilons = {eps: eps * 2.0 ** found[number] for eps, number in unknowns.items() if found[number]}
    return Fold(weights, found, offsets, epsilons), solver.are_met(negligible, found)


def _suits(fold: Fold, new: Trace, solved: Trace) -> bool:
    """Whether the fold meets a call's equations, and lets nothing overflow there that the solver had not given up."""

    def overflows(trace: Trace, key: tuple[Exponent, Site]) -> bool:
        return key in trace.values and trace.values[key].peak * 2.0 ** evaluated(key[0], fold.exponents) > FP16.largest

    beyond = (key for key in new.values if key[0] and key[1] not in new.squashed and overflows(new, key))
    is_consistent = not any(evaluated(exponent, fold.exponents) for exponent in new.equations)
    return is_consistent and all(overflows(solved, key) for key in beyond)
