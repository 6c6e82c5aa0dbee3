"""The tracer for a live script. It also sees scaled gradients being used, and averages that stall."""

import sys
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from fp16doctor.analysis.non_finite import NonFiniteCauses
from fp16doctor.analysis.thresholds import SLOW_AVERAGE_RATE
from fp16doctor.recording.ops import OpInfo
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values, storage_key
from fp16doctor.torch_support.trees import tensors_in

# Asking whether a gradient is finite, or clearing it, means the same at any scale.
_SCALE_FREE = frozenset(
    {"isnan", "isinf", "isfinite", "eq", "ne", "abs", "zero", "_foreach_zero", "zeros_like", "fill"}
)
_CLAMPS = ("clamp", "_foreach_clamp")
_AVERAGING = frozenset({"lerp", "mul", "_foreach_lerp", "_foreach_mul"})


class ScriptTracer(ShadowFp32Mode):
    """Records a whole script, in which the optimizer, evaluation and data loading run between the steps."""

    def __init__(self, tracker: ModuleTracker) -> None:
        self.causes = NonFiniteCauses()
        super().__init__(tracker, self.causes, live=True)
        self.saw_fp16 = False
        # While set, ops pass unseen: the scaler's and the optimizer's own work.
        self.paused = False
        self.scaled_gradients: set[torch.UntypedStorage] = set()
        self.uses: dict[Site, str] = {}
        self.averages: list[Signal] = []

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.paused:
            return op(*args, **kwargs)
        inputs = [tensor for tensor in tensors_in(args) if has_values(tensor)]
        if self.phase == "forward" and any(storage_key(tensor) in self.scaled_gradients for tensor in inputs):
            self._note_use(info)
            return op(*args, **kwargs)
        has_fp16 = kwargs.get("dtype") == torch.float16 or any(tensor.dtype == torch.float16 for tensor in inputs)
        self.saw_fp16 = self.saw_fp16 or has_fp16
        if (
            has_fp16
            and info.mutates
            and info.name in _AVERAGING
            and not torch.is_grad_enabled()
            and self.phase == "forward"
        ):
            return self._run_average(op, info, args, kwargs, inputs[0])
        # Loading and preparing data is no part of a step, and evaluation has no effect on one.
        if self.phase == "forward" and not torch.is_grad_enabled() and self.tracker.current is None:
            return op(*args, **kwargs)
        return super().record(op, info, args, kwargs)

    def forget_step(self) -> None:
        self.causes.sizes.peaks, self.causes.singular_nodes = {}, set()
        self.node_sites, self.averages = {}, []

    def _note_use(self, info: OpInfo) -> None:
        site = self.site(info)._replace(op=None)
        if _inside_clipping() or (info.mutates and info.name.startswith(_CLAMPS)):
            self.uses[site] = "clipped"
        elif not info.mutates and info.name not in _SCALE_FREE:
            self.uses.setdefault(site, "read")

    def _run_average(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any], average: Tensor) -> Any:
        before = average.clone()
        result = op(*args, **kwargs)
        factors = [argument for argument in args if isinstance(argument, float)]
        # A decay just under 1, or a step just above 0.
        if factors and 0 < min(factors[0], 1 - factors[0]) < SLOW_AVERAGE_RATE and before.any():
            share = float((average == before)[before != 0].float().mean())
            self.averages.append(Signal("small-average", self.site(info), {"share": share}))
        return result


def _inside_clipping() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not frame.f_code.co_name.startswith(("clip_grad", "_clip_grad")):
        frame = frame.f_back
    return frame is not None
