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

# Names a tensor that a call produced: its position among the call's results, or
# ("output", id of an inner module, which call of it, position), or ("attribute", id of a module, name, position).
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
    # The number of its step. A step ends with a backward pass.
    step: int = 0
    models: list[nn.Module] = field(default_factory=list)
    # The weights that took no gradient at the time.
    frozen: list[Tensor] = field(default_factory=list)
    # For a call that trains nothing: each weight with its dtype at the time. `Tape.settle` keeps those cast since.
    stored: list[tuple[Tensor, torch.dtype]] = field(default_factory=list)
    # The weights among its arguments, such as a temperature that the loss code learns.
    weights: list[Tensor] = field(default_factory=list)
    # The modules inside it whose outputs or attributes the script used, by their `id`.
    tapped: dict[int, nn.Module] = field(default_factory=dict)
    attributes: set[tuple[int, str]] = field(default_factory=set)
    # Why it cannot be replayed.
    failure: str | None = None
    # The keys of its floating-point results, the dtype of the first, and whether that has more than a few values.
    floats: tuple[Key, ...] = ()
    dtype: torch.dtype | None = None
    is_large: bool = False
    # Whether it is a model's call or computes with the result of one.
    follows_a_model: bool = False
    # Whether a NaN or infinity that FP16 made could reach its results. None passes through a label or a mask.
    may_carry_a_fault: bool = False
    # Whether its results hold a NaN or infinity that any precision would give, such as the mean of nothing.
    is_undefined: bool = False
    # Whether it came before its step's first autocast block or call of a model.
    is_early: bool = False
    # If it multiplies a scalar by a number, that number.
    factor: float = 1.0
    # Orders the calls by when they were made.
    number: int = field(default_factory=lambda: next(_numbers))


class Constant:
    """A tensor that no taped call made, such as a batch. Calling it returns a fresh copy."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._requires_grad, self._is_copy = tensor.detach(), tensor.requires_grad, False

    def keep(self) -> None:
        """Copy the values, so that later writes do not reach them. Deferred, since most constants join no tape."""
        if not self._is_copy:
            self._tensor, self._is_copy = self._tensor.clone(), True

    def __call__(self) -> Tensor:
        return self._tensor.clone().requires_grad_(self._requires_grad)


class Tape:
    """The calls that `last` depends on, in the order they were made. `last` gives the loss, or a list of outputs."""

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
        """Its models' weights, and then any others that it uses, such as a soft prompt."""
        of_models = (weight for model in self.models for weight in model.parameters())
        return list(IdentitySet([*of_models, *(weight for call in self.calls for weight in call.weights)]))

    @property
    def reached_weights(self) -> list[Tensor]:
        """The weights that it uses with gradients enabled."""
        calls = [call for call in self.calls if call.with_grad]
        return [
            weight for call in calls for weight in (*call.weights, *(w for m in call.models for w in m.parameters()))
        ]

    def trainable_by_name(self) -> dict[str, Any]:
        """The trainable weights, each under its position in `weights`, since not all have a name."""
        return {str(index): weight for index, weight in enumerate(self.weights) if weight.requires_grad}

    @property
    def model_calls(self) -> int:
        return sum(bool(call.models) for call in self.calls)

    @property
    def lines(self) -> frozenset[Line]:
        """The source lines of its calls. Two tapes with the same lines count as the same piece of code."""
        return frozenset(call.line for call in self.calls)

    @property
    def failure(self) -> str | None:
        """Why it cannot be replayed."""
        return next((call.failure for call in self.calls if call.failure), None)

    @property
    def has_fp16_block(self) -> bool:
        return any(_is_fp16(call.block) for call in self.calls)

    def settle(self) -> None:
        """Find the weights that were cast after their call was taped, so that replays use the earlier dtype.

        Call it once the script has stopped.
        """
        for call in self.calls if not self._is_settled else ():
            call.stored = [(weight, dtype) for weight, dtype in call.stored if weight.dtype != dtype]
        self._is_settled = True

    def strip_hand_scale(self) -> float:
        """Remove a manual loss scale, as in `(loss * 1024).backward()`, from the tape. Returns the scale, or 1."""
        factors = [call for call in self.calls[-1].inputs if call.factor >= DISTINCT_SCALE]
        if len(self.calls[-1].inputs) != 1 or not factors:
            return 1.0
        factors[0].function = _first_argument
        return factors[0].factor

    def lines_outside_autocast(self) -> set[Line]:
        return {call.line for call in self.calls if not _is_fp16(call.block)}

    def replay(self, device: str, honours_blocks: bool) -> Any:
        """Make the calls again, in the precision that the caller has set up, and return the last one's result.

        With `honours_blocks`, autocast is switched off wherever the script had no FP16 block open. Without it,
        autocast is switched off only in the script's guards: non-FP16 blocks in which no model was called.
        """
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
    """Whether this is an FP16 block. Ours count whatever their dtype, since they mark a precision map's region."""
    return block is not None and (block.dtype == torch.float16 or block.is_ours)


def _is_outside(call: Call, honours_blocks: bool) -> bool:
    if honours_blocks:
        return not _is_fp16(call.block)
    # A disabled block around a model call is the script's own AMP, switched off. Any other is a guard.
    return call.block is not None and not call.block.calls_a_model and not _is_fp16(call.block)


def _outside_autocast(device: str) -> contextlib.AbstractContextManager[Any]:
    """Switch autocast off, if it is on or a map's FP32 region is open.

    A map marks its regions by autocast's dtype, so that is set to bfloat16, which marks none.
    """
    is_open = torch.is_autocast_enabled(device) or torch.get_autocast_dtype(device) == torch.float32
    return torch.autocast(device, torch.bfloat16, enabled=False) if is_open else contextlib.nullcontext()


def _first_argument(value: Any, *_: Any) -> Any:
    return value


@contextlib.contextmanager
def _as_stored(call: Call) -> Iterator[None]:
    """Give the call's weights, for the duration, the dtypes that they had when it was taped."""
    with contextlib.ExitStack() as undo:
        for weight, dtype in call.stored:
            undo.callback(setattr, weight, "data", weight.data)
            weight.data = weight.data.to(dtype)
        yield


def _widen_buffers_in_fp32(call: Call) -> None:
    """In the FP32 run, widen a module's FP16 buffers, since an FP16 cache would round what is stored in it."""
    if isinstance(call.function, nn.Module) and not call.with_grad:
        for buffer in (one for one in call.function.buffers() if one.dtype == torch.float16 and not one.is_inference()):
            # Only under the FP32 run's dispatch mode does a clone change its dtype.
            if buffer.detach().reshape(-1)[:0].clone().dtype != buffer.dtype:
                buffer.data = buffer.data.float()


def _make(call: Call, results: Results) -> Any:
    """Replay one call, and add the tensors that it produces to `results`."""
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
    """Collect into `results` the outputs of inner modules that the script took with forward hooks."""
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
