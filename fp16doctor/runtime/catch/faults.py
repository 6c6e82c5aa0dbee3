"""What one rank saw in a step, in a form that all ranks can share."""

import math
from typing import NamedTuple

from fp16doctor.diagnosis import catch_reasons
from fp16doctor.records.profile import Signal, Site


class Fault(NamedTuple):
    """A place that made a step go wrong, in words for the log."""

    site: Site
    reason: str
    # Whether FP32 would cure it.
    curable: bool
    related: tuple[Site, ...] = ()
    # An earlier promotion makes the step raise, so this one cannot be refused.
    raises: bool = False

    def __str__(self) -> str:
        return f"{self.site}: {self.reason}" if any(self.site) else self.reason


class Evidence(NamedTuple):
    """All that one step showed, on one rank or on all."""

    faults: tuple[Fault, ...] = ()
    # Whether any loss was non-finite, and whether the step's first was. Later ones may depend on scaled gradients.
    loss_failed: bool = False
    first_loss_failed: bool = False
    # Modules whose gradients flushed, and how many times larger the scale could be.
    starved: tuple[str, ...] = ()
    room: float = math.inf


def fault_from(signal: Signal, curable: bool) -> Fault:
    """Put a signal into words for the log."""
    return Fault(signal.site, catch_reasons.for_signal(signal, curable), curable, signal.related)


def combined(ranks: list[Evidence]) -> Evidence:
    """Join the ranks' evidence. Every rank gets the same result, and so makes the same switch on the same step."""
    return Evidence(
        faults=tuple(fault for rank in ranks for fault in rank.faults),
        loss_failed=any(rank.loss_failed for rank in ranks),
        first_loss_failed=any(rank.first_loss_failed for rank in ranks),
        starved=tuple(dict.fromkeys(name for rank in ranks for name in rank.starved)),
        room=min(rank.room for rank in ranks),
    )
