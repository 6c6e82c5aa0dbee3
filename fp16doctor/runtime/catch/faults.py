"""What one rank saw in a step, in a form that all ranks can share."""

from typing import NamedTuple

import torch.distributed as dist

from fp16doctor.records.profile import Signal, Site

_REASONS = {
    "overflow": "reached {peak:,.0f}, past FP16's 65,504",
    "mask-overflow": "a mask overflowed to -inf",
    "lost-constant": "the constant {constant:g} is zero in FP16",
    "absorbed-constant": "adding {constant:g} changes nothing in FP16",
    "rounded-bound": "the bound {constant:.10g} is rounded away in FP16",
    "saturated": "a {producer} before it rounded to 0 or 1",
    "flushed": "values flushed to zero",
    "non-finite": "gave NaN or infinity",
    "bad-values": "the data or the weights hold NaN or infinity",
}


class Fault(NamedTuple):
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
    faults: list[Fault]
    loss_finite: bool = True
    starved: tuple[str, ...] = ()
    gradient_peak: float = 0.0


def fault_from(signal: Signal, curable: bool) -> Fault:
    reason = _REASONS[signal.kind].format(**signal.values)
    if signal.kind == "non-finite" and not curable:
        reason += ", and FP16 is not the cause"
    return Fault(signal.site, reason, curable, signal.related)


def from_all_ranks(local: Evidence) -> Evidence:
    """Every rank gets the same answer, and so makes the same switch on the same step."""
    if not (dist.is_available() and dist.is_initialized()):
        return local
    gathered = [local] * dist.get_world_size()
    dist.all_gather_object(gathered, local)
    return Evidence(
        faults=[fault for each in gathered for fault in each.faults],
        loss_finite=all(each.loss_finite for each in gathered),
        starved=tuple(dict.fromkeys(name for each in gathered for name in each.starved)),
        gradient_peak=max(each.gradient_peak for each in gathered),
    )
