"""The cheap recorder: the extremes of every FP16 result, read back from the device once a step."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp16doctor.formats import HALF
from fp16doctor.recording.ops import OpInfo, OpRecorder, float_inputs
from fp16doctor.recording.provenance import TensorProvenance
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.facts import Extremes, Operand, OpFact, TensorId
from fp16doctor.records.profile import Site
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values, min_and_max


class PeakReadings(NamedTuple):
    """A fact for each FP16 op of the forward pass, and the largest finite FP16 value of the backward pass."""

    forward: list[OpFact]
    gradient_peak: float


class PeakRecorder(OpRecorder):
    """Keeps two numbers of each FP16 result on the device, until `read` fetches them all."""

    def __init__(self, tracker: ModuleTracker) -> None:
        super().__init__(tracker)
        self._provenance = TensorProvenance()
        self._forward_ops: list[tuple[Site, tuple[Operand, ...], TensorId]] = []
        self._extremes: dict[str, list[Tensor]] = {"forward": [], "backward": []}

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(op, info, args, kwargs)
        if self.recomputing:
            return result
        outputs = result if isinstance(result, (tuple, list)) else (result,)
        # Of a forward op's results, those after the first are for its own backward.
        for output in outputs if self.phase == "backward" else outputs[:1]:
            if has_values(output) and output.dtype == HALF.dtype:
                self._extremes[self.phase] += min_and_max(output)
                if self.phase == "forward":
                    operands = self._provenance.operands(float_inputs(args, kwargs))
                    self._forward_ops.append((self.site(info), operands, self._provenance.written(output)))
        return result

    def read(self) -> PeakReadings:
        """Fetch all the extremes from the device at once."""
        tensors = self._extremes["forward"] + self._extremes["backward"]
        numbers = iter(torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist() if tensors else [])
        forward = [
            OpFact(site, "forward", operands, output, True, Extremes(next(numbers), next(numbers)))
            for site, operands, output in self._forward_ops
        ]
        return PeakReadings(forward, max((abs(number) for number in numbers if math.isfinite(number)), default=0.0))
