"""Records what each probed expression evaluates to in an FP16 run, and which lines run matrix products.

The source alone does not say which names hold FP16 tensors, or which calls are matrix products.
"""

import contextlib
import sys
import types
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fp16doctor.recording.ops import OpInfo, OpRecorder
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.observation import Kind, Line, Observation, Product, Seen
from fp16doctor.records.op_kinds import is_product
from fp16doctor.torch_support import frames, private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import HALF_DTYPES

Value = TypeVar("Value")

_KINDS: tuple[tuple[Any, Kind], ...] = (
    ((int, float), Kind.NUMBER),
    (torch.dtype, Kind.DTYPE),
    (torch.optim.Optimizer, Kind.OPTIMIZER),
    (torch.amp.GradScaler, Kind.SCALER),
)
# How many values of one expression are recorded. A loop over plain data may run it millions of times.
_MOST_VISITS = 500


class Observer(OpRecorder):
    """A dispatch mode that fills `observation`. Enter it to see the ops, and `listening` to hear from the probes."""

    def __init__(self) -> None:
        super().__init__(ModuleTracker(), equal_draws=False)
        self.observation = Observation()
        # The ops since the last probe. Operands are probed first, so these belong to the next expression that ends.
        self._ops: set[str] = set()
        self._visits: dict[int, int] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        _observers.append(self)
        try:
            yield
        finally:
            _observers.remove(self)

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        self._ops.add(info.name)
        if is_product(info.name) and private.running_node() is None and (user := next(frames.users_frames(), None)):
            is_half = any(getattr(one, "dtype", None) in HALF_DTYPES for one in args)
            self.observation.products.add(Product(_line_of(user), _is_in_a_layer(user), is_half))
        return op(*args, **kwargs)

    def note(self, number: int, value: object) -> None:
        """Record a value of the expression with this probe number, and the ops that ran since the last probe."""
        ops, self._ops = self._ops, set()
        self._visits[number] = visits = self._visits.get(number, 0) + 1
        if visits > _MOST_VISITS:
            return
        seen = self.observation.values.setdefault(number, Seen())
        with private.without_modes():
            kind = _described(value, seen)
        if visits == 1 or (kind is Kind.HALF and kind not in seen.kinds):
            seen.callers = _callers(sys._getframe(2))
        seen.kinds.add(kind)
        seen.ops |= ops
        seen.under_autocast |= any(map(torch.is_autocast_enabled, ("cpu", "cuda")))


_observers: list[Observer] = []


def probe(number: int, value: Value) -> Value:
    """Report `value` to the listening Observer, and return it. `survey` wraps each expression in a call of this."""
    if _observers and not torch.compiler.is_compiling():
        _observers[-1].note(number, value)
    return value


def _described(value: object, seen: Seen) -> Kind:
    """Write the value's details into `seen`, and give its kind."""
    seen.type_name = type(value).__name__
    if isinstance(value, Tensor):
        seen.is_zero_dim, is_half = value.ndim == 0, value.dtype in HALF_DTYPES
        seen.has_half_weights = is_half and value.is_leaf and value.requires_grad
        return Kind.HALF if is_half else Kind.FLOAT if value.is_floating_point() else Kind.TENSOR
    if isinstance(value, nn.Module):
        # A module that is still in its `__init__` may have no table of weights yet.
        with contextlib.suppress(AttributeError):
            seen.weights = tuple(name for name, _ in value.named_parameters(recurse=False))
            seen.has_half_weights = any(weight.dtype in HALF_DTYPES for weight in value.parameters())
            seen.is_leaf = next(value.children(), None) is None
            return Kind.LAYER if seen.is_leaf and _is_torchs(value.forward) else Kind.MODULE
    if isinstance(value, (types.FunctionType, types.MethodType)) and not _is_torchs(value):
        return Kind.FUNCTION
    seen.number = value if isinstance(value, (int, float)) else None
    return next((kind for cls, kind in _KINDS if isinstance(value, cls)), Kind.OTHER)


def _is_torchs(function: object) -> bool:
    """Whether a function is torch's own. Our patches of torch's functions count as that."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in ("torch", "fp16doctor")


def _line_of(frame: types.FrameType) -> Line:
    return Line(frame.f_code.co_filename, frame.f_lineno)


def _callers(frame: types.FrameType) -> tuple[Line, ...]:
    return tuple(map(_line_of, frames.users_frames(frame.f_back))) if frame.f_back else ()


def _is_in_a_layer(user: types.FrameType) -> bool:
    """Whether a module's call lies between the running op and the user's frame."""
    frame = sys._getframe(1)
    while frame is not user and frame.f_back is not None and frame.f_code.co_name != "_call_impl":
        frame = frame.f_back
    return frame is not user
