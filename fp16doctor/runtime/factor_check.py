"""Refuses a `gradient` factor that does not cancel, which only the autograd graph of a real loss can show.

Such a loss cannot be made right. The factor is there because the module's usual gradients flush to zero, and an
auxiliary loss's, in the same FP16 tensors, would overflow under it.
"""

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fp16doctor.errors import InputError
from fp16doctor.runtime import gradient_factor
from fp16doctor.torch_support import private

_ADVICE = (
    "A tensor enters or leaves that module other than as an argument or a result: through an attribute, a hook, an "
    "argument that it changes, or an object that is no tuple, list, dict or dataclass. "
    "Move the entry to a module that holds both ends, or to an inner one, or use an fp32 entry. "
    "Under compiled DDP, also detach any tensor that the module keeps only for logging."
)

# The products of the factors on the paths from a tensor to the leaves of its graph. Only 1 is right.
Products = frozenset[float]
_CANCELLED: Products = frozenset({1.0})
# Each module that is bypassed multiplies the paths to tell apart, and a few wrong products are proof enough.
_MOST_PRODUCTS = 4


@dataclass
class _Compiled:
    """A compiled graph, whose one node hides the factors inside it."""

    # For each of its outputs.
    products: list[Products]
    # The classes of its nodes, from the first loss that showed any. Ids are used again after `torch.compiler.reset()`.
    kinds: weakref.WeakSet[type] = field(default_factory=weakref.WeakSet)
    is_new: bool = True


# By compilation. Only graphs in which some factor does not cancel are kept.
_compiled: dict[str, _Compiled] = {}


def check_that_factors_cancel(loss: Tensor) -> None:
    """Raise InputError unless the factors multiply to 1 on every path from the loss to a weight.

    This walks the graph, but only if a factor that may not cancel can be in it. It reads nothing from the device.
    """
    while gradient_factor.traced_graphs:
        _note_compiled(*gradient_factor.traced_graphs.popitem())
    if not (gradient_factor.live_nodes or _compiled):
        return
    wrong = _products(loss) - _CANCELLED
    for compilation, graph in list(_compiled.items()):
        if graph.kinds:
            graph.is_new = False
        elif not graph.is_new:
            del _compiled[compilation]
    if wrong:
        factor = max(max(wrong), 1 / min(wrong))
        raise InputError(f"A gradient factor in the map makes some gradients wrong by {factor:,.0f}×. {_ADVICE}")


def _note_compiled(compilation: str, graph: Any) -> None:
    products = [_products(output) for output in private.traced_outputs(graph)]
    _compiled.pop(compilation, None)
    if any(one - _CANCELLED for one in products):
        _compiled[compilation] = _Compiled(products)


def _products(tensor: Any) -> Products:
    start = getattr(tensor, "grad_fn", None)
    found: set[float] = set()
    seen: set[tuple[Any, float]] = set()
    waiting = [] if start is None else [(start, tensor.output_nr, 1.0)]
    while waiting:
        node, place, product = waiting.pop()
        is_compiled = type(node).__name__ == "CompiledFunctionBackward"
        for factor in _factors_inside(node, place) if is_compiled else (gradient_factor.factor_of(node),):
            onward = product * factor
            if (node, onward) not in seen:
                seen.add((node, onward))
                waiting += [(target, at, onward) for target, at in node.next_functions if target is not None]
                if hasattr(node, "variable"):
                    found.add(onward)
        if len(found) > _MOST_PRODUCTS:
            break
    return frozenset(found)


def _factors_inside(node: Any, place: int) -> Products:
    """What a compiled graph multiplies the gradient by that arrives at this input of its node."""
    if (known := private.compiled_outputs(node)) is None:
        return _CANCELLED
    compilation, places = known
    for key, graph in _compiled.items():
        is_whole = len(graph.products) == len(places)
        if graph.is_new and (compilation == key or (compilation is None and is_whole)):
            graph.kinds.add(type(node))
        if type(node) in graph.kinds:
            # DDP splits a graph into several nodes, and any of the graph's outputs may then lie behind this one.
            arriving = [one for at, one in enumerate(graph.products) if not is_whole or places[at] == place]
            return frozenset().union(*arriving) or _CANCELLED
    return _CANCELLED
