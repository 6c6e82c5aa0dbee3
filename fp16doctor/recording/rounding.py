"""Repeats chosen FP16 roundings in an FP32 run, to see what each one does by itself."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from fp16doctor.formats import HALF
from fp16doctor.recording.ops import OpInfo, OpRecorder, first_output, float_inputs
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.facts import OUTPUT, TOTALS, OpKey, RoundedTensor
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values, narrow
from fp16doctor.torch_support.trees import map_tensors


class RoundingInjector(OpRecorder):
    """In an FP32 run, rounds the given tensors to FP16's grid and changes nothing else."""

    def __init__(self, tracker: ModuleTracker, roundings: set[RoundedTensor]) -> None:
        super().__init__(tracker)
        self._positions: dict[OpKey, set[int]] = defaultdict(set)
        for key, position in roundings:
            self._positions[key].add(position)
        self._ops = {key.site.op for key in self._positions}

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.name not in self._ops or (self.phase == "backward" and not self.recomputing):
            return op(*args, **kwargs)
        inputs = float_inputs(args, kwargs)
        positions = self._positions.get(OpKey(self.site(info), tuple(tensor.shape for tensor in inputs)), set())
        if TOTALS in positions:
            totals = op(*map_tensors(lambda tensor: narrow(tensor, HALF.dtype), args), **kwargs)
            return args[0].copy_(totals) if info.mutates else totals.to(args[0].dtype)
        # An in-place op must still write to the caller's tensor.
        chosen = {id(inputs[at]) for at in positions if at != OUTPUT and not (info.mutates and at == 0)}
        args, kwargs = map_tensors(lambda tensor: _rounded(tensor) if id(tensor) in chosen else tensor, (args, kwargs))
        result = op(*args, **kwargs)
        if OUTPUT in positions and has_values(output := first_output(result)):
            output.copy_(_rounded(output))
        return result


def _rounded(tensor: Tensor) -> Tensor:
    """Round to FP16's grid. A mask of `finfo(dtype).min` is left as it is, since it was finite in the FP16 run."""
    is_limit = tensor.abs() >= torch.finfo(tensor.dtype).max / 2
    return torch.where(is_limit, tensor, tensor.to(HALF.dtype).to(tensor.dtype))
