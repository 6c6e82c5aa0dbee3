"""The tensors that a checkpoint stores, and the factors that are folded into them."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fp16doctor.identity import IdentityDict, IdentitySet
from fp16doctor.recording.ops import OpInfo, OpRecorder
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.torch_support import private
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values, is_plain, storage_key, widen
from fp16doctor.torch_support.trees import map_tensors


class Weights:
    """The floating-point parameters and buffers in a model's state dict, numbered. Tied ones share a number.

    Any other buffer is made anew when the model is loaded, so it can take no factor.
    """

    def __init__(self, model: nn.Module) -> None:
        own = IdentitySet[Tensor]([*model.parameters(), *model.buffers()])
        unsaved = {
            f"{name}.{key}".removeprefix(".")
            for name, module in model.named_modules()
            for key in getattr(module, "_keys_to_ignore_on_save", None) or ()
        }
        groups = defaultdict[Any, dict[str, Tensor]](dict)
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor in own and has_values(tensor) and name not in unsaved:
                groups[storage_key(tensor)][name] = tensor
        # For each number, its tensors by name.
        self.tied = list(groups.values())
        self.numbers = {name: number for number, group in enumerate(self.tied) for name in group}

    def __len__(self) -> int:
        return len(self.tied)

    def by_storage(self) -> dict[Any, int]:
        """Each weight's number, by its storage. The result keeps those storages alive, so do not hold on to it."""
        return {storage_key(tensor): number for number, group in enumerate(self.tied) for tensor in group.values()}


@dataclass(frozen=True)
class Fold:
    """An exponent for each weight, which is multiplied by 2 to that power.

    A weight with an offset c is stored as w and used as c + w, so it is that sum which is multiplied.
    """

    weights: Weights
    exponents: tuple[int, ...]
    offsets: dict[int, float] = field(default_factory=dict)
    # The new value of each eps that is changed in the model's config, by the mark that it has in the traced model.
    epsilons: dict[float, float] = field(default_factory=dict)

    def applied(self, number: int | None, values: Tensor) -> Tensor:
        """The folded values of a weight, or of a view of it. They are in at least FP32 if the fold changes them."""
        if number is None or not self.exponents[number]:
            return values
        factor, offset = 2.0 ** self.exponents[number], self.offsets.get(number)
        return (widen(values) + offset).mul_(factor).sub_(offset) if offset else widen(values) * factor

    def halving(self) -> Callable[[Tensor], Tensor]:
        """A function that folds and halves any of the model's tensors. Tied ones still share their memory."""
        places = IdentityDict(
            (tensor, (number, tensor.storage_offset(), tensor.shape, tensor.stride()))
            for number, group in enumerate(self.weights.tied)
            for tensor in group.values()
        )
        made: dict[Any, Tensor] = {}

        def halved(tensor: Tensor) -> Tensor:
            if (place := places.get(tensor)) is None:
                return tensor.data.half()
            if place not in made:
                made[place] = self.applied(place[0], tensor.data).half()
            return made[place]

        return halved


class FoldedReads(OpRecorder):
    """A dispatch mode that folds each weight and eps as an op reads it, to try a fold with no copy of the model.

    A plain copy of a weight is also folded only as it is read, since an FP32 run writes its widened copies back.
    """

    def __init__(self, fold: Fold) -> None:
        super().__init__(ModuleTracker())
        self._fold, self._numbers = fold, fold.weights.by_storage()
        self._copies: WeakKeyDictionary[Any, int] = WeakKeyDictionary()

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.name in ("clone", "_to_copy") and (number := self._number_of(args[0])) is not None:
            self._copies[storage_key(copy := self.run(op, info, args, kwargs))] = number
            return copy
        written = int(op.overloadpacket.__name__.endswith("_"))
        with private.without_modes():
            if written and is_plain(args[0]) and (key := storage_key(args[0])) in self._copies:
                whole = args[0].new_empty(0).set_(key)
                whole.copy_(self._fold.applied(self._copies.pop(key), whole))
            folded = map_tensors(lambda one: self._fold.applied(self._number_of(one), one), (args[written:], kwargs))
        operands = [self._fold.epsilons.get(one, one) if isinstance(one, float) else one for one in folded[0]]
        return self.run(op, info, (*args[:written], *operands), folded[1])

    def _number_of(self, tensor: Tensor) -> int | None:
        return self._numbers.get(key := storage_key(tensor), self._copies.get(key)) if is_plain(tensor) else None


def floating(model: nn.Module) -> list[Tensor]:
    """The tensors that `model.half()` converts."""
    return [tensor for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()]


@contextlib.contextmanager
def replaced(model: nn.Module, change: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace the data of each floating-point parameter and buffer with `change(tensor)`, and restore it on exit."""
    with contextlib.ExitStack() as undo:
        for tensor in floating(model):
            undo.callback(setattr, tensor, "data", tensor.data)
            tensor.grad, tensor.data = None, change(tensor)
        yield


def stand_ins(model: nn.Module) -> Callable[[Tensor], Tensor]:
    """A function that gives a cheap FP16 stand-in for any of the model's tensors.

    All weight matrices on a device are views of one buffer, so only their shapes and dtypes are right.
    """
    largest: dict[torch.device, Tensor] = {}
    for tensor in sorted(model.parameters(), key=Tensor.numel):
        largest[tensor.device] = tensor
    shared = {device: tensor.data.to(torch.float16, copy=True).flatten() for device, tensor in largest.items()}

    def stand_in(tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) and tensor.dim() > 1:
            return shared[tensor.device][: tensor.numel()].view(tensor.shape)
        return tensor.data.to(torch.float16, copy=True)

    return stand_in
