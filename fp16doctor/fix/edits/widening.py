"""Edits that move a computation or some weights to FP32. None of them changes what the program gives in FP32."""

import contextlib
import enum
import itertools
from collections.abc import Iterator

import libcst as cst

from fp16doctor.fix.change import Change
from fp16doctor.fix.edits.buffers import read_fp32_copies
from fp16doctor.fix.edits.candidate import Candidate, Effect, Fault
from fp16doctor.fix.edits.narrowing import Exits
from fp16doctor.fix.edits.region import Reach, Region, Unwritable, is_cast, undo_cast

# How many of a file's casts of weights `fp32_weights` tries to undo.
_MOST_CASTS = 4


class _CastBack(enum.Enum):
    """Where a region's FP32 results are cast back to 16 bits. Candidates are tried in this order."""

    AT_CALLS_AND_RETURNS = enum.auto()
    AT_CALLS = enum.auto()
    NOWHERE = enum.auto()


def widen(fault: Fault) -> Iterator[Candidate]:
    """Compute ever larger regions around the op at fault in FP32, each with and without casts back to 16 bits."""
    # `x **= 2` has no expression to target. The region widens its variable.
    if not fault.targets and not fault.code.within(fault.statement, cst.AugAssign):
        return
    guarding = [False, True] if fault.is_a_caller else [False]
    # Widening the operands too adds no lines and leaves less to overflow on a later batch, so it may come first.
    is_cheap = not any(map(fault.code.is_product, fault.targets)) and not fault.is_a_caller
    reaches = dict.fromkeys([Reach.OPERANDS, *Reach] if is_cheap else Reach)
    choices = itertools.product([False, True], reaches, guarding, _cast_backs(fault))
    for copies_buffers, reach, guards_calls, cast_back in choices:
        with contextlib.suppress(Unwritable):
            region = Region(fault, reach, guards_calls)
            change = region.write()
            if copies_buffers and not read_fp32_copies(region, fault.scope):
                continue
            with_returns = cast_back is _CastBack.AT_CALLS_AND_RETURNS
            narrows = cast_back is not _CastBack.NOWHERE and Exits(region, fault).narrow(with_returns)
            reason = "Compute this in FP32" + ", from a copy of the buffer that .half() leaves alone" * copies_buffers
            reason += ", with autocast off, since it would undo a cast" * bool(region.guarded)
            # A copy misses what is loaded into the buffer later, so it needs the comparison in FP32.
            effect = Effect.CHANGES_FP32 if copies_buffers else Effect.NONE
            effect = Effect.WIDENS_PRODUCTS if region.has_other_products else effect
            yield Candidate(change, reason + ", and cast back to 16 bits afterwards" * narrows + ".", effect)


def _cast_backs(fault: Fault) -> list[_CastBack]:
    """The choices worth trying. Autocast casts down by itself; without it, a caller is likely to need 16 bits."""
    if fault.code.under_autocast(fault.statement):
        return [_CastBack.NOWHERE]
    if any(fault.code.seen(one).under_autocast for one in fault.code.expressions):
        return [_CastBack.AT_CALLS, _CastBack.NOWHERE]
    return list(_CastBack)


def fp32_weights(fault: Fault) -> Iterator[Candidate]:
    """Undo one of the file's casts of a module or a trainable tensor.

    The finding's line is often only where the harm shows, so several casts are tried, the nearest first.
    """
    code = fault.code
    calls = (one for one in code.expressions if isinstance(one, cst.Call) and code.seen(one).has_half_weights)
    casts = sorted(
        (one for one in calls if is_cast(code, one)), key=lambda one: abs(code.lines(one).start - fault.line)
    )
    for cast in casts[:_MOST_CASTS]:
        undo_cast(change := Change(code), cast)
        yield Candidate(change, "Leave these weights in FP32.")
