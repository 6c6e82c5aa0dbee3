"""Runs a program with a probe around each expression of some files, to learn what those evaluate to."""

import itertools
import os
from collections.abc import Callable, Iterable, Mapping

import libcst as cst

from fp16doctor.fix.change import first_free_place
from fp16doctor.fix.code import Code
from fp16doctor.fix.patch import Patch
from fp16doctor.records.observation import Line, Observation, Product

# Runs the program in FP16, with these bytes in place of those files'.
Observe = Callable[[Mapping[str, bytes]], Observation]

_PROBE = "_fp16doctor_probe"


class Survey:
    """Observes one version of the program: its expressions' values, its call stacks and its matrix products.

    Files are probed on demand, and each new one costs a run. So the `likely` files are probed along with the first. All
    line numbers are those of the files without probes.
    """

    def __init__(self, patch: Patch, observe: Observe, likely: Iterable[str] = ()) -> None:
        self._patch, self._observe, self._likely = patch, observe, list(likely)
        self._codes: dict[str, Code] = {}
        self._observation: Observation | None = None
        # By file, the line at which the probe's import was inserted.
        self._added_at: dict[str, int] = {}

    def code(self, file: str) -> Code:
        """The parsed file, with the values of its expressions. This runs the program if the file is new."""
        if file not in self._codes:
            wanted = (one for one in (file, *self._likely) if one not in self._codes)
            self._codes |= {one: Code(one, self._patch.source(one)) for one in wanted}
            self._run()
        return self._codes[file]

    def products(self) -> set[Product]:
        """The lines that ran matrix products, in any of the program's files."""
        observation = self._observation or self._run()
        return {one._replace(line=self._unprobed(one.line)) for one in observation.products}

    def callers(self, line: Line) -> list[Line]:
        """The lines from which the function at this line was called, innermost first."""
        code = self.code(line.file)
        statement = code.statement_on(line.number)
        nodes = [*code.on_line(line.number), *(code.within(code.scope(statement), cst.Name) if statement else ())]
        ran = sorted((one for one in nodes if code.seen(one).kinds), key=lambda one: not code.is_half(one))
        return [self._unprobed(caller) for one in ran[:1] for caller in code.seen(one).callers]

    def _run(self) -> Observation:
        counts = (len(code.expressions) for code in self._codes.values())
        numbered = list(zip(self._codes.values(), itertools.accumulate(counts, initial=0), strict=False))
        probed = {code.file: self._with_probes(code, first) for code, first in numbered}
        self._observation = self._observe({**self._patch.sources, **probed})
        for code, first in numbered:
            code.learn(self._observation.values, first)
        return self._observation

    def _with_probes(self, code: Code, first: int) -> bytes:
        at = first_free_place(code.module)
        self._added_at[code.file] = code.lines(code.module.body[at - 1]).stop if at else 1
        module = code.module.visit(_Probing(code, first))
        added = cst.parse_statement(f"from fp16doctor.fix.probes import probe as {_PROBE}")
        return module.with_changes(body=[*module.body[:at], added, *module.body[at:]]).bytes

    def _unprobed(self, line: Line) -> Line:
        """Map a line of a probed file back to the file without the probe's import."""
        file = os.path.realpath(line.file)
        return Line(file, line.number - (line.number > self._added_at.get(file, line.number)))


class _Probing(cst.CSTTransformer):
    """Turns `x` into `(probe(7, x))`. The parentheses keep it apart from a keyword, as in `return-x`."""

    def __init__(self, code: Code, first: int) -> None:
        super().__init__()
        self._numbers: dict[cst.CSTNode, int] = {node: number for number, node in enumerate(code.expressions, first)}

    def on_leave(self, original_node: cst.CSTNode, updated_node: cst.CSTNode) -> cst.CSTNode:  # type: ignore[override]
        if original_node not in self._numbers or not isinstance(updated_node, cst.BaseExpression):
            return updated_node
        arguments = [cst.Arg(cst.Integer(str(self._numbers[original_node]))), cst.Arg(updated_node)]
        return cst.Call(cst.Name(_PROBE), arguments, lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
