"""Edits that move a computation or some weights to FP32. None of them changes what the program gives in FP32."""

import contextlib
import itertools
from collections.abc import Iterator

import libcst as cst

from fp16doctor.fix.change import Change
from fp16doctor.fix.edits.candidate import Candidate, Effect, Fault
from fp16doctor.fix.edits.narrowing import Exits
from fp16doctor.fix.edits.region import Reach, Region, Unwritable, is_cast, undo_cast

# Of a file's casts of weights, nearest to the fault first.
_MOST_CASTS = 4


def widen(fault: Fault) -> Iterator[Candidate]:
    """Ever larger regions around the op at fault, each with and without casts back to 16 bits."""
    # Autocast narrows what it needs to by itself. In a program with none, a caller is likely to need 16 bits back.
    has_autocast = any(fault.code.seen(one).under_autocast for one in fault.code.expressions)
    narrowings = [None] if fault.code.under_autocast(fault.statement) else [*[True][has_autocast:], False, None]
    guarding = [False, True][: 1 + fault.is_a_caller] if fault.targets else []
    # Widening further back on the same line is no longer, and leaves less to overflow on a later batch.
    is_cheap = not any(map(fault.code.is_product, fault.targets)) and not fault.is_a_caller
    reaches = dict.fromkeys([*[Reach.OPERANDS] * is_cheap, *Reach])
    for reach, guards_calls, with_returns in itertools.product(reaches, guarding, narrowings):
        with contextlib.suppress(Unwritable):
            region = Region(fault, reach, guards_calls)
            change = region.write()
            narrows = with_returns is not None and Exits(region, fault).narrow(with_returns)
            reason = "Compute this in FP32" + ", with autocast off, since it would undo a cast" * bool(region.guarded)
            effect = Effect.WIDENS_PRODUCTS if region.has_other_products else Effect.NONE
            yield Candidate(change, reason + ", and cast back to 16 bits afterwards" * narrows + ".", effect)


def fp32_weights(fault: Fault) -> Iterator[Candidate]:
    """Undo a cast of a module or of a trainable tensor. The finding's line is often only where the harm shows."""
    code = fault.code
    calls = (one for one in code.expressions if isinstance(one, cst.Call) and code.seen(one).has_half_weights)
    casts = sorted(
        (one for one in calls if is_cast(code, one)), key=lambda one: abs(code.lines(one).start - fault.line)
    )
    for cast in casts[:_MOST_CASTS]:
        undo_cast(change := Change(code), cast)
        yield Candidate(change, "Leave these weights in FP32.")
