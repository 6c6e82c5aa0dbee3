"""The cheap recorder: the extremes of every FP16 result, read back once a step."""

import math
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from fp16doctor.recording.ops import PRODUCTS, OpInfo, OpRecorder, extremes, has_values, storage_key
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.profile import Site
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.trees import tensors_in

# A mask pushes values one way only; real activations this large have a positive side too.
_ONE_SIDED = 16.0


class Peak(NamedTuple):
    value: float
    # The largest among the FP16 results that the op read.
    inherited: float


def peak_without_masks(op: str | None, low: float, high: float) -> float:
    # `baddbmm` is how attention adds its mask inside the product.
    may_hold_mask = op not in PRODUCTS or op == "baddbmm"
    if may_hold_mask and (low == -math.inf or -low > _ONE_SIDED * high) and low < -1000:
        return max(high, 0.0)
    return max(-low, high)


def keep_largest(peaks: dict[Site, Peak], site: Site, peak: Peak) -> None:
    if math.isfinite(peak.value) and (site not in peaks or peak.value > peaks[site].value):
        peaks[site] = peak


class PeakRecorder(OpRecorder):
    def __init__(self, tracker: ModuleTracker) -> None:
        super().__init__(tracker)
        self._forward: list[tuple[Site, list[int]]] = []
        self._extremes: dict[str, list[Tensor]] = {"forward": [], "backward": []}
        self._producer: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(op, info, args, kwargs)
        if self.recomputing:
            return result
        outputs = result if isinstance(result, (tuple, list)) else (result,)
        # Of a forward op's results, those after the first are for its own backward.
        for output in outputs if self.phase == "backward" else outputs[:1]:
            if has_values(output) and output.dtype == torch.float16:
                self._extremes[self.phase] += extremes(output)
                if self.phase == "forward":
                    self._note_forward(info, args, output)
        return result

    def _note_forward(self, info: OpInfo, args: Any, output: Tensor) -> None:
        halves = (storage_key(each) for each in tensors_in(args) if each.dtype == torch.float16 and has_values(each))
        self._forward.append((self.site(info), [self._producer[key] for key in halves if key in self._producer]))
        self._producer[storage_key(output)] = len(self._forward) - 1

    def read(self) -> "Readings":
        counted = len(self._extremes["forward"])
        tensors = self._extremes["forward"] + self._extremes["backward"]
        numbers = torch.stack([each.to(tensors[0].device) for each in tensors]).tolist() if tensors else []
        peaks: dict[Site, Peak] = {}
        values: list[float] = []
        noise: set[int] = set()
        finite = True
        for (site, inputs), low, high in zip(self._forward, numbers[0:counted:2], numbers[1:counted:2], strict=True):
            peak = Peak(peak_without_masks(site.op, low, high), max((values[at] for at in inputs), default=0.0))
            finite = finite and math.isfinite(peak.value)
            if site.op == "bernoulli" or (site.op == "div" and noise.intersection(inputs)):
                noise.add(len(values))
            # Dropout only rescales, so its peak belongs to the op before it.
            is_dropout = site.op == "native_dropout" or bool(noise.intersection(inputs))
            values.append(peak.inherited if is_dropout else peak.value)
            if not is_dropout:
                keep_largest(peaks, site, peak)
        gradient_peak = max((abs(number) for number in numbers[counted:] if math.isfinite(number)), default=0.0)
        return Readings(peaks, finite, gradient_peak)


class Readings(NamedTuple):
    peaks: dict[Site, Peak]
    # Apart from masks of -inf.
    forward_finite: bool
    gradient_peak: float
