"""Keeps a moving average of FP16 weights from stalling.

An EMA starts as a clone or a deep copy of the weights, so it is FP16 too, and an update of one part in 10,000 is
rounded away. While a half-weight mode is in force, such a copy is a `WeightCopy`. It holds FP16 values like any other
tensor, but arithmetic on it is done in FP32, and the digits that FP16 drops are kept for the next update.
An average that began otherwise, as one from a checkpoint does, is known when it first meets a weight in arithmetic.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.loop import points
from fp16doctor.torch_support import private
from fp16doctor.torch_support.tensors import is_plain, restore_fp32, storage_key
from fp16doctor.torch_support.trees import map_tensors, tensors_in

_OPERATIONS = ("add", "sub", "rsub", "mul", "div", "truediv", "lerp", "addcmul", "copy")
_OUT_OF_PLACE = frozenset(form.format(op) for op in _OPERATIONS for form in ("{}", "__{}__", "__r{}__", "_foreach_{}"))
_IN_PLACE = frozenset(form.format(op) for op in _OPERATIONS for form in ("{}_", "__i{}__", "_foreach_{}_"))
# These give the same values again. `__get__` is how `.data` arrives.
_SAME_VALUES = frozenset({"detach", "__get__", "clone", "to", "cpu", "cuda", "half", "contiguous", "pin_memory"})
# Two weights that agree in this many values are taken to be equal.
_SAMPLE = 16

# By storage, which a tensor shares with its `.data`: the FP32 values of which a copy holds the rounding.
_unrounded: weakref.WeakKeyDictionary[torch.UntypedStorage, Tensor] = weakref.WeakKeyDictionary()


class WeightCopy(Tensor):
    """A copy of an FP16 weight, or a result of arithmetic on one. It is saved as a plain tensor."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        with private.without_subclasses():
            if torch.compiler.is_compiling():
                return func(*args, **kwargs)
            if (name in _IN_PLACE or name in _OUT_OF_PLACE) and _is_averaging(args, kwargs):
                return _in_fp32(func, args, kwargs, name in _IN_PLACE)
            result = func(*args, **kwargs)
            is_same = name in _SAME_VALUES and (name != "__get__" or func.__self__.__name__ == "data")
            if is_same and type(result) is Tensor and isinstance(args[0], cls):
                # `nn.Parameter` needs `detach` to keep the class, whatever the dtype.
                return result.as_subclass(cls) if result.dtype == args[0].dtype else result
            return result

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self.detach().clone()
        is_parameter = isinstance(self, nn.Parameter)
        return nn.Parameter(copy, self.requires_grad) if is_parameter else copy.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(_plain(self))


class CopiedWeights:
    """Until `close()`, each clone of these FP16 weights is a `WeightCopy`, as is any of them that is such a clone."""

    def __init__(self, weights: list[Tensor]) -> None:
        self._weights = [weight for weight in weights if is_plain(weight)]
        self._storages = weakref.WeakSet(map(storage_key, self._weights))
        self._teachers = _frozen_twins(self._weights)
        for weight in self._teachers:
            private.set_parameter_class(weight, WeightCopy)
        _open.add(self)
        _noticing_copies.__enter__()

    def holds(self, tensor: Tensor) -> bool:
        """Whether this is one of the weights, or shares its memory with one."""
        # Moving the model gives its weights new memory.
        if self._weights and storage_key(self._weights[-1]) not in self._storages:
            self._storages = weakref.WeakSet(map(storage_key, self._weights))
        return storage_key(tensor) in self._storages

    def close(self) -> None:
        """Stop noticing copies, and make the teacher's weights plain again."""
        if self in _open:
            _open.remove(self)
            _noticing_copies.__exit__()
            for weight in self._teachers:
                private.set_parameter_class(weight, nn.Parameter)


def _copy(original: Callable[..., Tensor], tensor: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
    copy = original(tensor, *args, **kwargs)
    if torch.compiler.is_compiling() or type(copy) is not Tensor or copy.dtype != torch.float16:
        return copy
    if is_plain(tensor) and _is_weight(tensor):
        copy.__class__ = WeightCopy
    return copy


def _arithmetic(in_place: bool, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """Do for plain FP16 tensors, from when they first meet a weight, what a `WeightCopy` does for itself."""
    if torch.compiler.is_compiling() or not args:
        return original(*args, **kwargs)
    is_list = isinstance(args[0], (list, tuple))
    is_half = any(map(_is_plain_half, args[0])) if is_list else _is_plain_half(args[0])
    # In a forward pass, a product with a weight is an activation.
    if is_half and (in_place or torch.get_autocast_dtype("cpu") != torch.float16):
        with private.without_subclasses():
            if _continues_an_average(args, kwargs, in_place) and _is_averaging(args, kwargs):
                # A list of several dtypes gives plain results, so its tensors are noted here.
                for tensor in filter(_is_plain_half, args[0] if is_list and not in_place else ()):
                    if not _is_weight(tensor) and storage_key(tensor) not in _unrounded:
                        _unrounded[storage_key(tensor)] = tensor.detach().float()
                return _in_fp32(original, args, kwargs, in_place)
    return original(*args, **kwargs)


def _continues_an_average(args: Any, kwargs: dict[str, Any], in_place: bool) -> bool:
    """Whether an op reads a weight, or works on a tensor that has done so before, and broadcasts nothing."""
    subjects = list(filter(is_plain, tensors_in(args[0])))
    others = list(filter(is_plain, tensors_in((args[1:], kwargs))))
    if isinstance(args[0], Tensor) and any(one.dim() and one.shape != args[0].shape for one in others):
        return False
    is_known = any(storage_key(one) in _unrounded for one in subjects)
    return is_known or any(map(_is_weight, others if in_place else subjects + others))


def _is_plain_half(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.dtype == torch.float16 and is_plain(value)


def _is_weight(tensor: Tensor) -> bool:
    return any(weights.holds(tensor) for weights in _open)


@contextlib.contextmanager
def _copies_noticed() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for point in (points.TENSOR_CLONE, points.TENSOR_DEEPCOPY):
            undo.enter_context(point.around(_copy))
        for point in points.AVERAGING:
            undo.enter_context(point.around(functools.partial(_arithmetic, point.name in _IN_PLACE)))
        yield


_noticing_copies = points.shared(_copies_noticed)
_open: weakref.WeakSet[CopiedWeights] = weakref.WeakSet()


def _widened(tensor: Tensor) -> Tensor:
    """In FP32, with whatever digits earlier arithmetic has left for an FP16 tensor. Any other tensor is as it was."""
    if tensor.dtype != torch.float16:
        return tensor
    with private.without_subclasses():
        return restore_fp32(tensor.detach(), _unrounded.get(storage_key(tensor)))


def _frozen_twins(weights: list[Tensor]) -> list[Tensor]:
    """The frozen weights of a momentum encoder or a teacher inside the model, as in MoCo and BYOL.

    Each starts equal to a trainable weight. Other frozen weights are left alone, as every op on them would be slowed.
    """
    plain = [weight for weight in weights if type(weight) is nn.Parameter]
    shapes = {one.shape for one in plain if one.requires_grad} & {one.shape for one in plain if not one.requires_grad}
    samples = {one: (one.shape, *one.detach().flatten()[:_SAMPLE].tolist()) for one in plain if one.shape in shapes}
    trained = {sample for weight, sample in samples.items() if weight.requires_grad}
    return [weight for weight, sample in samples.items() if not weight.requires_grad and sample in trained]


def _is_averaging(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether autograd has no part in this op, and every tensor in it is dense and real."""
    tensors = list(tensors_in((args, kwargs)))
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return "out" not in kwargs and not is_recorded and all(is_plain(one) and not one.is_complex() for one in tensors)


def _in_fp32(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], in_place: bool) -> Any:
    wide_args, wide_kwargs = map_tensors(_widened, (args, kwargs))
    result = func(*wide_args, **wide_kwargs)
    if result is NotImplemented:
        return result
    if in_place:
        for target, values in zip(tensors_in(args[0]), tensors_in(wide_args[0]), strict=True):
            if target is not values:
                _unrounded[storage_key(target.copy_(values))] = values
        return args[0] if result is not None else None
    # As in torch, a 0-dim tensor does not widen the result.
    if any(one.dim() and one.is_floating_point() and one.dtype != torch.float16 for one in tensors_in((args, kwargs))):
        return result
    return map_tensors(_rounded, result)


def _rounded(values: Tensor) -> Tensor:
    copy = values.half()
    _unrounded[storage_key(copy)] = values
    return copy.as_subclass(WeightCopy)


def _plain(copy: WeightCopy) -> Tensor:
    with private.without_subclasses():
        values, requires_grad = copy.detach(), copy.requires_grad
    return (
        nn.Parameter(values, requires_grad) if isinstance(copy, nn.Parameter) else values.requires_grad_(requires_grad)
    )
