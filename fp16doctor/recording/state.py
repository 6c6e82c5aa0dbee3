"""Saves whatever a forward pass may change in a model, so that it can be put back."""

import operator
import weakref
from collections import deque
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.torch_support import private
from fp16doctor.torch_support.frames import is_our_hook
from fp16doctor.torch_support.quantised import is_quantised
from fp16doctor.torch_support.random_draws import GENERATORS, RandomState
from fp16doctor.torch_support.tensors import is_plain

# Hooks, children and the map's role are not a step's to change.
_TORCH_KEYS = frozenset(vars(nn.Module())) - {"training"} | {
    "_fp16doctor_role",
    "_fp16doctor_entry",
    "_fp16doctor_anchor",
    "_fp16doctor_factors",
    "_fp16doctor_observer",
}
# Copies of a larger tensor, such as a mask or a frozen weight, are shared between states while it is unchanged.
_FEWEST_SHARED_VALUES = 2**18
_latest_copies = WeakIdKeyDictionary()
# A longer container is a vocabulary or a dataset. It is put back, but its items are not looked into.
_MOST_ITEMS = 1024

# Most attributes are of these types, and hold nothing to put back.
_IMMUTABLE = frozenset({bool, int, float, str, tuple, type(None)})

_Container = list[Any] | dict[Any, Any] | set[Any] | deque[Any]


class ModelState:
    """A copy of a model's buffers, its attributes such as counters and caches, and the random generators.

    Parameters are left out, as copying them would double the model, apart from the `weights` that are named.
    """

    def __init__(self, model: nn.Module, weights: Iterable[Tensor] = ()) -> None:
        # A quantised layer's attributes are its weights, which it also moves about on its first call.
        modules = (module for module in model.modules() if not is_quantised(module))
        self._modules = [
            (module, attributes_of(module), dict(private.own_buffers(module).items())) for module in modules
        ]
        self._hook_count = self._count_hooks()
        self._values: IdentityDict[Tensor, Tensor] = IdentityDict()
        self._containers: IdentityDict[_Container, list[Any]] = IdentityDict()
        self._generators: list[Any] = []
        # Whether an attribute is part of an autograd graph, which an earlier call must have left there.
        self.holds_graph = False
        with private.without_modes():
            for weight in weights:
                self.keep(weight, weight)
            for _, attributes, buffers in self._modules:
                for value in (*attributes.values(), *buffers.values()):
                    if type(value) not in _IMMUTABLE:
                        self._look_into(vars(value) if is_helper(value) else value)
        self._random = RandomState(self._generators)

    def keep(self, tensor: Tensor, values: Tensor) -> None:
        """Have `restore` write a copy of `values` to `tensor`, unless it already has something to write there."""
        if tensor not in self._values:
            self._values[tensor] = _copy_of(tensor, values.detach())

    def restore(self) -> None:
        # A model may install hooks on its first call, and set a flag. Without the flag it would install them again.
        keeps_flags = self._count_hooks() > self._hook_count
        for module, attributes, buffers in self._modules:
            for added in vars(module).keys() - attributes.keys() - _TORCH_KEYS:
                if not (keeps_flags and vars(module)[added] is True):
                    del vars(module)[added]
            vars(module).update(attributes)
            # A ScriptModule's table has only the simplest of a dict's methods.
            table = private.own_buffers(module)
            for added in {name for name, _ in table.items()} - buffers.keys():
                del table[added]
            for name, buffer in buffers.items():
                table[name] = buffer
        for container, items in self._containers.items():
            _refill(container, items)
        with private.without_modes():
            for tensor, values in self._values.items():
                # Through `.data`, so that a graph that saved the tensor stays valid.
                if tensor.shape == values.shape and tensor.dtype == values.dtype and 0 not in tensor.stride():
                    tensor.data.copy_(values)
                else:
                    tensor.data = values.clone()
        self._random.restore()

    def has_changed_tensors(self) -> bool:
        """Whether a buffer has since been replaced, or any tensor that `restore` would put back has other values."""
        now = ((private.own_buffers(module).items(), buffers) for module, _, buffers in self._modules)
        if any(buffers.get(name) is not buffer for table, buffers in now for name, buffer in table):
            return True
        with private.without_modes():
            return not all(torch.equal(tensor, values) for tensor, values in self._values.items())

    def portable(self) -> tuple[Any, ...]:
        """A `__reduce__` value that pickles the buffers, generators and plain attributes, and no helper object."""
        modules = [
            (module, {key: one for key, one in attributes.items() if _is_plain_value(one)}, buffers)
            for module, attributes, buffers in self._modules
        ]
        held = IdentitySet(one for _, *tables in modules for table in tables for one in table.values())
        return _from_portable, (modules, [pair for pair in self._values.items() if pair[0] in held], self._random)

    def _count_hooks(self) -> int:
        """The forward hooks on the model that are not our own."""
        return sum(not is_our_hook(hook) for module, _, _ in self._modules for hook in private.forward_hooks(module))

    def _look_into(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self.holds_graph = self.holds_graph or value.grad_fn is not None
            if is_plain(value) and not (isinstance(value, nn.Parameter) or value.grad_fn or value.is_inference()):
                self.keep(value, value)
        elif isinstance(value, GENERATORS):
            self._generators.append(value)
        elif isinstance(value, (list, dict, set, deque)) and value not in self._containers:
            self._containers[value] = items = _items(value)
            for item in items if len(items) <= _MOST_ITEMS else ():
                self._look_into(item)


def _is_plain_value(value: Any) -> bool:
    return isinstance(value, (bool, int, float, str)) or (is_plain(value) and value.grad_fn is None)


def _from_portable(modules: list[Any], values: list[tuple[Tensor, Tensor]], random: RandomState) -> ModelState:
    state = ModelState(nn.Module())
    state._modules = [(module, attributes_of(module) | attributes, buffers) for module, attributes, buffers in modules]
    state._values, state._random = IdentityDict(values), random
    return state


def _copy_of(tensor: Tensor, values: Tensor) -> Tensor:
    if values.numel() < _FEWEST_SHARED_VALUES:
        return values.clone()
    reference = _latest_copies.get(tensor)
    copy: Tensor | None = reference and reference()
    if copy is None or (copy.dtype, copy.device) != (values.dtype, values.device) or not torch.equal(copy, values):
        copy = values.clone()
        _latest_copies[tensor] = weakref.ref(copy)
    return copy


def attributes_of(module: nn.Module) -> dict[str, object]:
    """The attributes that the module's own code has set."""
    return {key: value for key, value in vars(module).items() if key not in _TORCH_KEYS}


def is_helper(value: Any) -> bool:
    """Whether this is an ordinary object with attributes of its own, such as a schedule or a running mean."""
    is_known = isinstance(value, (Tensor, nn.Module, type, ModuleType, list, dict, *GENERATORS))
    return not is_known and isinstance(getattr(value, "__dict__", None), dict)


def _items(container: _Container) -> list[Any]:
    """The container's contents as a flat list. A dict's keys and values alternate."""
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _refill(container: _Container, items: list[Any]) -> None:
    now = _items(container)
    # Only if it changed, since a frozen dict refuses even to be given what it has.
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(items)
    else:
        container.extend(items)
