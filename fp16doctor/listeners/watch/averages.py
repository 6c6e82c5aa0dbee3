"""Detects an FP16 running average or total that loses its updates to rounding, however the update is written."""

from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from fp16doctor.analysis.thresholds import FEW_VALUES
from fp16doctor.recording.ops import OpInfo
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values, storage_key, widen
from fp16doctor.torch_support.trees import map_tensors, tensors_in

_UPDATES = frozenset({"add", "sub", "lerp", "mul", "addcmul", "copy"})


class AverageProbe:
    """Repeats in FP32 each op that looks like the update of an FP16 average, to measure what rounding loses."""

    def __init__(self) -> None:
        # The FP16 storages that an update op has read.
        self._read: WeakSet[torch.UntypedStorage] = WeakSet()

    def lost_share(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> float | None:
        """Of the values in its first argument that this op should change, the share that FP16 leaves unchanged.

        Call it before each op that autograd does not record. Returns None if the op does not update an average.
        """
        name = info.name.removeprefix("_foreach_")
        if name not in _UPDATES or "out" in kwargs:
            return None
        # The first of a list stands for all.
        args = [one[:1] if isinstance(one, (list, tuple)) else one for one in args]
        if name != "copy":
            halves = (one for one in tensors_in(args) if has_values(one) and one.dtype == torch.float16)
            self._read |= set(map(storage_key, halves))
        average = next(tensors_in(args[0]), None)
        if average is None or not self._may_be_an_average(name, average, args):
            return None
        copies = map_tensors(lambda tensor: widen(tensor.detach()).clone(), args)
        result = op(*copies, **kwargs)
        exact: Tensor = next(tensors_in(copies[0] if info.mutates else result))
        if exact.shape != average.shape or not (moved := exact != average).any():
            return None
        is_lost = (
            name == "copy"
            or info.mutates
            or all(one.dtype == torch.float16 or not one.dim() for one in tensors_in(args))
        )
        return float((exact.half() == average)[moved].float().mean()) if is_lost else None

    def _may_be_an_average(self, name: str, average: Tensor, args: list[Any]) -> bool:
        if not has_values(average) or average.dtype != torch.float16 or average.numel() <= FEW_VALUES:
            return False
        # A copy from FP32 masters loses nothing, unless what is copied was computed from the FP16 values.
        if name == "copy":
            return storage_key(average) in self._read
        # Adding a number is a guard, such as an eps.
        return name not in ("add", "sub") or any(one.dim() for one in tensors_in(args[1:]))
