"""Joins the map that a run is given with the one in the checkpoint that it resumes from."""

import dataclasses
import logging

from fp16doctor.records.precision_map import LOSS, PrecisionMap
from fp16doctor.records.resolution import is_within
from fp16doctor.runtime.catch.promotion import was_caught

log = logging.getLogger("fp16doctor")


def with_all_of(now: PrecisionMap, saved: PrecisionMap) -> PrecisionMap:
    """Take in the checkpoint's whole map, for a run that was given none."""
    loss = "fp32" if "fp32" in (saved.loss, now.loss) else "fp16"
    modules, reasons = now.modules | saved.modules, now.reasons | saved.reasons
    # In a half-weight mode, factors decide how weights are stored, and cannot be added later.
    rescale = now.rescale if now.half_weights else saved.rescale | now.rescale
    return dataclasses.replace(now, loss=loss, modules=modules, reasons=reasons, rescale=rescale)


def with_promotions_of(now: PrecisionMap, saved: PrecisionMap) -> PrecisionMap:
    """Take in only what catch had added. The map that was given holds, since its user may have edited it."""
    caught = {name: reason for name, reason in saved.reasons.items() if was_caught(reason)}
    # A promotion leaves the module's children in FP16, with entries of their own.
    pins = {
        name: precision
        for name, precision in saved.modules.items()
        if precision == "fp16" and any(is_within(name, one) for one in caught)
    }
    modules = pins | now.modules | {name: "fp32" for name in caught if saved.modules.get(name) == "fp32"}
    loss = "fp32" if LOSS in caught else now.loss
    joined = dataclasses.replace(now, loss=loss, modules=modules, reasons=now.reasons | caught)
    if edits := _differences(joined, saved):
        log.warning("The map differs from the checkpoint's in %s. The map's are used.", edits)
    if kept := _differences(joined, now):
        log.warning("What catch had added before the checkpoint is kept: %s.", kept)
    return joined


def _differences(one: PrecisionMap, other: PrecisionMap) -> str:
    """The names of the entries that differ."""
    tables = ((one.modules, other.modules), (one.rescale, other.rescale))
    names = {name for ours, theirs in tables for name in (*ours, *theirs) if ours.get(name) != theirs.get(name)}
    return ", ".join([*map(repr, sorted(names)), *["the loss code"] * (one.loss != other.loss)])
