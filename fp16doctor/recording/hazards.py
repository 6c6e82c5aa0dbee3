"""Roundings that are harmless until a log, a root or a division meets them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp16doctor.formats import FP16
from fp16doctor.records.profile import Site

SQUASHES = frozenset({"sigmoid", "tanh", "_softmax", "_safe_softmax", "erf"})
_CLAMPS = frozenset({"clamp", "clamp_min", "clamp_max", "hardtanh", "maximum", "minimum"})
_SHIFTS = frozenset({"add", "sub", "rsub"})

# When several lie upstream of one NaN, the first of these is the likeliest cause.
_PRIORITY = ("mask-overflow", "rounded-bound", "lost-constant", "saturated", "flushed", "absorbed-constant")
# How many ops downstream a rounding can still be the cause of a NaN.
_REACH = 8


class Hazard(NamedTuple):
    kind: str
    site: Site
    values: dict[str, Any]
    age: int = 0


def passed_on(hazards: list[Hazard]) -> tuple[Hazard, ...]:
    """The nearest of each kind, one op older, likeliest cause first."""
    nearest = {each.kind: each for each in sorted(hazards, key=lambda each: -each.age) if each.age < _REACH}
    return tuple(nearest[kind]._replace(age=nearest[kind].age + 1) for kind in _PRIORITY if kind in nearest)


def find(site: Site, args: Any, rounded: Tensor, exact: Tensor) -> Hazard | None:
    """What rounding `exact` to `rounded` did, if it made a zero or a one, or undid the op."""
    vanished = (rounded == 0) & (exact != 0)
    if site.op in SQUASHES:
        became_one = (rounded.abs() == 1) & (exact.abs() != 1)
        return Hazard("saturated", site, {}) if (vanished | became_one).any() else None
    constants = _constants(args[1:])
    if site.op in _CLAMPS:
        for bound in constants:
            if bound not in (0, 1, -1) and abs(stored := _as_fp16(bound)) in (0, 1) and (rounded == stored).any():
                return Hazard("rounded-bound", site, {"constant": bound})
    if site.op in _SHIFTS and constants and 0 < abs(constants[0]) < FP16.spacing:
        if vanished.any() or (_as_fp16(constants[0]) == 0 and (rounded == 0).any()):
            return Hazard("lost-constant", site, {"constant": constants[0]})
        if (rounded == args[0]).any():
            return Hazard("absorbed-constant", site, {"constant": constants[0]})
    return Hazard("flushed", site, flush_values(vanished, exact)) if vanished.any() else None


def flush_values(vanished: Tensor, exact: Tensor) -> dict[str, float]:
    share = int(vanished.sum()) / max(int(exact.count_nonzero()), 1)
    return {"peak": float(torch.where(vanished, exact.abs(), 0).max()), "share": share}


def _constants(args: Any) -> list[float]:
    numbers = (each for each in args if isinstance(each, float) or (isinstance(each, Tensor) and each.numel() == 1))
    return [each if isinstance(each, float) else float(each.detach()) for each in numbers]


def _as_fp16(number: float) -> float:
    return float(torch.tensor(number).half())
