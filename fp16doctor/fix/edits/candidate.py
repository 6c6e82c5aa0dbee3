"""An edit's input, the Fault, and its output, the Candidate."""

import enum
import functools
from dataclasses import dataclass
from typing import NamedTuple

import libcst as cst

from fp16doctor.fix.change import Change
from fp16doctor.fix.code import Code, Scope, called_name, receiver, walk
from fp16doctor.records.observation import Kind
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
    """A finding, and the statement at which to cure it: the one that it blames, or if `is_a_caller`, a call of that."""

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
        """The expressions on the line to edit: those that ran the op at fault, or the calls that led to it.

        If no expression is known to have run the op, these are the line's outermost ones.
        """
        code, nodes = self.code, self.code.on_line(self.line)
        # Their operands were evaluated and they gave no value, so they may have raised.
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
        """Whether it calls the module that the finding names, going by the last part: `self.down(x)` for "mlp.down"."""
        last = (self.finding.module or "").rpartition(".")[2]
        if not last or not isinstance(node, cst.Call) or not self.code.callee_is(node, Kind.LAYER, Kind.MODULE):
            return False
        return last == called_name(node) or self.code.text(node.func).replace("'", '"').endswith(f'["{last}"]')

    def calls(self, method: str, kind: Kind | None = None) -> list[cst.Call]:
        """The calls of this name in the fault's function. With a `kind`, only those on an object of it."""
        named = (one for one in self.code.within(self.scope, cst.Call) if called_name(one) == method)
        return [one for one in named if kind is None or self.holds(receiver(one), kind)]

    def holds(self, node: cst.CSTNode | None, kind: Kind) -> bool:
        """Whether the expression's values are of this kind. If it never ran, an equal one in the file decides."""
        if node is None or self.code.seen(node).kinds:
            return self.code.is_a(node, kind)
        known = (one for one in self.code.expressions if self.code.is_a(one, kind))
        return any(one.deep_equals(node) for one in known)

    def here(self, calls: list[cst.Call]) -> list[cst.Call]:
        """The calls that overlap the fault's line."""
        return [one for one in calls if self.line in self.code.lines(one)]
