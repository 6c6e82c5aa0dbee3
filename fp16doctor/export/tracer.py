"""Follows the exponent of every tensor through one FP32 call of a model, and measures the tensors."""

import contextlib
import math
from collections.abc import Container, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp16doctor.export.calls import around_modules, users_frame
from fp16doctor.export.op_rules import LARGEST_EPS, STANDS_FOR_INFINITY, Application, rule_for
from fp16doctor.export.trace import ZERO, Cause, Exponent, Magnitude, Trace, of_weight
from fp16doctor.export.weights import Weights
from fp16doctor.export.widened import Place, as_real, place_of
from fp16doctor.identity import IdentityDict
from fp16doctor.listeners.capture.templates import tensors_within
from fp16doctor.recording.ops import OpInfo, OpRecorder
from fp16doctor.recording.ranges import even_stride
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.profile import Site
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values, in_memory_order, is_plain, min_and_max, storage_key
from fp16doctor.torch_support.trees import tensors_in

_SAMPLE_SIZE = 1024
# An activation function written out by hand takes no more ops than this to reach its tanh.
_LONGEST_POLYNOMIAL = 8


class _Memory(NamedTuple):
    """What is known of a storage, and so of every view of it."""

    exponent: Exponent | None
    # The weight that it is, or is a plain copy of.
    weight: int | None = None
    # The powers and products that have just led to it.
    polynomial: tuple[Site, ...] = ()


class Tracer(OpRecorder):
    """A dispatch mode that fills `trace` with the equations and magnitudes of the ops run within `following`.

    Results at the `widened` places are in FP32 even in the halved model, so they are not measured.
    """

    def __init__(self, model: nn.Module, weights: Weights, widened: Container[Place]) -> None:
        super().__init__(ModuleTracker())
        self.trace, self._model, self._widened = Trace(), model, widened
        self._memory = WeakKeyDictionary({key: _Memory(of_weight(at), at) for key, at in weights.by_storage().items()})
        self._modules, self._time = [""], 0

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        with around_modules(self._model, self._enter, self._leave), _Escapes(self), self:
            yield

    def as_input(self, tensor: Tensor) -> Tensor:
        """Give an input the exponent zero. Even if it is all zeros here, it may not be in another batch."""
        if is_plain(tensor) and tensor.numel():
            self._memory[storage_key(tensor)] = _Memory(ZERO)
        return tensor

    def pin(self, value: Any, words: str) -> None:
        """Require that the tensors in `value` keep their true size."""
        cause = Cause(self._site(None, users_frame()), words, self._time)
        for tensor in tensors_in(value):
            self.trace.require_zero(self._known(tensor).exponent, cause)

    def wants(self, op: Op, info: OpInfo) -> bool:
        return not info.is_view or op is torch.ops.aten.view.dtype

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments = dict(zip(private.argument_names(op), args, strict=False)) | kwargs
        is_written = arguments.pop("out", None) is not None or op.overloadpacket.__name__.endswith("_")
        with private.without_modes():
            operands = IdentityDict((tensor, self._known(tensor)) for tensor in tensors_in(arguments))
        result = self.run(op, info, args, kwargs)
        frame, results = users_frame(), list(tensors_in(result))
        site, self._time = self._site(info.name, frame), self._time + 1
        step = Application(arguments, results, lambda one: operands[one].exponent, self.trace, site, self._time)
        with private.without_modes():
            made = self._results_of(step, operands, op.namespace == "aten" and all(map(is_plain, results)))
            for tensor, memory in zip(results, made, strict=False):
                self._store(step, tensor, memory, is_written)
            if results and made[0].weight is None and place_of(info.name, frame) not in self._widened:
                self._measure(as_real(results[0]), made[0].exponent, site)
        return result

    def _results_of(self, step: Application, operands: IdentityDict[Tensor, _Memory], is_usual: bool) -> list[_Memory]:
        """Apply the op's rule, and return what is then known of each result. Only an op that `is_usual` has a rule."""
        op, first = str(step.site.op), step.arguments.get(step.first)
        own = operands[first] if isinstance(first, Tensor) else _Memory(ZERO)
        if own.weight is not None and op in ("clone", "_to_copy") and has_values(step.results[0]):
            return [own]
        if own.weight is not None and (offset := _offset_in(step)):
            self.trace.reads.add((own.weight, offset))
            return [_Memory(own.exponent)]
        if not op.startswith("new_") and not op.endswith("_like"):
            self.trace.reads.update((one.weight, 0.0) for one in operands.values() if one.weight is not None)
        rule = rule_for(op) if is_usual else None
        exponents = [*(rule(step) if rule else []), *[ZERO] * len(step.results)]
        step.pin_the_rest()
        polynomial = self._polynomial(step.site, [site for one in operands.values() for site in one.polynomial])
        return [
            _Memory(exponent if tensor.is_floating_point() or tensor.is_complex() else ZERO, None, polynomial)
            for tensor, exponent in zip(step.results, exponents, strict=False)
        ]

    def _polynomial(self, site: Site, before: list[Site]) -> tuple[Site, ...]:
        """Extend the chain of powers and products that leads to this op. A tanh or sigmoid marks it squashed."""
        own = [one for one in before if one.module == site.module][-_LONGEST_POLYNOMIAL:]
        if site.op in ("tanh", "sigmoid"):
            self.trace.squashed.update(own)
        return (*own, site) if site.op in ("pow", "mul") or (own and site.op == "add") else ()

    def _store(self, step: Application, tensor: Tensor, memory: _Memory, is_written: bool) -> None:
        """Remember a result's exponent for its storage. `is_written` is for an in-place or `out=` op."""
        if not is_plain(tensor):
            return
        if "empty" in str(step.site.op):
            # Uninitialised memory would otherwise be measured along with the parts that are written later.
            tensor.zero_()
        if is_written:
            old, is_whole = self._known(tensor), tensor.nbytes == storage_key(tensor).nbytes()
            # A storage has one exponent, so a part that is written must fit the rest.
            if not is_whole or old.weight is not None:
                memory = old._replace(exponent=step.equal(old.exponent, memory.exponent))
            if not tensor.is_floating_point() and not tensor.is_complex():
                step.pin(next(iter(step.read("src")), None))
        self._memory[storage_key(tensor)] = memory
        if memory.exponent and memory.weight is None:
            self.trace.in_hand[self._modules[-1]].add(memory.exponent)

    def _measure(self, tensor: Tensor, exponent: Exponent | None, site: Site) -> None:
        if exponent is not None and has_values(tensor):
            self.trace.add_value((exponent, site), magnitude_of(tensor)._replace(time=self._time))

    def _known(self, tensor: Tensor) -> _Memory:
        """What is known of a tensor's storage.

        One that no traced op made has exponent zero, unless it is all zeros, as an empty cache is. That fits any
        exponent.
        """
        if not is_plain(tensor):
            return _Memory(ZERO)
        if (key := storage_key(tensor)) not in self._memory:
            with private.without_modes():
                is_zero = not torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(key).any()
            self._memory[key] = _Memory(None if is_zero and tensor.is_floating_point() else ZERO)
        return self._memory[key]

    def _site(self, op: str | None, frame: Any) -> Site:
        return Site(op, self._modules[-1], *(() if frame is None else (frame.f_code.co_filename, frame.f_lineno)))

    def _enter(self, name: str, arguments: Any) -> None:
        self._modules.append(name)
        self._hand_over(arguments)

    def _leave(self, name: str, result: Any) -> None:
        self._hand_over(result)
        if not name:
            self.pin(result, "the model returns it")
        self._modules.pop()

    def _hand_over(self, value: Any) -> None:
        """Note that these arguments or results are handled by both the running module and its caller."""
        memories = (self._memory.get(storage_key(tensor)) for tensor in tensors_within(value, 1) if is_plain(tensor))
        exponents = {memory.exponent for memory in memories if memory and memory.exponent}
        for module in self._modules[-2:]:
            self.trace.in_hand[module] |= exponents


class _Escapes(TorchFunctionMode):
    """Pins tensors that are converted to lists or arrays, which no ATen op shows."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__):
            self._tracer.pin(args[0], "it leaves PyTorch here")
        return function(*args, **(kwargs or {}))


def _offset_in(step: Application) -> float | None:
    """The c of `w + c`, unless that is an eps."""
    constant = step.arguments.get("other")
    if step.site.op != "add" or not isinstance(constant, (int, float)) or step.arguments.get("alpha", 1) != 1:
        return None
    return float(constant) if abs(constant) > LARGEST_EPS else None


def magnitude_of(tensor: Tensor) -> Magnitude:
    """Measure a tensor, leaving out infinities, NaN and the huge numbers that stand for infinity in masks."""
    low, high = torch.stack(min_and_max(tensor)).tolist()
    if not -STANDS_FOR_INFINITY < low <= high < STANDS_FOR_INFINITY:
        tensor = torch.where(tensor.float().abs() < STANDS_FOR_INFINITY, tensor, 0)
        low, high = torch.stack(min_and_max(tensor)).tolist()
    sample = in_memory_order(tensor).reshape(-1)[:: even_stride(tensor.numel(), _SAMPLE_SIZE)].float().abs()
    sample = sample[sample > 0]
    return Magnitude(max(high, 0.0), max(-low, 0.0), sample.median().item() if len(sample) else math.inf)
