"""Rewrites a set of expressions in one function so that they are computed in FP32."""

import enum
from collections import defaultdict

import libcst as cst

from fp16doctor.fix.change import Change, atom, expression, fitted
from fp16doctor.fix.code import Code, called_name, is_simple, receiver, walk
from fp16doctor.fix.edits.candidate import Fault
from fp16doctor.records.observation import Kind

_CASTS = ("half", "bfloat16", "to", "type", "type_as")
# A variable that would need this many casts is cast once instead, on a line of its own.
_CASTS_WORTH_A_LINE = 3


class Reach(enum.IntEnum):
    """How far a region extends back from the op at fault. Each level includes the one before it."""

    OP = enum.auto()
    # Also the ops on the same line that compute its operands, back to the nearest products and calls.
    OPERANDS = enum.auto()
    # Also those on earlier lines, found through the function's variables.
    VARIABLES = enum.auto()
    # Also the rest of its statement, and what leads to that.
    STATEMENT = enum.auto()
    # Also the matrix products on the way.
    PRODUCTS = enum.auto()


class Unwritable(Exception):
    """The edit cannot be expressed at this place in the source, such as in the condition of an `if`."""


def is_cast(code: Code, node: cst.CSTNode) -> bool:
    """Whether it is the user's own cast to half precision, by a method or by `dtype=`."""
    if not isinstance(node, cst.Call) or not (code.is_half(node) or code.seen(node).has_half_weights):
        return False
    if any(code.is_a(argument.value, Kind.DTYPE) for argument in node.args):
        return True
    if called_name(node) == "to":
        return any(code.is_half(argument.value) for argument in node.args)
    return called_name(node) in _CASTS


def undo_cast(change: Change, cast: cst.Call) -> None:
    """Make a cast to half precision give FP32, or drop it where its operand is wide already."""
    code, operand, holder = change.code, receiver(cast), change.code.parent(cast)
    dtypes = [argument.value for argument in cast.args if code.is_a(argument.value, Kind.DTYPE)]
    # Dropping the cast from `x.half()` or `x = x.half()` would leave a statement that does nothing.
    is_all_there_is = isinstance(holder, cst.Expr) or (
        isinstance(holder, cst.Assign) and holder.targets[0].target.deep_equals(operand or cast)
    )
    is_wide = code.is_a(operand, Kind.FLOAT, Kind.LAYER, Kind.MODULE)
    if dtypes and (len(cast.args) > 1 or called_name(cast) not in _CASTS):
        change.rewrite(dtypes[0], lambda _: expression("torch.float32"))
    elif cast.args and code.is_half(cast.args[0].value):
        # `x.type_as(y)` and `x.to(y)` also move x to y's device. Keep that, since a proof on the CPU cannot check it.
        template = "{x}.to({y}.device)" if is_wide else "{x}.to({y}.device, torch.float32)"
        change.rewrite(cast, lambda new: expression(template, x=new.func.value, y=atom(new.args[0].value)))
    elif is_wide and not is_all_there_is:
        change.rewrite(cast, lambda new: fitted(code, cast, new.func.value))
    else:
        change.rewrite(cast, lambda new: new.with_changes(func=new.func.with_changes(attr=cst.Name("float")), args=[]))


class Region:
    """The expressions to compute in FP32 for a fault. `write` returns a Change, which the caller may add to."""

    def __init__(self, fault: Fault, reach: Reach, guards_calls: bool = False) -> None:
        """With `guards_calls`, a target that calls the user's own code also runs with autocast off."""
        self.code, self._fault, self._reach, self._guards_calls = fault.code, fault, reach, guards_calls
        # The expressions that are computed in FP32, operands first, and the operands that get `.float()`.
        self.nodes: dict[cst.BaseExpression, None] = {}
        self.widened: dict[cst.BaseExpression, None] = {}
        # The variables that get an `x = x.float()`, each with the statement that it is inserted before.
        self.rebound: dict[str, cst.BaseStatement] = {}
        self.change = Change(self.code)
        for target in fault.targets:
            self._take(target)
        for node in reversed(self.code.on_line(fault.line)):
            # What lies between two targets is FP32 too, by type promotion.
            is_between = any(one in fault.targets for one in self.code.lineage(node)) and not self._is_a_boundary(node)
            if is_between and any(one in self.nodes for one in self.code.tensors(node)):
                self.nodes[node] = None
        if reach >= Reach.STATEMENT:
            for node in self.code.on_line(fault.line)[:1]:
                self._grow(node)

    @property
    def has_other_products(self) -> bool:
        """Whether it may move matrix products other than the one at fault to FP32, which costs time."""
        targets = self._fault.targets
        return self._guards_calls or any(self.code.is_product(one) and one not in targets for one in self.nodes)

    @property
    def guarded(self) -> list[cst.BaseExpression]:
        """The expressions that need autocast off, since it would cast their operands down or refuse the op."""
        is_refused = self._fault.finding.values.get("cause") == "refused" or self._guards_calls
        targets = self._fault.targets * is_refused
        return [
            one for one in self.nodes if self.code.under_autocast(one) and (self.code.is_product(one) or one in targets)
        ]

    def write(self) -> Change:
        """Record the casts and autocast guards in `change`, and return it. Raises Unwritable if that is impossible."""
        for node in self.nodes:
            self._widen(node)
        self._write_casts()
        by_statement = defaultdict(list)
        for node in self.guarded:
            by_statement[self.code.statement(node)].append(node)
        for statement, nodes in by_statement.items():
            self._guard(statement, nodes)
        return self.change

    def _take(self, target: cst.BaseExpression) -> None:
        for operand in self.code.tensors(target):
            if self._reach >= Reach.OPERANDS or is_cast(self.code, operand):
                self._grow(operand)
        self.nodes[target] = None

    def _grow(self, node: cst.BaseExpression) -> bool:
        """Add the expression and its operands to the region, as far as its reach allows. Returns whether it is in."""
        code = self.code
        if node in self.nodes:
            return True
        if isinstance(node, cst.Name):
            definition = code.definition(node) if self._reach >= Reach.VARIABLES else None
            is_in = definition is not None and code.is_float(definition) and self._grow(definition)
        elif code.callee_is(node, Kind.LAYER) and not code.seen(getattr(node, "func", None)).weights:
            grown = [self._grow(one) for one in code.tensors(node)]
            is_in = any(grown) or code.is_half(node)
        elif self._is_a_boundary(node):
            is_in = False
        else:
            grown = [self._grow(one) for one in code.tensors(node)]
            is_in = any(grown) or (
                code.is_half(node) and bool(code.seen(node).ops) and (bool(grown) or is_cast(code, node))
            )
        if is_in:
            self.nodes[node] = None
        return is_in

    def _is_a_boundary(self, node: cst.BaseExpression) -> bool:
        """Whether the region stops at this operand, so that only its result is cast to FP32."""
        code, name = self.code, called_name(node)
        is_filled = name.startswith("new_") or name.endswith("_like")
        is_product = code.is_product(node) and self._reach < Reach.PRODUCTS
        return is_filled or is_product or code.is_opaque(node) or code.callee_is(node, Kind.LAYER)

    def _widen(self, node: cst.BaseExpression) -> None:
        """Choose the operands that need a cast for this expression to come out in FP32."""
        code = self.code
        if is_simple(node):
            if node in self._fault.targets and code.is_half(node):
                self.widened[node] = None
            return
        if isinstance(node, cst.Call) and is_cast(code, node):
            undo_cast(self.change, node)
            if called_name(node) in _CASTS:
                return
        if isinstance(node, cst.Call) and code.callee_is(node, Kind.LAYER, Kind.MODULE):
            self._widen_module(node)
        operands = code.tensors(node)
        halves = [one for one in operands if code.is_half(one) and one not in self.nodes]
        if isinstance(node, cst.BinaryOperation) and not code.is_product(node):
            halves = self._enough_to_promote(operands, halves)
        elif code.is_a(node, Kind.FLOAT) and node not in self._fault.targets:
            halves = []
        self.widened |= dict.fromkeys(halves)

    def _enough_to_promote(
        self, operands: list[cst.BaseExpression], halves: list[cst.BaseExpression]
    ) -> list[cst.BaseExpression]:
        """The operands of an elementwise op to cast so that type promotion gives FP32.

        One FP32 operand is enough, unless it is zero-dimensional and the other is not.
        """
        deciding = [one for one in operands if not self.code.seen(one).is_zero_dim] or operands
        if any(one not in halves for one in deciding):
            return []
        return [one for one in deciding if one.deep_equals(deciding[0])]

    def _widen_module(self, call: cst.Call) -> None:
        """Rewrite the call of a module with 16-bit weights to use FP32 copies of them."""
        module = self.code.seen(call.func)
        if not module.is_leaf and not self._fault.is_named_module(call):
            raise Unwritable
        if not module.has_half_weights or not (
            self.code.is_product(call) or self.code.callee_is(call, Kind.LAYER) or self._guards_calls
        ):
            return
        if len(call.args) != 1 or call.args[0].keyword or call.args[0].star:
            raise Unwritable
        if module.type_name == "Linear" and self.code.callee_is(call, Kind.LAYER):
            # Another instance, or another config, may have a bias where this one has none.
            weights = "{layer}.weight.float(), None if {layer}.bias is None else {layer}.bias.float()"
            template = f"{self.code.functional()}.linear({{given}}, {weights})"
        else:
            weights = "{k: v.float() for k, v in {layer}.named_parameters()}"
            template = f"torch.func.functional_call({{layer}}, {weights}, {{given}})"
        layer = self.code.text(atom(call.func))
        self.change.rewrite(call, lambda new: expression(template.replace("{layer}", layer), given=new.args[0].value))

    def _write_casts(self) -> None:
        """Append `.float()` to each chosen operand.

        A variable that is changed in place, or would need many casts, is reassigned once with `x = x.float()`.
        """
        code, uses = self.code, defaultdict(list)
        for node in self.widened:
            uses[(node.value, code.last_store(node)) if isinstance(node, cst.Name) else node].append(node)
        for nodes in uses.values():
            first, is_changed = min(nodes, key=code.order), any(map(self._is_changed_in_place, nodes))
            if (is_changed or len(nodes) >= _CASTS_WORTH_A_LINE) and self._can_rebind(first, nodes):
                self._rebind(code.text(first), code.statement(first))
            elif is_changed:
                raise Unwritable
            else:
                for node in nodes:
                    self.change.append(node, ".float()")
        for assignment in code.within(self._fault.statement, cst.AugAssign):
            if isinstance(assignment.target, cst.Name) and self._fault.line in code.lines(assignment):
                self._rebind(assignment.target.value, code.statement(assignment))

    def _rebind(self, name: str, statement: cst.BaseStatement) -> None:
        self.rebound.setdefault(name, statement)
        self.change.insert_before(statement, f"{name} = {name}.float()")

    def _is_changed_in_place(self, node: cst.CSTNode) -> bool:
        call = self.code.parent(self.code.parent(node))
        return receiver(call) is node and called_name(call).endswith("_")

    def _can_rebind(self, first: cst.BaseExpression, nodes: list[cst.BaseExpression]) -> bool:
        """Whether `x = x.float()` before the `first` use covers all `nodes`, and x is the scope's own variable."""
        code, block = self.code, self.code.parent(self.code.statement(first))
        is_local = isinstance(first, cst.Name) and code.last_store(first) is not None
        return is_local and all(block in code.lineage(one) and code.can_move_up(one) for one in nodes)

    def _guard(self, statement: cst.BaseStatement, guarded: list[cst.BaseExpression]) -> None:
        """Switch autocast off around the statement. Its other products move to lines of their own, and stay FP16."""
        code = self.code
        if not isinstance(statement, cst.SimpleStatementLine):
            raise Unwritable
        inner = [one for node in self.nodes if code.statement(node) is statement for one in code.tensors(node)]
        moved = [one for one in inner if one not in self.nodes and self._has_other_work(one)]
        names = [self._move_up(one, "operand") for one in moved]
        header = f"with torch.autocast({self._device(guarded[0], names)}.device.type, enabled=False):"
        if not self._has_other_work(statement, {part for one in moved for part in walk(one)}):
            self.change.indent_under(statement, header)
            return
        for node in guarded:
            if not any(one in guarded for one in code.lineage(code.parent(node))):
                self._move_up(node, "product", header)

    def _has_other_work(self, root: cst.CSTNode, apart_from: set[cst.CSTNode] | None = None) -> bool:
        """Whether `root` holds a product or an opaque call outside the region, which must stay under autocast."""
        others = (one for one in walk(root) if one not in self.nodes and one not in (apart_from or ()))
        return any(self.code.is_product(one) or self.code.is_opaque(one) for one in others)

    def _move_up(self, node: cst.CSTNode, name: str, header: str | None = None) -> str:
        if not self.code.can_move_up(node):
            raise Unwritable
        return self.change.move_up(node, name, header)

    def _device(self, node: cst.BaseExpression, moved: list[str]) -> str:
        """The source of a tensor on the op's device that can be read before the statement, hoisted if need be."""
        code = self.code
        named = (one for one in walk(node) if is_simple(one) and code.is_float(one) and code.can_move_up(one))
        names = moved or [code.text(one) for one in sorted(named, key=lambda one: not isinstance(one, cst.Name))]
        if not names and not code.tensors(node):
            raise Unwritable
        return names[0] if names else self._move_up(code.tensors(node)[0], "operand")
