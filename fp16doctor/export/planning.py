"""Chooses the fold: traces the calls, solves for the exponents, and weighs headroom against what an eps changes."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM, MASK_MAGNITUDE
from fp16doctor.export import solver, unreached
from fp16doctor.export.calls import Call
from fp16doctor.export.trace import Cause, Exponent, Magnitude, Trace, combined, evaluated, joined, of_weight
from fp16doctor.export.tracer import magnitude_of
from fp16doctor.export.trials import Trials
from fp16doctor.export.weights import Fold, Weights
from fp16doctor.formats import FP16
from fp16doctor.records.op_kinds import PRODUCTS
from fp16doctor.records.profile import Site
from fp16doctor.replay.progress import OnProgress

# The most that a fold may change the outputs in FP32. It changes nothing but the share of each eps.
FP32_TOLERANCE = 0.01
# Each headroom that is tried, in order, and the FP32 error that it is worth.
_BARGAINS = ((DEFAULT_HEADROOM, 0.001), (2.0, 0.005), (1.25, FP32_TOLERANCE), (1.0, FP32_TOLERANCE))


@dataclass(frozen=True)
class Plan:
    """A fold, the calls that it was not solved for, and the trace of all calls."""

    fold: Fold
    unseen: list[Call]
    trace: Trace
    unreached: unreached.Unreached

    def peaks(self) -> Iterator[tuple[Exponent, Site, Magnitude, float]]:
        """Each value that must fit in FP16, with its peak under the fold. A mask need not, nor what a tanh squashes."""
        for (exponent, site), size in self.trace.values.items():
            octaves = evaluated(exponent, self.fold.exponents)
            may_be_masked = not octaves and site.op not in PRODUCTS and size.below > MASK_MAGNITUDE * max(size.above, 1)
            size = size._replace(below=0.0) if may_be_masked else size
            if site not in self.trace.squashed:
                yield exponent, site, size, size.peak * 2.0**octaves


def plan(trials: Trials, seen: Sequence[Call], read_outside: Collection[str], on_progress: OnProgress) -> Plan:
    """Solve for the `seen` calls. Any other call that the result does not suit is added to them."""
    weights, widened, traces = Weights(trials.model), trials.widened_places(), dict[Call, Trace]()
    trials.rewind()
    for done, call in enumerate(trials.calls):
        on_progress("Tracing", done, len(trials.calls))
        traces[call] = trials.traced(call, weights, widened)
    trials.rewind()
    on_progress("Solving", 0, None)
    sizes = [{name: magnitude_of(tensor.data) for name, tensor in group.items()} for group in weights.tied]
    while True:
        trace = joined(traces[call] for call in seen)
        offsets = _add_weights(trace, trials, weights, sizes, read_outside)
        fold = _best_fold(trials, seen, trace, Fold(weights, (), offsets))
        unseen = [call for call in traces if call not in seen]
        if not (unsuited := [call for call in unseen if not _suits(fold, traces[call], trace)]):
            idle = unreached.constrain(joined(traces.values()), trials.model, weights)
            return Plan(fold, unseen, joined([trace, *map(traces.__getitem__, unseen)]), idle)
        seen = [call for call in traces if call in seen or call is unsuited[0]]


def _add_weights(
    trace: Trace, trials: Trials, weights: Weights, sizes: list[dict[str, Magnitude]], read_outside: Collection[str]
) -> dict[int, float]:
    """Add the weights' own sizes and equations to the trace. Gives the offset of each gain that has one."""
    unreached.constrain(trace, trials.model, weights)
    offsets, ways = dict(trace.reads), Counter(number for number, _ in trace.reads)
    for number, group in enumerate(sizes):
        for name, size in group.items():
            site, offset = Site(module=name), abs(offsets.get(number, 0.0))
            if name in read_outside:
                trace.require_zero(of_weight(number), Cause(site, "code outside the model reads this weight"))
            if ways[number] != 1:
                trace.require_zero(of_weight(number), Cause(site, "this weight is used in two ways, or in none"))
            # A tiny bias is no reason to raise its layer. A tiny gain shows in the values that it multiplies.
            least = max(offset, FP16.spacing * (weights.tied[number][name].dim() < 2))
            trace.add_value((of_weight(number), site), size._replace(above=max(size.above + offset, least)))
    return {number: offset for number, offset in offsets.items() if offset}


def _best_fold(trials: Trials, seen: Sequence[Call], trace: Trace, blank: Fold) -> Fold:
    """The one with the most headroom that is worth its error. If none is, the last."""
    in_range, eps = solver.limits(solver.ceilings(trace, 1.0)), solver.limits(solver.eps_limits(trace))
    # As c + w nears zero, w nears -c, where FP16 has few digits left for it.
    digits = [(combined((-1, of_weight(number))), 0.0) for number in blank.offsets]
    floors, errors = solver.limits([*solver.floors(trace), *digits]), dict[tuple[int, ...], float]()
    for headroom, tolerance in _BARGAINS:
        wishes = [in_range, solver.limits(solver.ceilings(trace, headroom)), eps, floors]
        fold = Fold(blank.weights, solver.solve(len(blank.weights), trace.equations, wishes), blank.offsets)
        if solver.are_met(eps, fold.exponents):
            break
        if fold.exponents not in errors:
            errors[fold.exponents] = trials.judged(trials.errors(trials.folded(fold, seen), seen))
        if errors[fold.exponents] <= tolerance:
            break
    return fold


def _suits(fold: Fold, new: Trace, solved: Trace) -> bool:
    """Whether the fold meets a call's equations, and lets nothing overflow there that the solver had not given up."""
    if any(evaluated(exponent, fold.exponents) for exponent in new.equations):
        return False
    return all(_fits(fold, key, size) or key[1] in new.squashed or not _fits(fold, key, solved.values.get(key))
               for key, size in new.values.items() if key[0])  # fmt: skip


def _fits(fold: Fold, key: tuple[Exponent, Site], size: Magnitude | None) -> bool:
    return size is None or size.peak * 2.0 ** evaluated(key[0], fold.exponents) <= FP16.largest
