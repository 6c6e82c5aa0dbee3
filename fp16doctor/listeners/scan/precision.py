"""Sets the precision in which a scan lets a script run: its own, or that which `run` would give it."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import nn

from fp16doctor.listeners.amp.autocast import AddedAutocast, turn_bf16_blocks_to_fp16
from fp16doctor.listeners.amp.data_parallel import TrainersAutocast
from fp16doctor.listeners.amp.need import Need, OnlyWithoutFp16
from fp16doctor.listeners.amp.scaling import AddedScaling
from fp16doctor.listeners.amp.weights import WidenedWeights
from fp16doctor.listeners.run.runner import put_under
from fp16doctor.loop.loop import Loop
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.scaling import ScalerSettings
from fp16doctor.runtime import anchor, roles
from fp16doctor.runtime.scaler import Scaler


class LivePrecision:
    """Applies the map `given`, and adds autocast and loss scaling, with the same code as `fp16doctor run`.

    `amp` is that command's flag. None adds AMP only if the script has no FP16 of its own.
    """

    def __init__(
        self, loop: Loop, given: PrecisionMap | None, amp: bool | None, refuse: Callable[[str], NoReturn]
    ) -> None:
        self.given = given
        self._widened: WidenedWeights | None = None
        self.trainers_autocast = TrainersAutocast(loop)
        need: Need | None = Need(loop) if amp else None
        if amp is None and (given is None or given.mode == "autocast"):
            need = OnlyWithoutFp16(loop)
            self._widened = WidenedWeights(loop, need)
        self._need, self._precision = need, None if given is None else put_under(loop, given, None, need, refuse)
        if given is None and isinstance(need, OnlyWithoutFp16):
            turn_bf16_blocks_to_fp16(loop, need)
            AddedAutocast(loop, self.region, need)
            scaler = Scaler(ScalerSettings(), "cpu")
            AddedScaling(loop, scaler, lambda: need.is_added and not need.has_scaler, refuse)

    @property
    def has_added_amp(self) -> bool:
        return self._need is not None and self._need.is_added

    @property
    def has_widened(self) -> bool:
        return self._widened is not None and self._widened.has_acted

    def region(self, device: str) -> contextlib.AbstractContextManager[Any]:
        """A context equivalent to the script's FP16 blocks: plain autocast, or the map's own region."""
        return torch.autocast(device, torch.float16) if self._precision is None else self._precision.block_on(device)

    def lift(self, models: Iterable[nn.Module]) -> None:
        """Take the map off these models, so that a replay can put it on and off by itself."""
        if self._precision is not None:
            for module in (module for model in models for module in model.modules()):
                roles.release(module)
                vars(module).pop(anchor.KEY, None)
