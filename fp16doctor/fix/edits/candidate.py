"""What an edit is given, and what it gives."""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

import libcst as cst

from fp16doctor.fix.change import Change
from fp16doctor.fix.code import Code, Scope, called_name, receiver, walk
from fp16doctor.records.fixing import Kind
from fp16doctor.records.report import Finding


class Effect(enum.IntEnum):
    """What an edit does apart from curing the fault. Candidates are tried in this order."""

    # In FP32 the program computes exactly what it did.
    NONE = enum.auto()
    CHANGES_THE_LOOP = enum.auto()
    CHANGES_FP32 = enum.auto()
    # Products around the fault go to FP32 too, which costs time.
    WIDENS_PRODUCTS = enum.auto()


class Candidate(NamedTuple):
    """A change to one file, and a sentence that says what it does."""

    change: Change
    reason: str
    effect: Effect = Effect.NONE


@dataclass
class Fault:
    """A finding, and a statement at which to cure it: its own, or if `is_a_caller`, one that led to it."""

    finding: Finding
    code: Code
    line: int
    statement: cst.BaseStatement
    is_a_caller: bool

    @property
    def scope(self) -> Scope:
        return self.code.scope(self.statement)

    @functools.cached_property
    def targets(self) -> list[cst.BaseExpression]:
        """The expressions on the line that ran the op at fault. If none is known to, the whole of the line's."""
        code, nodes = self.code, self.code.on_line(self.line)
        unfinished = [one for one in nodes if not code.seen(one).kinds and code.tensors(one)]
        if self.is_a_caller:
            calls = [one for one in nodes if code.is_opaque(one) and code.tensors(one)]
            own = [one for one in calls if code.callee_is(one, Kind.FUNCTION) or code.seen(one.func).is_leaf]  # type: ignore[attr-defined]
            return list(filter(self.is_named_module, calls)) or [one for one in calls if one in unfinished] or own
        op = self.finding.op
        ran = [one for one in nodes if op and code.tensors(one) and any(op in name for name in code.seen(one).ops)]
        ran += [one for one in nodes if op == "_to_copy" and op in code.seen(one).ops and one not in ran]
        has_raised = "exception" in self.finding.values
        found = unfinished * has_raised or list(filter(code.is_half, ran)) or unfinished or ran
        named = list(filter(self.is_named_module, found))
        return (
            named
            or found
            or [one for one in nodes if not any(one in walk(other) for other in nodes if other is not one)]
        )

    def is_named_module(self, node: cst.CSTNode) -> bool:
        """Whether it calls a module by the name that ends the finding's, as `self.down(x)` does "layers.4.down"."""
        last = (self.finding.module or "").rpartition(".")[2]
        if not last or not isinstance(node, cst.Call) or not self.code.callee_is(node, Kind.LAYER, Kind.MODULE):
            return False
        return last == called_name(node) or self.code.text(node.func).replace("'", '"').endswith(f'["{last}"]')

    def calls(self, method: str, kind: Kind | None = None) -> list[cst.Call]:
        """The calls of this name in the fault's function. With a `kind`, only those on an object of it."""
        named = (one for one in self.code.within(self.scope, cst.Call) if called_name(one) == method)
        return [one for one in named if kind is None or self.holds(receiver(one), kind)]

    def holds(self, node: cst.CSTNode | None, kind: Kind) -> bool:
        """Whether it is of this kind. For a line that never ran, the same words elsewhere in the file say so."""
        if node is None or self.code.seen(node).kinds:
            return self.code.is_a(node, kind)
        known = (one for one in self.code.expressions if self.code.is_a(one, kind))
        return any(one.deep_equals(node) for one in known)

    def here(self, calls: list[cst.Call]) -> list[cst.Call]:
        """Those of these calls that take up some of the fault's line."""
        return [one for one in calls if self.line in self.code.lines(one)]
