"""Suggests the switches that might cure a fault that a trial has found."""

from fp16doctor.records.op_kinds import CASTS, PRODUCTS
from fp16doctor.records.precision_map import LOSS
from fp16doctor.records.profile import Signal
from fp16doctor.tuning.plan import Suggestion
from fp16doctor.tuning.search_space import SearchSpace

# Above this share of the FLOPs, it is worth a trial to look for a cheaper cure than the starved modules.
_DEAR = 0.05


def suggestions_for(space: SearchSpace, signal: Signal, reason: str) -> tuple[list[Suggestion], list[Suggestion]]:
    """The likely cures for a signal, and wider guesses to try one by one if those are not enough."""
    own = space.own(signal.site.module)
    related = frozenset(space.own(site.module) for site in signal.related)
    if signal.kind in ("underflow", "unfaithful"):
        starved = Suggestion(
            space.with_weights(signal.site.module or ""), reason, divisible=signal.kind == "unfaithful"
        )
        if signal.values.get("origin") == "loss" or space.flop_share(starved.switches) > _DEAR:
            return [Suggestion(related | {LOSS}, reason)], [starved]
        return [starved], [Suggestion(related, reason)]
    if signal.kind == "raises" and signal.values["cause"] in ("constant", "refused", "no-kernel"):
        # An exception hides the rest of the step, and the same code will raise in every layer.
        first = [Suggestion(frozenset({own}), reason), Suggestion(space.same_class(own), reason)]
    else:
        # Autocast narrows a product's operands whatever comes before it.
        by_size = signal.kind in ("overflow", "hidden-overflow", "peak") and signal.site.op in PRODUCTS | CASTS
        first = [Suggestion(frozenset({own}), reason, certain=by_size or signal.kind == "bad-cast")]
    parent, feeding = space.parent(own), f"It feeds {own if own != LOSS else 'the loss'}: {reason}"
    guesses = [Suggestion(related, feeding)]
    if own != LOSS:
        guesses += [Suggestion(space.subtree(own), feeding, divisible=True), Suggestion(frozenset({parent}), feeding)]
    if parent != LOSS:
        guesses.append(Suggestion(space.subtree(parent), feeding, divisible=True))
    return first, guesses
