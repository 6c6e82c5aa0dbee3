"""What one rank saw in a step, in a form that all ranks can share."""

import math
from typing import NamedTuple

import torch.distributed as dist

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
    """All that one step showed."""

    faults: list[Fault]
    loss_finite: bool = True
    # Modules whose gradients flushed, and how many times larger the scale could be.
    starved: tuple[str, ...] = ()
    room: float = math.inf


def fault_from(signal: Signal, curable: bool) -> Fault:
    return Fault(signal.site, catch_reasons.for_signal(signal, curable), curable, signal.related)


def from_all_ranks(local: Evidence) -> Evidence:
    """Every rank gets the same answer, and so makes the same switch on the same step."""
    if not (dist.is_available() and dist.is_initialized()):
        return local
    gathered = [local] * dist.get_world_size()
    dist.all_gather_object(gathered, local)
    return Evidence(
        faults=[fault for rank in gathered for fault in rank.faults],
        loss_finite=all(rank.loss_finite for rank in gathered),
        starved=tuple(dict.fromkeys(name for rank in gathered for name in rank.starved)),
        room=min(rank.room for rank in gathered),
    )
