"""Keeps a step's latest calls into a model, and whether each returned finite values."""

import functools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.errors import errors_to
from fp16doctor.records.facts import Extremes
from fp16doctor.runtime import roles
from fp16doctor.runtime.catch.handed_back import HandedBack, Results, results_of
from fp16doctor.runtime.catch.replay import Call, Retainer
from fp16doctor.runtime.parallel import is_distributed
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import has_values, min_and_max
from fp16doctor.torch_support.trees import map_tensors, tensors_in
from fp16doctor.torch_support.wrappers import is_wrapper

# Each holds a batch, on a card that may be nearly full. A fault in an earlier call is placed when it comes again.
_MOST_CALLS = 8
# A loss and the logits come first. The rest are often one hidden state a layer.
_MOST_OUTPUTS = 2


@dataclass
class LoggedCall:
    """A call, and the smallest and largest value of its first outputs. Those stay on the device until asked for."""

    call: Call
    ends: list[Tensor] = field(default_factory=list)
    results: Results = field(default_factory=list)

    def extremes(self) -> list[Extremes]:
        """Read the outputs' smallest and largest values from the device."""
        return [Extremes(float(low), float(high)) for low, high in zip(self.ends[::2], self.ends[1::2], strict=True)]


class CallLog:
    """Hooks the outermost modules that the loop calls. `on_call` is told before each such call."""

    def __init__(self, model: nn.Module, on_call: Callable[[], None], on_error: Callable[[Exception], None]) -> None:
        self.calls: deque[LoggedCall] = deque(maxlen=_MOST_CALLS)
        # The last call under `no_grad`. It is usually evaluation, but may be a teacher's or a generator's.
        self._without_grad: LoggedCall | None = None
        # The DistributedDataParallel that the model turned out to be inside.
        self.ddp: Any = None
        self._on_call, self._on_error = on_call, on_error
        self._removers: list[Callable[[], None]] = []
        self._level, self._was_called = [model], False
        self._compiled_call: tuple[Any, ...] | None = None
        # From a cure until the end of the next step, by module.
        self._handed_back: dict[int, HandedBack] = {}
        self._is_just_cured = False
        # DataParallel calls its replicas on several threads at once.
        self._running = threading.local()
        self._hook_level()

    def latest(self) -> list[LoggedCall]:
        """The logged calls of this step, beginning with the last one under `no_grad`."""
        return [*filter(None, [self._without_grad]), *self.calls]

    def clear(self) -> None:
        self.calls.clear()
        self._without_grad = None

    def any_failed(self) -> bool:
        """Whether an output held NaN or +inf. A model may return -inf on purpose, as the log of an action mask."""
        return any(not extremes.high < math.inf for logged in self.calls for extremes in logged.extremes())

    def collect_compiled(self) -> None:
        """Log the call that compiled code has left for us, if there is one."""
        if self._compiled_call is not None:
            module, args, kwargs = self._compiled_call
            with private.without_modes():
                self.calls.append(LoggedCall(Call(module, _detached(args), _detached(kwargs), None, None)))
            self._compiled_call, self._was_called = None, True

    def mend_what_comes_back(self) -> None:
        """Call this after a cure. The next step may be handed this one's results, which are poisoned, as arguments."""
        results = [result for logged in self.calls for result in logged.results]
        first_calls = {id(logged.call.module): logged.call for logged in reversed(self.calls)}
        self._handed_back = {key: HandedBack((one.args, one.kwargs), results) for key, one in first_calls.items()}
        self._is_just_cured = True

    def end_step(self) -> None:
        """Forget the step's calls. If none was seen, hook the next level of modules too."""
        self._handed_back, self._is_just_cured = self._handed_back if self._is_just_cured else {}, False
        is_called = self._was_called or self._without_grad is not None
        self.clear()
        if not is_called and self._level:
            # The loop calls something further in, such as `self.net` from a `training_step`.
            self._level = [child for module in self._level for child in module.children()]
            self._hook_level()

    def remove(self) -> None:
        """Take the hooks off, and drop all that was logged."""
        for remove in self._removers:
            remove()
        self.clear()
        self._compiled_call = self.ddp = None
        # These refer to our owner, and the cycle would keep the model alive until the next garbage collection.
        self._on_call, self._on_error = lambda: None, lambda _: None

    def _before(self, module: nn.Module, _replica: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            if torch.is_grad_enabled():
                # A growing list would recompile on every call.
                self._compiled_call = (module, args, kwargs)
            return
        self._running.call = None
        if private.running_node() is not None or private.is_transforming() or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return
        # Ranks must replay the same calls, and one of them may evaluate alone.
        if not torch.is_grad_enabled() and (is_distributed() or torch.is_inference_mode_enabled()):
            return
        with errors_to(self._on_error):
            self._log(module, args, kwargs)

    def _log(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with private.without_modes():
            first = next(tensors_in((args, kwargs)), None)
            card = first.device.index if first is not None and first.device.type == "cuda" else None
            generator = torch.default_generator if card is None else torch.cuda.default_generators[card]
            if (handed_back := self._handed_back.get(id(module))) is not None:
                handed_back.mend((args, kwargs))
            args, kwargs = _detached((args, kwargs))
        self._running.call = LoggedCall(
            Call(module, args, kwargs, generator, generator.get_state(), torch.is_grad_enabled())
        )
        if torch.is_grad_enabled():
            self._on_call()
            self._was_called, self.ddp = True, self.ddp or private.running_ddp()
            self.calls.append(self._running.call)
        else:
            self._without_grad = self._running.call

    def _after(self, _module: nn.Module, _args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and (logged := getattr(self._running, "call", None)) is not None:
            self._running.call = None
            with errors_to(self._on_error), private.without_modes():
                logged.ends = [end for tensor in judged_outputs(output) for end in min_and_max(tensor.detach())]
                logged.results = results_of(output)

    def _hook_level(self) -> None:
        self._level = [called for module in self._level for called in _callables(module)]
        for module in self._level:
            before = Retainer(functools.partial(self._before, module))
            self._removers.append(roles.observe(module, before, Retainer(self._after)))


def judged_outputs(output: Any) -> list[Tensor]:
    """The outputs whose values decide whether a call has failed: the first few, preferring those with gradients."""
    tensors = [tensor for tensor in tensors_in(output) if has_values(tensor)]
    return ([tensor for tensor in tensors if tensor.requires_grad] or tensors)[:_MOST_OUTPUTS]


def _detached(arguments: Any) -> Any:
    """Copy the containers, which the call may empty, and detach the tensors, so that they keep no graph alive."""
    return map_tensors(lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), arguments)


def _callables(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, torch.jit.ScriptModule):
        # It takes no hooks.
        return
    if not is_wrapper(module) and (type(module).forward is not nn.Module.forward or "forward" in vars(module)):
        yield module
    else:
        for child in module.children():
            yield from _callables(child)
