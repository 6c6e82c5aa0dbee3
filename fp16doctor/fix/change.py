"""Collects rewrites of one source file and applies them together, keeping all other bytes as they were."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import libcst as cst
from libcst.helpers import parse_template_expression, parse_template_statement

from fp16doctor.fix.code import Code, walk

# Expressions that need no parentheses before a dot or beside an operator.
_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)


def atom(node: cst.BaseExpression) -> cst.BaseExpression:
    """The expression, in parentheses if it needs them before a dot."""
    needs_none = isinstance(node, _ATOMS) or node.lpar
    return node if needs_none else node.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def bare(node: cst.BaseExpression) -> cst.BaseExpression:
    """The expression without parentheses, unless it needs them to span lines."""
    is_long = any(isinstance(one, cst.ParenthesizedWhitespace) for one in walk(node))
    return node if is_long else node.with_changes(lpar=[], rpar=[])


def fitted(code: Code, old: cst.BaseExpression, new: cst.BaseExpression) -> cst.BaseExpression:
    """`new`, with the parentheses that it needs to stand in the place of `old`."""
    if old.lpar:
        return new.with_changes(lpar=old.lpar, rpar=old.rpar)
    return bare(new) if isinstance(code.parent(old), (cst.Assign, cst.Return, cst.Arg)) else atom(new)


def expression(template: str, **parts: Any) -> cst.BaseExpression:
    """Parse source in which `{name}` stands for one of the `parts`."""
    return parse_template_expression(template, **parts)


def statement(template: str, **parts: Any) -> Any:
    """Parse a one-line statement from a template, as `expression` does for an expression."""
    return parse_template_statement(template, **parts)


def with_keyword(call: cst.Call, name: str, value: str) -> cst.Call:
    """The call with `name=value` added, or in place of its own argument of that name."""
    new = cst.ensure_type(cst.parse_expression(f"f({name}={value})"), cst.Call).args[0]
    args = [
        one.with_changes(value=new.value) if one.keyword and one.keyword.value == name else one for one in call.args
    ]
    return call.with_changes(
        args=args if any(one.keyword and one.keyword.value == name for one in args) else [*args, new]
    )


class _Row(NamedTuple):
    """A statement of a block, and the header to indent it under, if any, such as `with ...:`."""

    statement: Any
    header: str | None = None


class Change(cst.CSTTransformer):
    """Pending edits to one file, which `result` applies.

    The methods take nodes of the original tree in `code`, and rewrites of nested nodes combine. `insert_before`,
    `insert_after`, `indent_under` and `remove` act on the whole statement around the node.
    """

    def __init__(self, code: Code) -> None:
        super().__init__()
        self.code = code
        self._rewrites: defaultdict[cst.CSTNode, list[Callable[[Any], Any]]] = defaultdict(list)
        self._moved_up: dict[cst.CSTNode, tuple[str, str | None]] = {}
        self._before: defaultdict[cst.CSTNode, list[Any]] = defaultdict(list)
        self._after: defaultdict[cst.CSTNode, list[Any]] = defaultdict(list)
        self._headers: dict[cst.CSTNode, str] = {}
        self._removed: set[cst.CSTNode] = set()
        self._names: set[str] = set()
        # By statement, the assignments that `move_up` asked for. Filled as the tree is visited.
        self._assignments: defaultdict[cst.CSTNode, list[_Row]] = defaultdict(list)

    def rewrite(self, node: cst.CSTNode, function: Callable[[Any], Any], is_first: bool = False) -> None:
        """Replace the node with `function(node)`. The function gets it with all rewrites inside it already made.

        It also follows the node's own earlier rewrites, unless it `is_first`.
        """
        self._rewrites[node].insert(0 if is_first else len(self._rewrites[node]), function)

    def append(self, node: cst.CSTNode, suffix: str) -> None:
        """Append a method call, such as ".float()", to an expression."""
        self.rewrite(node, lambda new: expression("{value}" + suffix, value=atom(new)))

    def move_up(self, node: cst.CSTNode, name: str, header: str | None = None) -> str:
        """Assign the expression to a new variable just before its statement, and return that variable's name.

        Rewrites of the expression move with it. With a `header`, the assignment is indented under that.
        """
        return self._moved_up.setdefault(node, (self.new_name(node, name), header))[0]

    def new_name(self, near: cst.CSTNode, wanted: str) -> str:
        """A variable name that is free in the function around `near`: `wanted`, with a number if that is taken."""
        taken = self._names | {one.value for one in walk(self.code.scope(near)) if isinstance(one, cst.Name)}
        names = (wanted + (f"_{number}" if number > 1 else "") for number in itertools.count(1))
        self._names.add(name := next(one for one in names if one not in taken))
        return name

    def insert_before(self, node: cst.CSTNode, new: str | cst.BaseStatement, is_first: bool = False) -> None:
        """Insert a statement before the node's. It follows earlier insertions there, unless it `is_first`."""
        inserted = self._before[self.code.statement(node)]
        inserted.insert(0 if is_first else len(inserted), statement(new) if isinstance(new, str) else new)

    def insert_after(self, node: cst.CSTNode, new: str | cst.BaseStatement) -> None:
        self._after[self.code.statement(node)].append(statement(new) if isinstance(new, str) else new)

    def indent_under(self, node: cst.CSTNode, header: str) -> None:
        """Put the node's statement in a block that begins with `header`, such as `if ...:`."""
        self._headers[self.code.statement(node)] = header

    def remove(self, node: cst.CSTNode) -> Any:
        """Remove the node's statement, and return it for use elsewhere. The comments above it stay behind."""
        self._removed.add(whole := self.code.statement(node))
        return whole.with_changes(leading_lines=[])

    def result(self) -> bytes:
        """The file's bytes with all edits applied, and with `import torch` added if they need it."""
        self._assignments.clear()
        module = self.code.module.visit(self)
        if module.code.count("torch.") > self.code.module.code.count("torch."):
            module = _importing_torch(module)
        return module.bytes

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        if isinstance(original_node, (cst.IndentedBlock, cst.Module)):
            updated_node = updated_node.with_changes(body=self._block(original_node.body, updated_node.body))
        for function in self._rewrites.get(original_node, ()):
            updated_node = function(updated_node)
        if original_node not in self._moved_up:
            return updated_node
        name, header = self._moved_up[original_node]
        assignment = statement(f"{name} = {{value}}", value=bare(updated_node))
        self._assignments[self.code.statement(original_node)].append(_Row(assignment, header))
        return cst.Name(name)

    def _block(self, originals: Any, updated: Any) -> list[Any]:
        """A block's statements, with the insertions, removals and indentations made."""
        rows: list[_Row] = []
        # Comments and blank lines stay above whichever statement comes first in the old one's place.
        above: list[cst.EmptyLine] = []
        for old, new in zip(originals, updated, strict=True):
            before = [*map(_Row, self._before.get(old, ())), *self._assignments.get(old, ())]
            if isinstance(old, (cst.FunctionDef, cst.ClassDef)) and before:
                # A comment above a definition describes it, so it stays with the definition.
                own = [_Row(new)]
            else:
                above += new.leading_lines
                own = [_Row(new.with_changes(leading_lines=[]), self._headers.get(old))] * (old not in self._removed)
            group = [*before, *own, *map(_Row, self._after.get(old, ()))]
            if group and above:
                group[0], above = group[0]._replace(statement=group[0].statement.with_changes(leading_lines=above)), []
            rows += group
        return _indented(rows)


def _indented(rows: list[_Row]) -> list[Any]:
    """Put each statement under its header. One that follows a block with autocast off joins that block."""
    block: list[Any] = []
    for new, header in rows:
        if header is None:
            block.append(new)
        elif header.startswith("with ") and block and _switches_autocast_off(block[-1]):
            block[-1] = block[-1].with_deep_changes(block[-1].body, body=[*block[-1].body.body, new])
        else:
            body = cst.IndentedBlock([new.with_changes(leading_lines=[])])
            block.append(cst.parse_statement(f"{header} pass").with_changes(body=body, leading_lines=new.leading_lines))
    return block


def _switches_autocast_off(node: cst.CSTNode) -> bool:
    """Whether it is a `with torch.autocast(x.device.type, enabled=False):` block, as `fix` writes them."""
    if not isinstance(node, cst.With) or not isinstance(node.body, cst.IndentedBlock) or len(node.items) > 1:
        return False
    return cst.Module([]).code_for_node(node.items[0]).endswith(".device.type, enabled=False)")


def first_free_place(module: cst.Module) -> int:
    """The index of the first statement that is neither the docstring nor an import from `__future__`."""
    is_fixed = [
        (at == 0 and module.get_docstring() is not None) or "__future__" in module.code_for_node(one).split()
        for at, one in enumerate(module.body)
    ]
    return [*is_fixed, False].index(False)


def _importing_torch(module: cst.Module) -> cst.Module:
    """The module with `import torch` added, unless it binds that name already.

    The import goes before the first import from torch, or else at the top.
    """
    imports = [one for one in walk(module, (cst.FunctionDef, cst.ClassDef)) if isinstance(one, cst.Import)]
    aliases = (alias for one in imports for alias in one.names)
    if any((alias.evaluated_alias or alias.evaluated_name).partition(".")[0] == "torch" for alias in aliases):
        return module
    body = list(module.body)
    of_torch = (at for at, one in enumerate(body) if _is_import(one) and " torch" in module.code_for_node(one))
    at = next(of_torch, first_free_place(module))
    new = statement("import torch").with_changes(leading_lines=body[at].leading_lines if _is_import(body[at]) else [])
    body[at : at + 1] = [new, body[at].with_changes(leading_lines=[]) if _is_import(body[at]) else body[at]]
    return module.with_changes(body=body)


def _is_import(node: cst.CSTNode) -> bool:
    return isinstance(node, cst.SimpleStatementLine) and isinstance(node.body[0], (cst.Import, cst.ImportFrom))
