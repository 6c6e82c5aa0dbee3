"""Edits that cast FP32 values back to half precision, where what follows needs that."""

import functools
from collections.abc import Iterator

import libcst as cst

from fp16doctor.fix.change import Change, atom
from fp16doctor.fix.code import Code, called_name, is_simple, walk
from fp16doctor.fix.edits.candidate import Candidate, Fault
from fp16doctor.fix.edits.region import Region, Unwritable, is_cast, undo_cast
from fp16doctor.records.observation import Kind


def narrow(fault: Fault) -> Iterator[Candidate]:
    """Cure a dtype mismatch with a cast to 16 bits: at the op that raises, or else where a module returns FP32."""
    code, change = fault.code, Change(fault.code)
    if not _fit_a_store(change, fault):
        for node in fault.targets:
            for operand in code.tensors(node):
                if Kind.FLOAT in code.seen(operand).kinds and (like := _what_it_meets(code, node)) is not None:
                    change.append(operand, f".to({like}.dtype)")
    yield Candidate(change, "Cast the operand to the dtype of what it meets.")
    for value in (one.value for one in walk(code.module) if isinstance(one, cst.Return) and one.value):
        at_hand = halves_at_hand(code, value) if Kind.FLOAT in code.seen(value).kinds and code.is_float(value) else []
        weights = [one for one in at_hand if code.text(one).startswith("self.") and called_name(value) != "to"]
        for weight in weights[:1]:
            (change := Change(code)).append(value, f".to({code.text(weight)}.dtype)")
            yield Candidate(change, "Cast what this module returns to the dtype of its weights.")


def _fit_a_store(change: Change, fault: Fault) -> bool:
    """In `out[index] = value`, give the value the dtype of `out`. Returns whether the statement has that form."""
    code = fault.code
    for assignment in code.within(fault.statement, cst.Assign):
        target, value = assignment.targets[0].target, assignment.value
        if isinstance(target, cst.Subscript) and is_simple(target.value) and code.is_float(value):
            if isinstance(value, cst.Call) and is_cast(code, value):
                undo_cast(change, value)
            else:
                change.append(value, f".to({code.text(target.value)}.dtype)")
            return True
    return False


def _what_it_meets(code: Code, node: cst.BaseExpression) -> str | None:
    """The source of a 16-bit tensor whose dtype to cast to: a weight of the called module, or else one nearby."""
    if isinstance(node, cst.Call) and code.seen(node.func).has_half_weights:
        weights, module = code.seen(node.func).weights, code.text(atom(node.func))
        return f"{module}.{weights[0]}" if weights else f"next({module}.parameters())"
    own = (one for one in walk(node) if is_simple(one) and code.is_half(one))
    return next(map(code.text, [*own, *halves_at_hand(code, node)]), None)


def halves_at_hand(code: Code, use: cst.CSTNode) -> list[cst.BaseExpression]:
    """The 16-bit variables and attributes that can safely be read at `use`, as for their `.dtype`.

    These are parameters that are never reassigned, and whatever is certain to have been read already and has not been
    reassigned since.
    """
    scope, blocks, statement = code.scope(use), set(code.lineage(use)), code.statement(use)
    found = []
    for node in code.expressions_in(scope):
        if not (is_simple(node) and code.is_half(node)):
            continue
        read_in = code.statement(node)
        stores = code.stores(scope, node.value) if isinstance(node, cst.Name) else []
        if (
            len(stores) == 1
            and isinstance(code.parent(stores[0]), cst.Param)
            and code.parent(code.parent(code.parent(stores[0]))) is scope
        ):
            found.append(node)
        if not code.can_move_up(node):
            continue
        is_bound_again = any(code.order(read_in) <= code.order(one) < code.order(statement) for one in stores)
        if code.parent(read_in) in blocks and code.order(read_in) <= code.order(statement) and not is_bound_again:
            found.append(node)
    return found


class Exits:
    """Adds casts back to 16 bits where a region's FP32 values reach code that expects 16-bit ones."""

    def __init__(self, region: Region, fault: Fault) -> None:
        self._region, self._code, self._scope, self._statement = region, region.code, fault.scope, fault.statement
        self._saved_dtype: str | None = None
        # Without a cache, each `if ...: x = f(x)` would double the work.
        self._gives_wide = functools.cache(self._is_wide)

    def narrow(self, with_returns: bool) -> bool:
        """Cast the FP32 values that go into products and calls, and `with_returns`, those that are returned.

        Returns whether any cast was added. Raises Unwritable if the dtype to cast to cannot be named.
        """
        code = self._code
        readers = filter(self._needs_half, code.expressions_in(self._scope))
        exits = [operand for node in readers for operand in code.tensors(node)]
        exits = [one for one in exits if code.is_half(one) and self._is_wide(one)]
        for value in (one.value for one in code.within(self._scope, cst.Return) if with_returns and one.value):
            is_container = isinstance(value, (cst.Tuple, cst.List, cst.Dict))
            parts = [one.value for one in getattr(value, "elements", ())] if is_container else [value]
            exits += filter(self._may_be_returned_wide, parts)
        for node in exits:
            self._region.change.append(node, f".to({self._dtype_at(node)})")
        return bool(exits)

    def _may_be_returned_wide(self, node: cst.BaseExpression) -> bool:
        """Whether a returned value needs a cast.

        A needless cast does no harm, so any 16-bit result of plain ops after the region's start gets one.
        """
        code = self._code
        if not code.seen(node).kinds:
            return self._looks_like_a_wide_tensor(node)
        source = code.definition(node) or node
        start = min(code.order(code.statement(one)) for one in self._region.nodes or [self._statement])
        is_later = code.order(code.statement(source)) >= start and not is_simple(source)
        is_plain = not (is_cast(code, source) or self._needs_half(source))
        return code.is_half(node) and (self._is_wide(node) or (is_later and is_plain))

    def _looks_like_a_wide_tensor(self, node: cst.BaseExpression) -> bool:
        """Judge a returned value from its source, where its `return` never ran and so no proof will cover the cast."""
        joins_sequences = any(isinstance(one, (cst.Tuple, cst.List)) for one in walk(node, (cst.Call, cst.Subscript)))
        if joins_sequences or not isinstance(node, (cst.Name, cst.BinaryOperation)):
            return False
        names = self._code.within(node, cst.Name)
        return any(self._holds_a_wide_value(one) and not self._holds_no_float_tensor(one) for one in names)

    def _holds_no_float_tensor(self, name: cst.Name) -> bool:
        """Whether it was last assigned something else, such as a tuple, a shape or a mask."""
        code, store = self._code, self._code.last_store(name)
        if store is None or not isinstance(target := code.parent(store), cst.AssignTarget):
            return False
        return not code.is_float(cst.ensure_type(code.parent(target), cst.Assign).value)

    def _needs_half(self, node: cst.BaseExpression) -> bool:
        """Whether an expression outside the region may raise if it is given an FP32 operand."""
        code = self._code
        has_weights = isinstance(node, cst.Call) and code.seen(node.func).has_half_weights
        is_product = code.is_product(node) and not code.under_autocast(node)
        return node not in self._region.nodes and (is_product or has_weights or code.is_opaque(node))

    def _is_wide(self, node: cst.CSTNode) -> bool:
        """Whether an expression that gave 16 bits gives FP32 once the region is written."""
        code, region = self._code, self._region
        if node in region.nodes or node in region.widened:
            return True
        if isinstance(node, cst.Name):
            return self._holds_a_wide_value(node)
        if (
            not isinstance(node, cst.BaseExpression)
            or self._needs_half(node)
            or code.is_product(node)
            or is_cast(code, node)
        ):
            return False
        operands = code.tensors(node)
        deciding = [one for one in operands if not code.seen(one).is_zero_dim] or operands
        return any(self._is_wide(one) for one in deciding if code.is_half(one))

    def _holds_a_wide_value(self, name: cst.Name) -> bool:
        """Whether any binding that can reach this read leaves FP32 in the variable.

        One in a branch may be skipped, and `x *= y` keeps the dtype of x, so the search goes on past both.
        """
        code, rebound = self._code, self._region.rebound.get(name.value)
        for store in reversed(code.earlier_stores(name)):
            if rebound is not None and code.order(store) < code.order(rebound) <= code.order(name):
                return True
            assigned = (one.value for one in code.lineage(store) if isinstance(one, cst.Assign))
            if (value := code.definition(name) or next(assigned, None)) is not None and self._gives_wide(value):
                return True
            is_certain = code.parent(code.statement(store)) in code.lineage(name)
            if is_certain and not isinstance(code.parent(store), cst.AugAssign):
                break
        return False

    def _dtype_at(self, use: cst.CSTNode) -> str:
        """Source for the original 16-bit dtype, valid at `use`.

        If no tensor there still has that dtype, it is saved in a new variable before the region.
        """
        code, region = self._code, self._region
        for node in halves_at_hand(code, use):
            is_inline_cast = node in region.widened and code.text(node) not in region.rebound
            if code.text(node) not in region.rebound and (is_inline_cast or not self._is_wide(node)):
                return f"{code.text(node)}.dtype"
        if self._saved_dtype is None:
            first = min((*region.widened, *region.nodes), key=code.order, default=self._statement)
            at_hand = halves_at_hand(code, first)
            if not at_hand and (undone := self._undone_dtype()) is not None:
                return undone
            if not at_hand or code.parent(code.statement(first)) not in code.lineage(use):
                raise Unwritable
            self._saved_dtype = region.change.new_name(first, "dtype")
            region.change.insert_before(first, f"{self._saved_dtype} = {code.text(at_hand[0])}.dtype", is_first=True)
        return self._saved_dtype

    def _undone_dtype(self) -> str | None:
        """The target dtype of a user's cast that the region has removed, so that the cast can be made after it."""
        code = self._code
        for cast in (one for one in self._region.nodes if isinstance(one, cst.Call) and is_cast(code, one)):
            named = (code.text(one.value) for one in cast.args if code.is_a(one.value, Kind.DTYPE))
            return next(named, "torch.float16" if called_name(cast) == "half" else None)
        return None
