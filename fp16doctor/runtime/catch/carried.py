"""State that a model carries from step to step outside its small buffers, such as a recurrent `self.hidden`.

A bad forward pass poisons it, and every later step would then fail as if the data held NaN.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.recording.state import attributes_of, is_helper
from fp16doctor.runtime.catch.statistics import MOST_VALUES, RunningStatistics
from fp16doctor.torch_support import private
from fp16doctor.torch_support.quantised import is_quantised
from fp16doctor.torch_support.tensors import has_values
from fp16doctor.torch_support.trees import map_tensors, tensors_in

# A longer container is a log or a dataset.
_MOST_ITEMS = 256


@dataclass(eq=False)
class _Place:
    """An attribute or a large buffer, and the tensors that it held at the start of the last two steps."""

    table: dict[str, Any]
    key: str
    # The latest first. They share the originals' memory, unless those are known to change in place.
    saved: list[list[Tensor]] = field(default_factory=list)
    # Each tensor's address and version, when it was last saved.
    marks: list[tuple[int, int]] = field(default_factory=list)
    changes_in_place: bool = False

    def save(self) -> None:
        live = _state_in(self.table.get(self.key))
        marks = list(map(_mark, live))
        if self.saved and marks == self.marks and not self.changes_in_place:
            return
        pairs = zip(self.marks, marks, strict=False)
        self.changes_in_place |= any(old[0] == new[0] and old[1] != new[1] for old, new in pairs)
        # A write through `.data` leaves no mark, so the first values of a small tensor are copied in any case.
        copies = self.changes_in_place or (not self.saved and sum(map(Tensor.numel, live)) <= MOST_VALUES)
        kept = [tensor.detach().clone() if copies else tensor.detach() for tensor in live]
        self.saved, self.marks = [kept, *self.saved[:1]], marks

    def restore(self) -> None:
        value = self.table.get(self.key)
        live = _state_in(value)
        # A list that has grown is a log, whose NaN is the truth.
        if isinstance(value, list) and any(len(saved) != len(live) for saved in self.saved[:1]):
            return
        mended = {}
        for at, tensor in enumerate(live):
            earlier = [saved[at] for saved in self.saved if len(saved) == len(live)]
            if self.marks[at : at + 1] != [_mark(tensor)]:
                # It has been written to, and with it whatever shares its memory.
                earlier = [one for one in earlier if one.data_ptr() != tensor.data_ptr()]
            if (good := replacement_for(tensor, earlier)) is not None:
                mended[id(tensor)] = good
        for tensor in live:
            good = mended.get(id(tensor))
            if good is not None and self.changes_in_place and (good.shape, good.dtype) == (tensor.shape, tensor.dtype):
                # Others may hold the same tensor.
                tensor.data.copy_(mended.pop(id(tensor)))
        if mended:
            self.table[self.key] = map_tensors(lambda tensor: mended.get(id(tensor), tensor), value)


class CarriedState:
    """Keeps the tensors in a model's attributes and large buffers. Only those that change in place are copied."""

    def __init__(self, model: nn.Module, statistics: RunningStatistics) -> None:
        self._model = model
        self._skipped = {(id(module), name) for module, name in statistics.places}
        self._places: dict[tuple[int, str], _Place] = {}
        self._saves = 0

    def save(self) -> None:
        """Note the state with which a step begins. This reads nothing from the device."""
        self._saves += 1
        # Looking through every module is slow, and state nearly always appears in the first steps.
        if self._saves.bit_count() == 1:
            self._find_places()
        if self._places:
            with torch.no_grad(), private.without_modes():
                for place in self._places.values():
                    place.save()

    def restore(self) -> None:
        """Put back each tensor that has become non-finite."""
        with torch.no_grad(), private.without_modes():
            self._find_places()
            for place in self._places.values():
                place.restore()

    def _find_places(self) -> None:
        found = ((table, key) for module in self._model.modules() for table, key in _candidates(module, self._skipped))
        self._places = {
            (id(table), key): self._places.get((id(table), key)) or _Place(table, key)
            for table, key in found
            if _state_in(table[key]) or (id(table), key) in self._places
        }


def replacement_for(tensor: Tensor, earlier: list[Tensor]) -> Tensor | None:
    """For a poisoned tensor: a copy of the first of its earlier values that is finite, or a fresh start if it is new.

    A fresh start is zeros in place of the non-finite values. None for a tensor that is sound, which one that held
    infinity before is taken to be, and a new mask of -inf too.
    """
    if tensor.isfinite().all():
        return None
    if (good := next((one for one in earlier if one.isfinite().all()), None)) is not None:
        return good.clone()
    is_poisoned = not earlier and tensor.dim() and not tensor.amax() < torch.inf
    return tensor.detach().nan_to_num(0.0, 0.0, 0.0) if is_poisoned else None


def _mark(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), private.version(tensor)


def _candidates(module: nn.Module, kept_elsewhere: set[tuple[int, str]]) -> Iterator[tuple[dict[str, Any], str]]:
    # Those of a quantised or sharded layer are its weights.
    if is_quantised(module) or len(private.weight_tables(module)) > 1 or isinstance(module, torch.jit.ScriptModule):
        return
    buffers = private.own_buffers(module)
    yield from ((buffers, key) for key in buffers if (id(module), key) not in kept_elsewhere)
    for key, value in attributes_of(module).items():
        if is_helper(value):
            yield from ((vars(value), inner) for inner in vars(value))
        else:
            yield vars(module), key


def _state_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple, dict)) and len(value) > _MOST_ITEMS:
        return []
    tensors = itertools.islice(tensors_in(value), _MOST_ITEMS)
    return [one for one in tensors if has_values(one) and not (isinstance(one, nn.Parameter) or one.is_inference())]
