"""One source file as a LibCST tree, with what was recorded of each expression's values at run time."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import libcst as cst
from libcst import metadata
from libcst.helpers import get_full_name_for_node

from fp16doctor.errors import InputError
from fp16doctor.records.observation import Kind, Seen
from fp16doctor.records.op_kinds import is_product

Node = TypeVar("Node", bound=cst.CSTNode)
Scope = cst.FunctionDef | cst.Module

_READS = (cst.Name, cst.Attribute, cst.Subscript)
_COMPUTES = (cst.Call, cst.BinaryOperation, cst.UnaryOperation, cst.Comparison, cst.IfExp)
# Constructs that get no probes, since a call inside them would be illegal or change their meaning.
_NOT_PROBED = (cst.Annotation, cst.Decorator, cst.Import, cst.ImportFrom, cst.MatchPattern, cst.Parameters)
_NOT_PROBED += (cst.Global, cst.Nonlocal, cst.Del, cst.TypeAlias, cst.FormattedString)  # type: ignore[assignment]
# Constructs whose parts may run later or not at all, so that nothing can be hoisted out of them.
_DEFERRING = (cst.IfExp, cst.BooleanOperation, cst.Lambda, cst.BaseComp, cst.SimpleStatementSuite)


def walk(node: cst.CSTNode, skipped: tuple[type, ...] = ()) -> Iterator[cst.CSTNode]:
    """The node and its descendants in source order. Descendants of the `skipped` types are left out whole."""
    yield node
    for child in node.children:
        if not isinstance(child, skipped):
            yield from walk(child, skipped)


def called_name(node: cst.CSTNode) -> str:
    """The last name of what a call calls: "step" for `scaler.step(optimizer)`. Empty for any other node."""
    function = node.func if isinstance(node, cst.Call) else None
    name = function.attr if isinstance(function, cst.Attribute) else function
    return name.value if isinstance(name, cst.Name) else ""


def receiver(node: cst.CSTNode) -> cst.BaseExpression | None:
    """The `x` of `x.method(...)`."""
    return node.func.value if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute) else None


def is_simple(node: cst.CSTNode | None) -> bool:
    """Whether it is a name or a chain of attributes, which can be written a second time at no cost."""
    return isinstance(node, cst.Name) or (isinstance(node, cst.Attribute) and is_simple(node.value))


class Code:
    """A parsed file, with queries about its syntax and its run-time values.

    `expressions` lists the nodes that get a probe. Queries about values work once `learn` has the probes' records.
    Raises InputError if LibCST cannot parse the file, or would not reproduce it byte for byte.
    """

    def __init__(self, file: str, source: bytes) -> None:
        self.file, self.source = file, source
        try:
            self.module = cst.parse_module(source)
        except (cst.ParserSyntaxError, SyntaxError, UnicodeError) as error:
            raise InputError(f"LibCST cannot read {file}: {str(error).splitlines()[0]}") from None
        if self.module.bytes != source:
            raise InputError(f"LibCST would not write {file} back as it is.")
        wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._positions = wrapper.resolve(metadata.PositionProvider)
        self._parents = wrapper.resolve(metadata.ParentNodeProvider)
        self._contexts = wrapper.resolve(metadata.ExpressionContextProvider)
        self.expressions = [
            node
            for node in walk(self.module, _NOT_PROBED)
            if isinstance(node, cst.BaseExpression) and (isinstance(node, _COMPUTES) or self._is_read(node))
        ]
        self._seen: dict[cst.CSTNode, Seen] = {}

    def learn(self, values: Mapping[int, Seen], first: int) -> None:
        """Take in the probes' records. `values` is keyed by probe number, and this file's start at `first`."""
        numbered = enumerate(self.expressions, first)
        self._seen = {node: values[number] for number, node in numbered if number in values}

    def _is_read(self, node: cst.CSTNode) -> bool:
        """Whether it loads a variable, an attribute or an item. The `b` of `a.b` or of `f(b=1)` does not."""
        parent = self._parents[node]
        is_label = node is getattr(parent, "keyword", None) or node is getattr(parent, "attr", None)
        return isinstance(node, _READS) and self._contexts.get(node) is metadata.ExpressionContext.LOAD and not is_label

    # Where things are.

    def text(self, node: cst.CSTNode) -> str:
        """The node's source, on one line."""
        return " ".join(self.module.code_for_node(node).split())

    def lines(self, node: cst.CSTNode) -> range:
        return range(self._positions[node].start.line, self._positions[node].end.line + 1)

    def order(self, node: cst.CSTNode) -> tuple[int, int]:
        """The line and column at which the node starts, for comparing positions."""
        return self._positions[node].start.line, self._positions[node].start.column

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def lineage(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        """The node, its parent, and so on up to the module."""
        yield node
        while node in self._parents:
            yield (node := self._parents[node])

    def statement(self, node: cst.CSTNode) -> cst.BaseStatement:
        """The innermost statement around the node that is directly in a block. `a; b` and `if a: b` are each one."""
        blocks = (cst.IndentedBlock, cst.Module)
        statements = (one for one in self.lineage(node) if isinstance(one, cst.BaseStatement))
        return next(one for one in statements if isinstance(self._parents[one], blocks))

    def scope(self, node: cst.CSTNode) -> Scope:
        """The function around the node, or else the module."""
        return next(one for one in self.lineage(self._parents[node]) if isinstance(one, Scope))

    def on_line(self, line: int) -> list[cst.BaseExpression]:
        """The probed expressions that overlap this line, outermost first."""
        return [node for node in self.expressions if line in self.lines(node)]

    def statement_on(self, line: int) -> cst.BaseStatement | None:
        small = (one for one in walk(self.module) if isinstance(one, cst.BaseSmallStatement))
        return next(map(self.statement, [*self.on_line(line), *(s for s in small if line in self.lines(s))]), None)

    def within(self, scope: cst.CSTNode, kind: type[Node]) -> list[Node]:
        """The nodes of a type in a scope or a statement, without those of inner functions and classes."""
        return [node for node in walk(scope, (cst.FunctionDef, cst.ClassDef)) if isinstance(node, kind)]

    def expressions_in(self, scope: cst.CSTNode) -> list[cst.BaseExpression]:
        return self.within(scope, cst.BaseExpression)  # type: ignore[type-abstract]

    def is_alone(self, node: cst.CSTNode) -> bool:
        """Whether its statement holds no second one, as `a; b` does, and so can be moved or removed whole."""
        return sum(isinstance(one, cst.BaseSmallStatement) for one in walk(self.statement(node))) == 1

    def can_move_up(self, node: cst.CSTNode) -> bool:
        """Whether the expression can be computed on a line of its own, just before its statement."""
        statement = self.statement(node)
        around = list(self.lineage(node))
        inside = around[1 : around.index(statement)]
        return isinstance(statement, cst.SimpleStatementLine) and not any(isinstance(one, _DEFERRING) for one in inside)

    # Names.

    def stores(self, scope: cst.CSTNode, name: str) -> list[cst.Name]:
        """Each place in the scope that binds this name, parameters included."""
        names = (node for node in self.within(scope, cst.Name) if node.value == name)
        return [node for node in names if self._contexts.get(node) is metadata.ExpressionContext.STORE]

    def earlier_stores(self, name: cst.Name) -> list[cst.Name]:
        """The bindings of this name in its scope before the statement that uses it, in source order."""
        use = self.statement(name)
        return [one for one in self.stores(self.scope(name), name.value) if self.order(one) < self.order(use)]

    def last_store(self, name: cst.Name) -> cst.Name | None:
        return next(reversed(self.earlier_stores(name)), None)

    def definition(self, name: cst.CSTNode) -> cst.BaseExpression | None:
        """The expression that a variable is certain to hold where it is read.

        None unless its last binding is a plain or pairwise assignment in a block around the read.
        """
        store = self.last_store(name) if isinstance(name, cst.Name) else None
        if store is None or self._parents[self.statement(store)] not in self.lineage(name):
            return None
        assignment = next((one for one in self.lineage(store) if isinstance(one, (cst.Assign, cst.AnnAssign))), None)
        if assignment is None or not self.can_move_up(assignment):
            return None
        holder, value = self._parents[store], assignment.value
        if isinstance(holder, (cst.AssignTarget, cst.AnnAssign)):
            return value
        names = getattr(self._parents[holder], "elements", ())
        is_pairwise = isinstance(value, cst.Tuple) and len(value.elements) == len(names)
        return value.elements[names.index(holder)].value if isinstance(value, cst.Tuple) and is_pairwise else None

    def functional(self) -> str:
        """The name under which this file can reach `torch.nn.functional`, such as `F`."""
        for statement in self.within(self.module, cst.BaseSmallStatement):  # type: ignore[type-abstract]
            if isinstance(statement, (cst.Import, cst.ImportFrom)) and isinstance(statement.names, Sequence):
                package = getattr(statement, "module", None)
                prefix = f"{get_full_name_for_node(package)}." if package else ""
                for alias in statement.names:
                    if prefix + alias.evaluated_name == "torch.nn.functional":
                        return alias.evaluated_alias or alias.evaluated_name
        return "torch.nn.functional"

    # Run-time values.

    def seen(self, node: cst.CSTNode | None) -> Seen:
        """The record of an expression's values. Its `kinds` is empty if the expression never gave one."""
        return self._seen.get(node) or Seen()  # type: ignore[arg-type]

    def is_a(self, node: cst.CSTNode | None, *kinds: Kind) -> bool:
        """Whether the expression ran, and every value that it gave was of one of these kinds."""
        return bool(self.seen(node).kinds) and self.seen(node).kinds <= set(kinds)

    def is_float(self, node: cst.CSTNode | None) -> bool:
        return self.is_a(node, Kind.HALF, Kind.FLOAT)

    def is_half(self, node: cst.CSTNode | None) -> bool:
        """Whether it always gave a floating-point tensor, and at least once a 16-bit one."""
        return self.is_float(node) and Kind.HALF in self.seen(node).kinds

    def number(self, node: cst.CSTNode) -> float | None:
        """The value of a numeric literal, or the last value of an expression that always gave a Python number."""
        if isinstance(node, (cst.Float, cst.Integer)):
            return node.evaluated_value
        return self.seen(node).number if self.is_a(node, Kind.NUMBER) else None

    def is_product(self, node: cst.CSTNode) -> bool:
        """Whether the expression itself, and not one of its operands, ran a matrix product.

        Every `einsum` counts, since autocast casts its operands down even where it only multiplies them elementwise.
        """
        if called_name(node) == "einsum":
            return self.is_float(node)
        return isinstance(node, _COMPUTES) and any(map(is_product, self.seen(node).ops))

    def callee_is(self, node: cst.CSTNode, *kinds: Kind) -> bool:
        return isinstance(node, cst.Call) and not self.seen(node.func).kinds.isdisjoint(kinds)

    def is_opaque(self, node: cst.CSTNode) -> bool:
        """Whether it calls a function from outside torch, or a module other than a stock layer: code not seen here."""
        return self.callee_is(node, Kind.MODULE, Kind.FUNCTION)

    def under_autocast(self, node: cst.CSTNode) -> bool:
        return any(self.seen(one).under_autocast for one in walk(node))

    def operands(self, node: cst.CSTNode) -> list[cst.BaseExpression]:
        """The expression's direct inputs, including a method's object. Lists and tuples are flattened."""
        given: list[cst.BaseExpression | None] = []
        if isinstance(node, cst.Call):
            given = [receiver(node), *(argument.value for argument in node.args if not argument.star)]
        elif isinstance(node, cst.BinaryOperation):
            given = [node.left, node.right]
        elif isinstance(node, cst.Comparison):
            given = [node.left, *(one.comparator for one in node.comparisons)]
        elif isinstance(node, cst.UnaryOperation):
            given = [node.expression]
        elif isinstance(node, cst.IfExp):
            given = [node.body, node.orelse]
        elif isinstance(node, (cst.List, cst.Tuple)):
            given = [element.value for element in node.elements if isinstance(element, cst.Element)]
        elif isinstance(node, (cst.Subscript, cst.Attribute)):
            given = [node.value]
        nested = ([one] if not isinstance(one, (cst.List, cst.Tuple)) else self.operands(one) for one in given if one)
        return [operand for operands in nested for operand in operands]

    def tensors(self, node: cst.CSTNode) -> list[cst.BaseExpression]:
        """The expression's operands that gave floating-point tensors."""
        return list(filter(self.is_float, self.operands(node)))
