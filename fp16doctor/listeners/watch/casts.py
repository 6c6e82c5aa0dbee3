"""Checks casts of weights to FP16: the script's own for overflow, and autocast's cached ones for staleness."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.analysis.peaks import peak_without_masks
from fp16doctor.formats import FP16
from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.recording.op_measurements import extremes_of
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support import frames, private
from fp16doctor.torch_support.tensors import has_values, storage_key

_WIDER = (torch.float32, torch.float64, torch.bfloat16)


class _Copy(NamedTuple):
    """Autocast's cached FP16 copy of a weight. `writes` is the weight's write count when the copy was made."""

    weight: torch.UntypedStorage
    writes: int
    # Whether it was made under `no_grad`, so that no gradient reaches the weight through it.
    lost_its_gradient: bool


class CastProbe:
    """Tracks FP16 casts of weights. It hears of `Module.to` from the loop, and of single ops from the tracer."""

    def __init__(self, loop: Loop) -> None:
        self._cast_at, self._blocks = WeakIdKeyDictionary(), loop.blocks
        self._copies: WeakKeyDictionary[torch.UntypedStorage, _Copy] = WeakKeyDictionary()
        self._writes: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        # Weights and buffers that a conversion has made infinite.
        self.overflows: list[Signal] = []
        # Whether a module with one of those has been called since. A copy that is made for a checkpoint never is.
        self.has_used_an_overflow = False
        self._overflowed = WeakIdKeyDictionary()
        loop.on(events.Conversion, self._on_conversion)
        loop.on(events.ModuleCall, self._on_call)

    def _on_call(self, call: events.ModuleCall) -> Any:
        if self._overflowed and not self.has_used_an_overflow:
            self.has_used_an_overflow = any(module in self._overflowed for module in call.subject.modules())
        return call.proceed()

    def _on_conversion(self, call: events.Conversion) -> Any:
        module, site = call.subject, Site(None, None, *frames.calling_line())
        with private.without_modes():
            wide = {name: one.detach() for name, one in _own_tensors(module) if one.dtype in _WIDER and has_values(one)}
        result = call.proceed()
        for name, tensor in _own_tensors(module):
            if name in wide and tensor.dtype == torch.float16:
                self._cast_at[tensor] = site
                with private.without_modes():
                    peak = peak_without_masks(None, extremes_of(wide[name]))
                if FP16.rounds_to_infinity <= peak < math.inf:
                    values = {"tensor": f"{type(module).__name__}.{name}", "peak": peak, "error": 1.0}
                    self.overflows.append(Signal("bad-cast", site, values, "optimizer"))
                    self._overflowed[module] = None
        return result

    def line_that_cast(self, weights: Sequence[Tensor]) -> Site | None:
        """The line that cast most of these weights to FP16, if it is known."""
        sites = Counter[Site](self._cast_at[weight] for weight in weights if weight in self._cast_at)
        return next((site for site, _ in sites.most_common(1) if site.file), None)

    def after_cast(self, weight: Tensor, copy: Tensor) -> None:
        if self._blocks and isinstance(weight, nn.Parameter) and weight.requires_grad and copy.dtype == torch.float16:
            key = storage_key(weight)
            self._copies[storage_key(copy)] = _Copy(key, self._writes.setdefault(key, 0), not torch.is_grad_enabled())

    def after_write(self, targets: Sequence[Tensor]) -> None:
        for key in map(storage_key, targets if self._writes else ()):
            if key in self._writes:
                self._writes[key] += 1

    def stale_read(self, inputs: Sequence[Tensor]) -> Signal | None:
        """A signal if an input is a cached cast that is out of date or cut off from its weight's gradient.

        It blames the outermost autocast block, since the cache lives until that one closes.
        """
        for tensor in inputs if self._blocks else ():
            if (copy := self._copies.get(storage_key(tensor))) is not None:
                site = Site(None, None, *self._blocks[0].line)
                if self._writes[copy.weight] > copy.writes:
                    return Signal("stale-cache", site, {"cause": "old-values"}, "optimizer")
                if copy.lost_its_gradient and torch.is_grad_enabled():
                    return Signal("stale-cache", site, {"cause": "no-gradient"}, "optimizer")
        return None


def _own_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
