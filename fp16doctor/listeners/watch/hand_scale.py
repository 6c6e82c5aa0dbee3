"""Follows a loss scale that the loop applies and removes by hand, with no GradScaler."""

import ast
import linecache
import math
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fp16doctor.analysis.thresholds import LEAST_HAND_SCALE
from fp16doctor.recording.ops import OpInfo
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values, storage_key
from fp16doctor.torch_support.trees import are_finite, tensors_in


class HandScaleProbe:
    """Detects a manual loss scale that is removed from only some gradients, or is not lowered after an overflow.

    Unscaling no gradient at all is not a fault, since the learning rate may allow for the scale.
    """

    def __init__(self) -> None:
        # What the loss of the latest backward pass was multiplied by.
        self.scale = 1.0
        # The scale at which that pass overflowed, or infinity; and whether the loop then skipped and kept the scale.
        self._overflowed_at, self._follows_a_skip = math.inf, False
        # For each scalar that has been multiplied by a number, that number.
        self._factors: WeakKeyDictionary[torch.UntypedStorage, float] = WeakKeyDictionary()
        # Where each tensor was divided by the scale, since the latest backward pass.
        self._divided: WeakKeyDictionary[torch.UntypedStorage, Site] = WeakKeyDictionary()

    def after_op(self, info: OpInfo, args: Any, result: Any, site: Callable[[None], Site]) -> None:
        """Track scalars that are multiplied by a number, and tensors divided by the scale, in ops outside any model."""
        name = info.name.removeprefix("_foreach_")
        results = [one for one in tensors_in(args[:1] if info.mutates else result) if has_values(one)]
        number = args[1] if name in ("mul", "div") and isinstance(args[1], (int, float)) else None
        if number and results:
            factor = number if name == "mul" else 1 / number
            if not results[0].dim() and getattr(args[0], "requires_grad", False):
                self._factors[storage_key(results[0])] = factor
            elif self.scale > 1 and math.isclose(factor * self.scale, 1):
                self._divided.update(dict.fromkeys(map(storage_key, results), site(None)))
        elif self._divided and results:
            # As in `p.grad.copy_(p.grad / scale)`.
            given = (self._divided.get(storage_key(one)) for one in tensors_in(args[name == "copy"]) if has_values(one))
            if (divided_at := next(filter(None, given), None)) is not None and len(results) == 1:
                self._divided[storage_key(results[0])] = divided_at

    def before_backward(self, losses: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Read the scale off the loss that is about to go backward."""
        factor = self._factors.get(storage_key(losses[0]), 1.0) if losses and has_values(losses[0]) else 1.0
        self.scale = factor if factor >= LEAST_HAND_SCALE else 1.0
        self._divided.clear()
        with private.without_modes():
            self._follows_a_skip = self._overflowed_at <= self.scale and are_finite(gradients)

    def is_stuck(self, has_overflowed: bool) -> bool:
        """Whether this backward pass has overflowed at a scale at which the step before it was skipped."""
        self._overflowed_at = self.scale if has_overflowed and self.scale > 1 else math.inf
        return has_overflowed and self._follows_a_skip

    def stepping(self, gradients: Sequence[Tensor]) -> list[Signal]:
        """A signal if only some of the gradients that an optimizer is about to use were divided by the scale."""
        sites = [self._divided.get(storage_key(gradient)) for gradient in gradients if has_values(gradient)]
        if not any(sites) or all(sites):
            return []
        values = {"scale": self.scale, "count": sites.count(None), "total": len(sites)}
        return [Signal("partly-unscaled", _at_its_loop(next(filter(None, sites))), values, "optimizer")]


def _at_its_loop(site: Site) -> Site:
    """The header of the `for` that has this line as its whole body, since that is what chooses the gradients."""
    try:
        tree = ast.parse("".join(linecache.getlines(site.file or "")))
    except SyntaxError:
        return site
    loops = (node for node in ast.walk(tree) if isinstance(node, ast.For) and len(node.body) == 1)
    around = [node.lineno for node in loops if node.lineno <= (site.line or 0) <= (node.end_lineno or 0)]
    return site._replace(line=max(around, default=site.line))
