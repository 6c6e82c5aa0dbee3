"""Logs the size of the gradients that pass through the user's own hooks and custom backward functions."""

import ast
import contextlib
import inspect
import textwrap
from typing import Any

from torch import Tensor

from fp16doctor.recording.gradient_flow import Gradients, graph_nodes, peak_of
from fp16doctor.recording.ops import OpInfo, OpRecorder, first_output, float_inputs
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.facts import BackwardEvent
from fp16doctor.records.profile import Site
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values


class BackwardLog(OpRecorder):
    """Logs each op that a hook or a custom backward runs, and what each custom backward returns.

    Call `follow` with the loss, between the two passes.
    """

    def __init__(self, tracker: ModuleTracker) -> None:
        super().__init__(tracker)
        self.events: list[BackwardEvent] = []
        # The module in which each autograd node was made, by the node's number.
        self._modules: dict[int, str | None] = {}

    def follow(self, loss: Tensor) -> None:
        """Hook each custom backward behind this loss."""
        for node in graph_nodes(loss):
            if private.custom_backward(node) is not None:
                node.register_hook(self._after_custom_backward)

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.phase == "forward":
            self._modules.setdefault(private.latest_node_number(), self.tracker.current)
        site = self.site(info)
        reads_only_a_shape = info.name.endswith("_like") or info.name.startswith("new_")
        if self.phase == "forward" or self.recomputing or site.file is None or reads_only_a_shape:
            return op(*args, **kwargs)
        with private.without_modes():
            given = tuple(map(peak_of, float_inputs(args, kwargs)))
        result = op(*args, **kwargs)
        if has_values(output := first_output(result)):
            with private.without_modes():
                self.events.append(BackwardEvent(site._replace(module=self._module()), given, (peak_of(output),)))
        return result

    def _after_custom_backward(self, made: Gradients, given: Gradients) -> None:
        site = Site("backward", self._module(), *_last_return(private.custom_backward(private.running_node())))
        with private.without_modes():
            self.events.append(BackwardEvent(site, tuple(map(peak_of, given)), tuple(map(peak_of, made))))

    def _module(self) -> str | None:
        node = private.running_node()
        return None if node is None else self._modules.get(private.node_number(node))


def _last_return(function: Any) -> tuple[str, int]:
    """The file and line of a function's last `return`. A node's hook runs after it, so no frame can say."""
    code = inspect.unwrap(function).__code__
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
        last = max(node.lineno for node in ast.walk(tree) if isinstance(node, ast.Return))
        return code.co_filename, code.co_firstlineno + last - 1
    return code.co_filename, code.co_firstlineno
