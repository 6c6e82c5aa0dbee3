"""Follows the loss scale through whatever a loop computes from scaled losses and gradients.

Each such value carries a power of the scale. A gradient has 1, and so has its norm; the gradient over its norm has 0.
However it is written, a loop is right if the loss goes backward with 1, and the optimizer gets gradients with 0.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fp16doctor.analysis.thresholds import DISTINCT_SCALE
from fp16doctor.recording.ops import OpInfo
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support.tensors import has_values, is_plain, storage_key
from fp16doctor.torch_support.trees import tensors_in

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "var": 2.0, "sign": 0.0, "sgn": 0.0}
_PRODUCTS = ("mul", "mm", "bmm", "dot", "mv")
_SUMS = ("add", "sub", "stack", "cat")
_CLEARING = ("zero", "fill")
_THRESHOLDS = ("gt", "ge", "lt", "le")


class Scaled(NamedTuple):
    """The power of the scale that a tensor carries, and the line to blame if that is wrong."""

    power: float
    site: Site = Site()
    from_gradients: bool = False
    # Set for a sum of terms with different powers: that of the odd term, which was added at `site`.
    other_power: float | None = None


class ScaledValues:
    """Tracks the power of the loss scale in each tensor, and adds misuses to `signals`. `scale` is the latest scale."""

    def __init__(self) -> None:
        self.signals: list[Signal] = []
        self.scale = 1.0
        # A loop that has asked for the scale in this step may be allowing for it in Python, where we cannot see.
        self.user_knows_scale = False
        self._was_read = self._was_clipped = False
        # Reads of scaled gradients. Reported at the step's end, since the loop may yet divide them by the scale.
        self._reads: list[Site] = []
        self._values: WeakKeyDictionary[torch.UntypedStorage, Scaled] = WeakKeyDictionary()

    def of(self, tensor: Any) -> Scaled | None:
        return self._values.get(storage_key(tensor)) if self._values and is_plain(tensor) else None

    def power_of(self, tensor: Any) -> float:
        return known.power if (known := self.of(tensor)) is not None else 0.0

    def mark(self, tensor: Tensor | None, value: Scaled) -> None:
        if tensor is not None and has_values(tensor):
            self._values[storage_key(tensor)] = value

    def end_step(self) -> None:
        for site in () if self.user_knows_scale else self._reads:
            self._report("scaled-gradients", site, action="read")
        self.user_knows_scale = self._was_read = self._was_clipped = False
        self._reads = []

    def forget(self) -> None:
        """Drop every tensor's power. Called when tracing pauses, since untraced ops may change them."""
        self._values.clear()

    def printed(self, tensor: Tensor, site: Site) -> None:
        """Count printing a scaled gradient as a read. It runs no op that a dispatch mode could see."""
        if (known := self.of(tensor)) is not None and known.power and known.from_gradients:
            self._reads.append(site if known.site.op == "backward" else known.site)

    def clamped_in_a_hook(self, site: Site) -> None:
        if self.scale >= DISTINCT_SCALE and not self.user_knows_scale:
            self._report("scaled-gradients", site, action="clipped")

    def scaled(self, loss: Tensor, result: Tensor, site: Site) -> None:
        """Mark the `result` of `scaler.scale(loss)` with one more power than the loss."""
        known = self.of(loss) or Scaled(0.0)
        if self.scale != 1:
            other = None if known.other_power is None else known.other_power + 1
            self.mark(result, Scaled(known.power + 1, site if other is None else known.site, False, other))

    def accumulated(self, gradient: Tensor | None, before: Scaled | None, loss: Scaled) -> None:
        """Mark a gradient to which a backward pass from `loss` has added. `before` is its earlier mark."""
        value = loss._replace(from_gradients=True)
        if before is not None and before.other_power is not None:
            value = value._replace(site=before.site, other_power=before.other_power)
        elif before is not None and before.power != loss.power:
            odd = loss if before.power == 1 else before
            value = Scaled(1.0, odd.site, True, odd.power)
        self.mark(gradient, value)

    def unscaled(self, gradients: Iterable[Tensor], site: Site) -> None:
        """Check that gradients which the scaler is about to unscale have power 1, and mark them with 0."""
        # All are looked up first, since two gradients may be views of one buffer.
        for gradient, known in [(one, self.of(one)) for one in gradients if self.scale != 1]:
            if known is not None:
                power = known.power if known.other_power is None else known.other_power
                if power != 1 and self.scale >= DISTINCT_SCALE and not self._was_clipped:
                    self._report("wrongly-scaled", known.site, action="twice" if power < 1 else "never")
                self.mark(gradient, Scaled(0.0, site, True))

    def stepping(self, gradients: Iterable[Tensor], site: Site) -> None:
        """Report gradients that are still scaled when an update uses them outside `scaler.step`."""
        if any(self.power_of(gradient) > 0 for gradient in gradients):
            self._report("past-scaler", site)

    def touches(self, inputs: Sequence[Tensor]) -> bool:
        return any(self.of(tensor) is not None for tensor in inputs)

    def after_op(self, info: OpInfo, args: Any, result: Any, site: Site) -> None:
        """Propagate powers through an op that reads a tracked tensor. A `_foreach` op is followed item by item."""
        name, outputs = info.name.removeprefix("_foreach_"), args[0] if info.mutates else result
        if not info.name.startswith("_foreach_"):
            self._follow(name, info.mutates, args, outputs, site)
            return
        for index, output in enumerate(outputs):
            items = [one[index] if isinstance(one, (list, tuple)) else one for one in args]
            self._follow(name, info.mutates, items, output, site)

    def multiplies_by_scale(self, info: OpInfo, args: Any) -> bool:
        """Whether this is `loss * scaler.get_scale()`."""
        is_loss = self.user_knows_scale and info.name == "mul" and args[0].requires_grad and not args[0].dim()
        return is_loss and self._power_in(args[1]) == 1

    def _follow(self, name: str, mutates: bool, args: Sequence[Any], result: Any, site: Site) -> None:
        read = tensors_in(list(args[1:] if name == "copy" else args))
        known = [value for value in map(self.of, read) if value is not None]
        if name in _CLEARING or name.endswith("_like") or name.startswith("new_") or not known:
            if mutates and is_plain(args[0]):
                self._values.pop(storage_key(args[0]), None)
            return
        first = max(known, key=lambda value: (value.other_power is not None, abs(value.power)))
        is_gradient = first.from_gradients and first.site.op == "backward"
        if first.power and first.from_gradients:
            self._check_use(name, mutates, args, site if is_gradient else first.site, site)
            if mutates and self.power_of(args[0]) and _max_norm_of_running_clip() is not None:
                # Clipping multiplies by a plain ratio, whatever its threshold was computed from.
                return
        power = self._power_after(name, args, first.power)
        # A gradient keeps the line of its backward pass until it is read, or its power is changed.
        keeps_line = power == first.power and (mutates or not is_gradient)
        value = Scaled(
            power, first.site if keeps_line or first.other_power is not None else site.whole_line, first.from_gradients
        )
        if first.other_power is not None:
            value = value._replace(other_power=first.other_power + power - first.power)
        elif (
            name in _SUMS
            and len(terms := {self.power_of(one) for one in tensors_in(list(args)) if one.requires_grad}) > 1
        ):
            usual = 1.0 if 1.0 in terms and not first.from_gradients else 0.0
            value = Scaled(usual, site.whole_line, False, max(terms - {usual}, key=abs))
        elif name in ("add", "sub") and self._adds_unscaled_term(*args[:2]):
            value = Scaled(1.0, site.whole_line, True, 0.0)
        for tensor in tensors_in(result):
            self.mark(tensor, value)

    def _adds_unscaled_term(self, gradient: Any, term: Any) -> bool:
        """Whether an unscaled term is added to a scaled gradient, as by manual weight decay before `unscale_`."""
        known = self.of(gradient)
        if known is None or known.power != 1 or not known.from_gradients or self.user_knows_scale:
            return False
        return has_values(term) and term.dim() > 0 and self.of(term) is None and bool(term.any())

    def _check_use(self, name: str, mutates: bool, args: Sequence[Any], read_at: Site, site: Site) -> None:
        """Report an op that clips a scaled gradient, and note one that reads it or compares it with a number."""
        if (max_norm := _max_norm_of_running_clip()) is not None:
            allows_for_scale = math.isinf(max_norm) or (self.user_knows_scale and max_norm >= DISTINCT_SCALE)
            if not allows_for_scale:
                self._report("scaled-gradients", site.whole_line, action="clipped")
        elif mutates and self.power_of(args[0]) and self._is_clipping(name, args):
            self._report("scaled-gradients", site.whole_line, action="clipped")
        elif name == "_local_scalar_dense" or (name in _THRESHOLDS and not self.of(args[1]) and _number(args[1])):
            self._was_read = True
            self._reads.append(read_at)

    def _is_clipping(self, name: str, args: Sequence[Any]) -> bool:
        """Whether this in-place op clips by hand: a clamp, or a factor computed from the scaled gradients."""
        if name.startswith("clamp"):
            return not self.user_knows_scale
        by_its_size = name in ("mul", "div") and (
            self.power_of(args[1]) != 0 or (self._was_read and not self.user_knows_scale)
        )
        return by_its_size and not self._power_in(args[1])

    def _power_after(self, name: str, args: Sequence[Any], power: float) -> float:
        if name in _PRODUCTS or name == "div":
            first, second = (self.power_of(one) if self.of(one) else self._power_in(one) for one in args[:2])
            return first - second if name == "div" else first + second
        if name == "pow":
            return power * (_number(args[1]) or 1.0)
        return power * _POWERS.get(name, 1.0)

    def _power_in(self, value: Any) -> float:
        """The power of the scale in a plain number: ±1 or ±2, allowing for a factor such as a batch count, or 0."""
        number = None if isinstance(value, Tensor) and value.requires_grad else _number(value)
        for power in (2.0, -2.0, 1.0, -1.0) if number and math.isfinite(number) and self.scale > 1 else ():
            count = abs(number or 0.0) ** math.copysign(1, power) / self.scale ** abs(power)
            if round(count) >= 1 and math.isclose(count, round(count), rel_tol=1e-5) and count < self.scale:
                return power
        return 0.0

    def _report(self, kind: str, site: Site, **values: str) -> None:
        self._was_clipped |= values.get("action") == "clipped"
        self.signals.append(Signal(kind, site.whole_line, values | {"scale": self.scale}, "optimizer"))


def _number(value: Any) -> float | None:
    is_number = isinstance(value, (int, float)) or (has_values(value) and value.numel() == 1)
    return float(value.detach() if isinstance(value, Tensor) else value) if is_number else None


def _max_norm_of_running_clip() -> float | None:
    """The threshold of the innermost `clip_grad*` function on the stack: 1 if it has none, None outside any."""
    frame: FrameType | None = sys._getframe(1)
    is_clipping = False
    while frame is not None:
        if frame.f_code.co_name.startswith(("clip_grad", "_clip_grad")):
            if found := _number(frame.f_locals.get("max_norm", frame.f_locals.get("clip_value"))):
                return found
            is_clipping = True
        frame = frame.f_back
    return 1.0 if is_clipping else None
