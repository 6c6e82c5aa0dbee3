"""Tracks which taped call produced each of the script's tensors, so that a replay can rebuild a call's arguments."""

import functools
import linecache
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.listeners.capture.tape import Call, Constant, Key
from fp16doctor.listeners.capture.templates import Template, fixed, template_of, tensors_within
from fp16doctor.torch_support import frames
from fp16doctor.torch_support.tensors import is_plain, storage_key

_SPELLS_A_DTYPE = re.compile(r"\btorch\.(float\d*|half|bfloat16|double)\b")
_LIMITS = ("min", "max", "eps", "tiny")


class Source(NamedTuple):
    """One result of a call. `inside` is the inner module that gave it, if it reached the script through a hook."""

    call: Call
    key: Key
    inside: nn.Module | None = None


class Sources:
    """Maps each live tensor to the call that produced it, and each storage to the call that last wrote to it.

    The keys are weak, so a call is freed once the script has dropped every tensor that depends on it.
    """

    def __init__(self) -> None:
        self.step = 0
        # The loss scale, if the script has asked its scaler for it in this step.
        self.scale_read: float | None = None
        # The latest call of each module with gradients, by its `id`.
        self.module_calls: dict[int, tuple[nn.Module, Call]] = {}
        # A weak set of the tensors that an optimizer holds. Not all are Parameters: a loop may optimise an image.
        self.optimised = WeakIdKeyDictionary()
        self._sources = WeakIdKeyDictionary()
        self._writes: WeakKeyDictionary[torch.UntypedStorage, Call] = WeakKeyDictionary()
        self._constants: WeakKeyDictionary[torch.UntypedStorage, WeakSet[Constant]] = WeakKeyDictionary()
        # The frame that last read a taped tensor's `.dtype`, by its `id` and code, with that dtype and its source.
        self._dtype_read: tuple[tuple[int, Any], torch.dtype, Source] | None = None

    def is_weight(self, value: Any) -> bool:
        return isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value in self.optimised)

    def made(self, tensor: Tensor, source: Source) -> None:
        if not self.is_weight(tensor):
            self._sources[tensor] = source

    def written(self, tensor: Tensor, call: Call) -> None:
        """Record an in-place write. It is keyed by storage, so that a write through a view counts for its base too."""
        if is_plain(tensor) and not self.is_weight(tensor):
            self._writes[storage_key(tensor)] = call

    def before_write(self, tensor: Tensor) -> None:
        """Copy each constant that shares this tensor's storage, before its values are overwritten."""
        for constant in self._constants.pop(storage_key(tensor), ()) if is_plain(tensor) else ():
            constant.keep()

    def forget(self, tensors: Iterable[Tensor]) -> None:
        """Drop the sources of tensors that are about to be overwritten by something that no tape can replay."""
        for tensor in tensors:
            self.before_write(tensor)
            self._sources.pop(tensor, None)

    def end_step(self) -> None:
        self.step += 1
        self.module_calls, self._dtype_read, self.scale_read = {}, None, None

    def is_computed(self, tensor: Tensor) -> bool:
        """Whether the tensor is computed rather than data: a taped call made it or wrote to it, or it has a graph."""
        source = self._current(tensor, self.step)
        is_taped = source is not None and not isinstance(source.call.function, Constant)
        return is_taped or tensor.grad_fn is not None or self._writer(tensor, self.step) is not None

    def maker(self, tensor: Tensor) -> Call | None:
        source: Source | None = self._sources.get(tensor)
        return None if source is None else source.call

    def follows_a_dtype(self, values: Iterable[Any]) -> bool:
        """Whether one of these is the dtype that was just read from a computed tensor."""
        return any(isinstance(value, torch.dtype) and self._dtype_source(value) is not None for value in values)

    def note_dtype_read(self, tensor: Tensor) -> None:
        """Remember a read of `tensor.dtype`, in case the same frame passes that dtype to a later call."""
        source, frame = self._current(tensor, self.step), next(frames.users_frames(), None)
        is_known = source is not None and frame is not None and not isinstance(source.call.function, Constant)
        self._dtype_read = ((id(frame), frame.f_code), tensor.dtype, source) if is_known and frame and source else None

    def template(self, arguments: Any, step: int) -> tuple[Template, list[Call]]:
        """A template that rebuilds the arguments of a call in `step`, and the calls whose results it needs."""
        inputs: list[Call] = []

        def result_of(source: Source) -> Template:
            inputs.append(source.call)
            if source.inside is not None:
                source.call.tapped[id(source.inside)] = source.inside
            return operator.itemgetter((source.call, source.key))

        def for_leaf(value: Any) -> Template:
            if isinstance(value, Tensor) and not self.is_weight(value):
                inputs.extend(filter(None, [self._writer(value, step)]))
                return result_of(self._current(value, step) or self._new_source(value, step))
            if self.scale_read and isinstance(value, float) and self.scale_read in (value, value and 1 / value):
                # This is the loss scale or its inverse, and a tape is replayed unscaled.
                return fixed(1.0)
            if (source := self._dtype_source(value)) is None:
                return fixed(value)
            return functools.partial(_of_dtype, result_of(source), _limit_named(value))

        return template_of(arguments, for_leaf), inputs

    def _current(self, tensor: Tensor, step: int) -> Source | None:
        """The tensor's source. None if an earlier step made it and it has no graph, since it then counts as data."""
        source: Source | None = self._sources.get(tensor)
        return source if source is not None and (source.call.step >= step or tensor.grad_fn is not None) else None

    def _writer(self, tensor: Tensor, step: int) -> Call | None:
        call = self._writes.get(storage_key(tensor)) if is_plain(tensor) else None
        return call if call is not None and (call.step >= step or tensor.grad_fn is not None) else None

    def _new_source(self, tensor: Tensor, step: int) -> Source:
        """Give a source to a tensor that no taped call returned: a module's attribute, or else a constant."""
        source = None if tensor.grad_fn is None else next(self._as_attribute(tensor), None)
        if source is None:
            constant = Constant(tensor)
            if is_plain(tensor):
                self._constants.setdefault(storage_key(tensor), WeakSet()).add(constant)
            is_undefined = (earlier := self.maker(tensor)) is not None and earlier.is_undefined
            source = Source(Call(constant, fixed(((), {})), [], step=step, is_undefined=is_undefined), 0)
            if tensor.grad_fn is not None:
                file, line = frames.calling_line()
                source.call.failure = f"{file}:{line} uses a tensor that neither a module nor a torch function returned"
        self._sources[tensor] = source
        return source

    def _as_attribute(self, tensor: Tensor) -> Iterator[Source]:
        """Find the tensor among the called modules' attributes, where `self.aux_loss = ...` would leave it."""
        for called, call in reversed(self.module_calls.values()):
            for module in called.modules():
                for name, value in vars(module).items():
                    for position, held in enumerate(tensors_within(value)):
                        if held is tensor:
                            call.attributes.add((id(module), name))
                            yield Source(call, ("attribute", id(module), name, position), module)

    def _dtype_source(self, value: Any) -> Source | None:
        """The source of the tensor from whose dtype `value` was derived, if any.

        In `y.to(x.dtype)` and `finfo(x.dtype).min`, the recorded value may be FP32's, and must follow `x` on replay.
        """
        if self._dtype_read is None or not (value is self._dtype_read[1] or _limit_named(value)):
            return None
        frame = next(frames.users_frames(), None)
        if frame is None or (id(frame), frame.f_code) != self._dtype_read[0]:
            return None
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
        return None if _SPELLS_A_DTYPE.search(line) and ".dtype" not in line else self._dtype_read[2]


def _of_dtype(tensor: Template, limit: str | None, results: Any) -> Any:
    """The tensor's dtype, or one of that dtype's limits."""
    dtype = tensor(results).dtype
    return dtype if limit is None else getattr(torch.finfo(dtype), limit)


def _limit_named(value: Any) -> str | None:
    return _fp32_limits().get(value) if isinstance(value, float) else None


@functools.cache
def _fp32_limits() -> dict[float, str]:
    return {getattr(torch.finfo(torch.float32), name): name for name in _LIMITS}
