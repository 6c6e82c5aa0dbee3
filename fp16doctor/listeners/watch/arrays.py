"""Detects NumPy overflow in a float16 array that came from an FP16 tensor."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from fp16doctor.loop import events
from fp16doctor.loop.loop import Loop
from fp16doctor.records.profile import Signal, Site
from fp16doctor.torch_support import frames


class ArrayProbe:
    """Reports the first NumPy overflow that occurs while the latest float tensor converted to NumPy was FP16.

    That stands in for the dtype of the overflow, which NumPy's error callback does not give.
    """

    def __init__(self, loop: Loop) -> None:
        self.signals: list[Signal] = []
        self._is_half = False
        loop.on(events.ToNumpy, self._on_numpy)
        loop.hold(np.errstate(over="call", call=self._on_overflow))

    def _on_numpy(self, call: events.ToNumpy) -> Any:
        if next(frames.users_frames(), None) is not None and call.subject.is_floating_point():
            self._is_half = call.subject.dtype == torch.float16
        return call.proceed()

    def _on_overflow(self, *_: Any) -> None:
        outside = (
            one for one in frames.users_frames() if not Path(one.f_code.co_filename).is_relative_to(np.__path__[0])
        )
        if self._is_half and not self.signals and (frame := next(outside, None)) is not None:
            self.signals.append(Signal("array-overflow", Site(None, None, frame.f_code.co_filename, frame.f_lineno)))
