"""Hazards: roundings that are harmless until their result reaches a log, a root or a division."""

from typing import Any, NamedTuple

from fp16doctor.analysis.thresholds import CAUSE_REACH
from fp16doctor.formats import HALF
from fp16doctor.records.facts import Rounding
from fp16doctor.records.op_kinds import CLAMPS, SHIFTS, SQUASHES
from fp16doctor.records.profile import Site

# When several lie upstream of one NaN, the first of these is the likeliest cause.
_PRIORITY = ("mask-overflow", "rounded-bound", "lost-constant", "saturated", "flushed", "absorbed-constant")


class Hazard(NamedTuple):
    """A rounding at `site`, `age` ops ago. If it is blamed, it becomes a signal of this kind with these values."""

    kind: str
    site: Site
    values: dict[str, Any]
    age: int = 0


def passed_on(hazards: list[Hazard]) -> tuple[Hazard, ...]:
    """What an op's result inherits: the nearest hazard of each kind, one op older, likeliest cause first."""
    oldest_first = sorted(hazards, key=lambda hazard: -hazard.age)
    nearest = {hazard.kind: hazard for hazard in oldest_first if hazard.age < CAUSE_REACH}
    return tuple(nearest[kind]._replace(age=nearest[kind].age + 1) for kind in _PRIORITY if kind in nearest)


def find_hazard(site: Site, rounding: Rounding) -> Hazard | None:
    """The hazard in an op's rounding, if it made an exact zero or one, or removed an eps or a bound against those."""
    if site.op in SQUASHES:
        return Hazard("saturated", site, {}) if rounding.flushed_share or rounding.became_one else None
    if site.op in CLAMPS:
        for bound in rounding.constants_in_result:
            if bound not in (0, 1, -1) and HALF.rounded(bound) in (0, 1, -1):
                return Hazard("rounded-bound", site, {"constant": bound})
    if site.op in SHIFTS and rounding.constants and 0 < abs(eps := rounding.constants[0]) < HALF.spacing:
        if rounding.flushed_share or (HALF.rounded(eps) == 0 and rounding.has_zero):
            return Hazard("lost-constant", site, {"constant": eps})
        if rounding.has_unchanged:
            return Hazard("absorbed-constant", site, {"constant": eps})
    if site.op in SHIFTS and rounding.constants and rounding.flushed_share:
        # In (1 + 1e-7) - x, the guard is gone before the op begins.
        guard = rounding.constants[0] - round(rounding.constants[0])
        if 0 < abs(guard) < HALF.spacing:
            return Hazard("lost-constant", site, {"constant": float(f"{guard:.1g}")})
    if rounding.flushed_share:
        return Hazard("flushed", site, {"peak": rounding.flushed_peak, "share": rounding.flushed_share})
    return None
