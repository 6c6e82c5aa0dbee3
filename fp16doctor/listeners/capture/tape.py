"""One captured step: the calls that led to its loss or its outputs, which can be made again in any precision.

A tape lies above autocast. It holds each outermost module call whole, and the torch calls between them one by one.
"""

import contextlib
import functools
import itertools
import types
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.analysis.thresholds import DISTINCT_SCALE
from fp16doctor.identity import IdentitySet
from fp16doctor.listeners.capture.templates import Template, tensors_within
from fp16doctor.loop.events import Block
from fp16doctor.recording.state import ModelState
from fp16doctor.torch_support.frames import Line
from fp16doctor.torch_support.random_draws import RandomState

_numbers = itertools.count()

# What a call gave: its n-th tensor, or that of an inner module's n-th call, or that of an attribute that it set.
Key = int | tuple[str, int, Any, int]
Results = dict[tuple["Call", Key], Tensor]


@dataclass(eq=False)
class Call:
    """A call to a module, a torch function or an `autograd.Function`. `inputs` are the calls that must come first."""

    function: Callable[..., Any]
    arguments: Template
    inputs: list["Call"]
    line: Line = (None, None)
    block: Block | None = None
    with_grad: bool = True
    # The random generators before the call, and for a module also its buffers and attributes.
    state: ModelState | RandomState | None = None
    # Which backward pass it came before.
    step: int = 0
    models: list[nn.Module] = field(default_factory=list)
    # The weights that took no gradient at the time.
    frozen: list[Tensor] = field(default_factory=list)
    # For a call that trains nothing: each weight with its dtype at the time. `Tape.settle` leaves those that differ.
    stored: list[tuple[Tensor, torch.dtype]] = field(default_factory=list)
    # The weights among its arguments, such as a temperature that the loss code learns.
    weights: list[Tensor] = field(default_factory=list)
    # The modules inside it whose outputs or attributes the script used, by their `id`.
    tapped: dict[int, nn.Module] = field(default_factory=dict)
    attributes: set[tuple[int, str]] = field(default_factory=set)
    # Why it cannot be made again.
    failure: str | None = None
    # The positions of its floating-point results, the dtype of the first, and whether that has more than a few values.
    floats: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    is_large: bool = False
    # Whether it is a model's call or computes with the result of one.
    follows_a_model: bool = False
    # Whether it came before its step's first autocast block or call of a model.
    is_early: bool = False
    # If it multiplies a scalar by a number, that number.
    factor: float = 1.0
    number: int = field(default_factory=lambda: next(_numbers))


class Constant:
    """A tensor that no taped call made, such as a batch. It is copied only once that is known to be needed."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._requires_grad, self._is_copy = tensor.detach(), tensor.requires_grad, False

    def keep(self) -> None:
        if not self._is_copy:
            self._tensor, self._is_copy = self._tensor.clone(), True

    def __call__(self) -> Tensor:
        return self._tensor.clone().requires_grad_(self._requires_grad)


class Tape:
    """The `last` call gives the loss, or a list of outputs. Only the calls that it depends on are kept."""

    def __init__(self, last: Call) -> None:
        self._is_settled = False
        found, waiting = {last}, [last]
        while waiting:
            new = set(waiting.pop().inputs) - found
            found |= new
            waiting += new
        self.calls = sorted(found, key=lambda call: call.number)
        for call in self.calls:
            if isinstance(call.function, Constant):
                call.function.keep()

    @property
    def models(self) -> list[nn.Module]:
        return list({id(model): model for call in self.calls for model in call.models}.values())

    @property
    def weights(self) -> list[Tensor]:
        """Those of its models, and then those that it uses by themselves, such as a soft prompt."""
        of_models = (weight for model in self.models for weight in model.parameters())
        return list(IdentitySet([*of_models, *(weight for call in self.calls for weight in call.weights)]))

    @property
    def reached_weights(self) -> list[Tensor]:
        """Those that it uses while gradients are on."""
        calls = [call for call in self.calls if call.with_grad]
        return [
            weight for call in calls for weight in (*call.weights, *(w for m in call.models for w in m.parameters()))
        ]

    def trainable_by_name(self) -> dict[str, Any]:
        return {str(index): weight for index, weight in enumerate(self.weights) if weight.requires_grad}

    @property
    def model_calls(self) -> int:
        return sum(bool(call.models) for call in self.calls)

    @property
    def lines(self) -> frozenset[Line]:
        """Two tapes with the same lines come from the same code."""
        return frozenset(call.line for call in self.calls)

    @property
    def failure(self) -> str | None:
        """Why it cannot be replayed."""
        return next((call.failure for call in self.calls if call.failure), None)

    @property
    def has_fp16_block(self) -> bool:
        return any(_is_fp16(call.block) for call in self.calls)

    def settle(self) -> None:
        """Call it once the script has stopped. A model that it has since cast is cast back for each of these calls."""
        for call in self.calls if not self._is_settled else ():
            call.stored = [(weight, dtype) for weight, dtype in call.stored if weight.dtype != dtype]
        self._is_settled = True

    def strip_hand_scale(self) -> float:
        """If the loss was multiplied by a loss scale of the script's own, leave that out. Gives the scale, or 1."""
        factors = [call for call in self.calls[-1].inputs if call.factor >= DISTINCT_SCALE]
        if len(self.calls[-1].inputs) != 1 or not factors:
            return 1.0
        factors[0].function = _first_argument
        return factors[0].factor

    def lines_outside_autocast(self) -> set[Line]:
        return {call.line for call in self.calls if not _is_fp16(call.block)}

    def replay(self, device: str, honours_blocks: bool) -> Any:
        """The last call's result. The caller has opened the precision, which is closed wherever the script's was."""
        results: Results = {}
        for call in self.calls:
            if call.state is not None:
                call.state.restore()
            with (
                _outside_autocast(device) if _is_outside(call, honours_blocks) else contextlib.nullcontext(),
                _as_stored(call) if self._is_settled and call.stored else contextlib.nullcontext(),
            ):
                _widen_buffers_in_fp32(call)
                result = _make(call, results)
        return result


def _is_fp16(block: Block | None) -> bool:
    """Our own blocks, whatever their dtype, stand for the region that a precision map governs."""
    return block is not None and (block.dtype == torch.float16 or block.is_ours)


def _is_outside(call: Call, honours_blocks: bool) -> bool:
    if honours_blocks:
        return not _is_fp16(call.block)
    # A block that is off around the model is the script's own AMP, with its flag unset. Any other is a guard.
    return call.block is not None and not call.block.calls_a_model and not _is_fp16(call.block)


def _outside_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    """The dtype marks a map's regions, so it is set to one that marks none. With FP16 weights there is no autocast."""
    is_open = torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) == torch.float32
    return torch.autocast(device, torch.bfloat16, enabled=False) if is_open else contextlib.nullcontext()


def _first_argument(value: Any, *_: Any) -> Any:
    return value


@contextlib.contextmanager
def _as_stored(call: Call) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for weight, dtype in call.stored:
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.to(dtype)
        yield


def _widen_buffers_in_fp32(call: Call) -> None:
    """An FP16 cache would round what the FP32 run stores in it. Only in that run does a copy come out as FP32."""
    if isinstance(call.function, nn.Module) and not call.with_grad:
        for buffer in (one for one in call.function.buffers() if one.dtype == torch.float16 and not one.is_inference()):
            if buffer.detach().reshape(-1)[:0].clone().dtype != buffer.dtype:
                buffer.data = buffer.data.float()


def _make(call: Call, results: Results) -> Any:
    args, kwargs = call.arguments(results)
    with _tapping(call, results), _without_gradients(call.frozen), torch.set_grad_enabled(call.with_grad):
        result = _caller_at(*call.line)(call.function, args, kwargs)
    for position, tensor in enumerate(tensors_within(result)):
        results[call, position] = tensor
    for owner, name in call.attributes:
        for position, tensor in enumerate(tensors_within(vars(call.tapped[owner]).get(name))):
            results[call, ("attribute", owner, name, position)] = tensor
    return result


@contextlib.contextmanager
def _tapping(call: Call, results: Results) -> Iterator[None]:
    """Collect what the script took from inside a model with a forward hook."""
    counts: Counter[int] = Counter()

    def collect(owner: int, module: nn.Module, args: Any, output: Any) -> None:
        for position, tensor in enumerate(tensors_within(output)):
            results[call, ("output", owner, counts[owner], position)] = tensor
        counts[owner] += 1

    with contextlib.ExitStack() as undo:
        for owner, module in call.tapped.items():
            undo.enter_context(module.register_forward_hook(functools.partial(collect, owner)))
        yield


@contextlib.contextmanager
def _without_gradients(weights: list[Tensor]) -> Iterator[None]:
    thawed = [weight for weight in weights if weight.requires_grad]
    try:
        for weight in thawed:
            weight.requires_grad_(False)
        yield
    finally:
        for weight in thawed:
            weight.requires_grad_(True)


@functools.cache
def _caller_at(file: str | None, line: int | None) -> Callable[..., Any]:
    """A function that makes a call from the script's own line, so that findings and tracebacks name that line."""
    caller = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731 (its code must be on one line)
    if file is None or line is None:
        return caller
    return types.FunctionType(caller.__code__.replace(co_filename=file, co_firstlineno=line, co_name="<captured>"), {})
