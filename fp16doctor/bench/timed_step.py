"""Real training steps in one mode. Modes take turns on one model, so none pays for another's memory."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Iterator
from typing import Any

import torch

from fp16doctor.bench.device import synchronise
from fp16doctor.bench.memory import MemoryMeter
from fp16doctor.recording.state import ModelState
from fp16doctor.records.precision_map import PrecisionMap
from fp16doctor.records.scaling import ScalerSettings
from fp16doctor.replay.batches import fresh
from fp16doctor.replay.step_runner import StepRunner
from fp16doctor.runtime.scaler import Scaler
from fp16doctor.torch_support.full_precision import tf32_products
from fp16doctor.torch_support.trees import tensors_in

# Low enough not to overflow: a skipped step leaves out the optimizer, and would look fast.
_SCALE = 1.0
_LEARNING_RATE = 1e-5


class TimedStep:
    """A whole training step in one mode, optimizer and scaler included."""

    def __init__(self, runner: StepRunner, region: Any, optimizer: torch.optim.Optimizer, scaler: Scaler) -> None:
        self.finite = True
        self._runner, self._region, self._optimizer, self._scaler = runner, region, optimizer, scaler
        # A model may be spread over several cards.
        devices = {runner.device, *(weight.device for weight in runner.model.parameters())}
        self._cards = {device for device in devices if device.type == "cuda"}

    def run(self, batch: Any) -> float:
        """Take one step, and return its time in milliseconds."""
        batch = fresh(batch)
        self._wait_for_cards()
        started = time.perf_counter()
        self._optimizer.zero_grad()
        with self._region():
            loss = self._runner.loss(batch)
        self._scaler.scale(loss).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._wait_for_cards()
        elapsed = 1000 * (time.perf_counter() - started)
        self.finite = self.finite and bool(loss.isfinite())
        return elapsed

    def peak_bytes(self, batch: Any) -> int:
        """Take one step, and return its peak memory, on the fullest card. Call it once the optimizer's state exists."""
        if self._cards:
            for card in self._cards:
                torch.cuda.reset_peak_memory_stats(card)
            self.run(batch)
            return max(map(torch.cuda.max_memory_allocated, self._cards))
        model = self._runner.model
        held = tensors_in([*model.parameters(), *model.buffers(), self._optimizer.state_dict(), batch])
        self._optimizer.zero_grad()
        with MemoryMeter(held) as meter:
            self.run(batch)
        return int(meter.peak)

    def _wait_for_cards(self) -> None:
        for card in self._cards:
            synchronise(card)


class ModeSwitcher:
    """Sets one model up for each mode in turn. It restores the weights after each, since a failing mode leaves NaN."""

    def __init__(self, runner: StepRunner, given: PrecisionMap | None) -> None:
        self._runner, self._given = runner, given
        self._state = ModelState(runner.model)
        self._weights = [(weight, weight.detach().to("cpu", copy=True)) for weight in runner.weights.values()]

    @contextlib.contextmanager
    def turn(self, mode: str) -> Iterator[TimedStep]:
        runner, precision_map = self._runner, self._map_for(mode)
        with contextlib.ExitStack() as undo:
            undo.callback(self._restore)
            undo.enter_context(tf32_products(runner.device, mode == "tf32"))
            region, optimizer = undo.enter_context(runner.training(precision_map, _LEARNING_RATE))
            if mode == "bf16":
                region = functools.partial(torch.autocast, runner.device.type, torch.bfloat16)
            is_scaled = precision_map is not None and precision_map.scales_loss and mode not in ("fp32", "tf32")
            settings = ScalerSettings(init_scale=_SCALE)
            yield TimedStep(runner, region, optimizer, Scaler(settings, runner.device.type, is_scaled))

    def _map_for(self, mode: str) -> PrecisionMap | None:
        given = self._given or PrecisionMap()
        if mode in ("master", "memory-efficient"):
            return PrecisionMap(mode, modules=given.modules, rescale=given.rescale)
        if mode in ("fp32", "tf32") and any(weight.element_size() < 4 for weight in self._runner.model.parameters()):
            # Frozen 16-bit or quantised weights must be widened as they are used.
            return PrecisionMap(loss="fp32", modules={"": "fp32"})
        return {"autocast": PrecisionMap(), "map": dataclasses.replace(given, mode="autocast")}.get(mode)

    def _restore(self) -> None:
        self._runner.model.zero_grad()
        self._state.restore()
        for weight, values in self._weights:
            weight.data.copy_(values)
