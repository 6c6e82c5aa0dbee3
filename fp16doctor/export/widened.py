"""Finds the values that a halved model's own code keeps in FP32, and which therefore need no bound.

An FP32 run cannot show them, since there `x.float()` is no op at all. So the model is run once in FP16, for its dtypes.
"""

from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from fp16doctor.export.calls import users_frame
from fp16doctor.recording.ops import OpInfo, OpRecorder, first_output
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.op_kinds import CASTS
from fp16doctor.torch_support.private import Op
from fp16doctor.torch_support.tensors import has_values, is_plain, storage_key

# An op, and the instruction of the model's code that led to it. One line may have the same op in both precisions.
Place = tuple[str, CodeType | None, int]


def place_of(op: str, frame: FrameType | None) -> Place:
    return (op, None, 0) if frame is None else (op, frame.f_code, frame.f_lasti)


def as_real(value: Any) -> Any:
    """A complex tensor as a view of its real and imaginary parts, since either may be cast to FP16 by itself."""
    return torch.view_as_real(value) if is_plain(value) and value.is_complex() and not value.is_conj() else value


class WidenedPlaces(OpRecorder):
    """A dispatch mode that notes, in an FP16 run, which ops give results wider than FP16."""

    def __init__(self) -> None:
        super().__init__(ModuleTracker())
        self._wide: set[Place] = set()
        self._narrow: set[Place] = set()
        self._makers: WeakKeyDictionary[Any, Place] = WeakKeyDictionary()

    @property
    def places(self) -> set[Place]:
        """The places whose result was always wider than FP16, and was never cast straight down to it."""
        return self._wide - self._narrow

    def record(self, op: Op, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        result = self.run(op, info, args, kwargs)
        if has_values(output := as_real(first_output(result))):
            place, is_narrow = place_of(info.name, users_frame()), output.dtype == torch.float16
            (self._narrow if is_narrow else self._wide).add(place)
            source = args[info.name == "copy"] if info.name in CASTS else output
            if is_narrow and source is not output and has_values(source) and storage_key(source) in self._makers:
                self._narrow.add(self._makers[storage_key(source)])
            self._makers[storage_key(output)] = place
        return result
