"""Refuses a `gradient` factor that does not cancel, which only the autograd graph of a real loss can show."""

from torch import Tensor

from fp16doctor.errors import InputError
from fp16doctor.runtime.rescaling import factor_of

# The check walks the whole graph, so a run pays for it only at its start. A GAN's step has several losses.
CHECKED_LOSSES = 4

_ADVICE = (
    "A tensor enters or leaves that module other than as an argument or a result: through an attribute, a hook, an "
    "argument that it changes, or an object that is no tuple, list, dict or dataclass. "
    "Move the entry to a module that holds both ends, or to an inner one, or use an fp32 entry."
)


def check_that_factors_cancel(loss: Tensor) -> None:
    """On every path from the loss to a weight, the factors must multiply to 1."""
    seen, waiting, left_over = set(), [(loss.grad_fn, 1.0)], 1.0
    while waiting:
        node, product = waiting.pop()
        if node is None or (node, product) in seen:
            continue
        if node.name().startswith("CompiledFunction"):
            # A compiled graph may hide one half of a pair.
            return
        seen.add((node, product))
        if hasattr(node, "variable") and product != 1:
            left_over = product
        # Once one is found, the walk only looks for compiled graphs, and need not tell the paths apart.
        product = product * factor_of(node) if left_over == 1 else 1.0
        waiting += [(target, product) for target, _ in node.next_functions]
    if left_over != 1:
        factor = max(left_over, 1 / left_over)
        raise InputError(f"A gradient factor in the map makes some gradients wrong by {factor:,.0f}×. {_ADVICE}")
