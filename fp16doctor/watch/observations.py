"""What the watched steps showed, as signals."""

import dataclasses
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.analysis import loss_scale, underflow
from fp16doctor.analysis.non_finite import hidden_overflows, poisoned_buffer
from fp16doctor.analysis.peak_history import PeakHistory
from fp16doctor.analysis.repeats import FirstSightings, median_signals
from fp16doctor.analysis.thresholds import HOPELESS_SKIPS
from fp16doctor.formats import FP16
from fp16doctor.recording.buffers import non_finite_buffers
from fp16doctor.recording.ranges import RangeCollector
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.facts import GradientEdge
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.scaling import ScaleWindow
from fp16doctor.torch_support.trees import tensors_in
from fp16doctor.watch.probes.ops import ScriptTracer


class Observations:
    """Collects signals as the Loop reports each forward pass, backward pass and step."""

    def __init__(self, tracker: ModuleTracker) -> None:
        self.ranges = RangeCollector()
        self.returns_fp16: set[str] = set()
        self.asked_for_fp16 = False
        self.steps = 0
        # Taken at every step, and reported for the middling one.
        self.samples: list[Signal] = []
        self._tracker = tracker
        self._history = PeakHistory()
        self._faults = FirstSightings()
        self._scales: list[float] = []
        self._skipped: list[bool] = []
        self._step_failed = False
        # Faults of a forward pass whose loss was finite. The backward pass shows whether they matter.
        self._unconfirmed: list[Signal] = []
        self._backward_fault: Signal | None = None

    def add(self, *signals: Signal) -> None:
        self._faults.add(signals, self.steps)

    def on_output(self, name: str, module: nn.Module, output: Any) -> None:
        self.ranges.on_output(name, module, output)
        if any(tensor.dtype == torch.float16 for tensor in tensors_in(output)):
            self.returns_fp16.add(name)

    def after_forward(self, tracer: ScriptTracer, losses: list[Tensor], unfinished: bool = False) -> None:
        explained = [signal for signal in tracer.causes.take_signals("forward") if signal.kind != "non-finite"]
        if not unfinished and all(bool(loss.isfinite().all()) for loss in losses):
            self._unconfirmed += explained
            return
        origins = [origin for loss in losses if (origin := tracer.causes.origin_of(tracer.provenance.id_of(loss)))]
        # Once a bad step has reached the weights, every later one is non-finite for that reason alone.
        unexplained = [] if self._faults.signals else origins or ([] if unfinished else [Signal("non-finite")])
        statistics = [buffer for buffer in non_finite_buffers(self._tracker.names) if buffer.is_norm_statistic]
        self.add(*(explained or unexplained), *poisoned_buffer(statistics, ()))
        self._step_failed = True

    def after_backward(self, tracer: ScriptTracer, edges: list[GradientEdge], scaled: bool) -> None:
        signals = tracer.causes.take_signals("backward")
        faults, flushes = [one for one in signals if one.kind != "flushed"], underflow.flushes_among(signals)
        if faults and not self._step_failed:
            self._backward_fault = dataclasses.replace(faults[0], kind="non-finite", values={})
        if flushes and not scaled:
            self.samples.append(dataclasses.replace(flushes[0], kind="no-scaler"))
        elif flushes and not faults and not self._step_failed:
            self.samples += self._starved(flushes[0], edges)
        # Under a scaler, non-finite gradients may only mean that the scale is still too high.
        self.add(*hidden_overflows(self._unconfirmed, math.inf if faults and not scaled else 0.0))
        self.add(*(signal for signal in self._unconfirmed if faults and signal.kind != "overflow"))
        self._unconfirmed = []
        self._step_failed |= bool(faults)
        self.ranges.add_weight_gradients(self._tracker.names)

    def _starved(self, flush: Signal, edges: list[GradientEdge]) -> list[Signal]:
        """Under a scaler, a flush counts only if some module's weights are left with no gradient."""
        starved = underflow.starved_modules(edges, self._tracker.parameter_ids())
        room = min(underflow.room_to_scale_up(edges), FP16.largest / FP16.smallest_subnormal)
        values = {"share": flush.values["share"], "scale": self.ranges.scale, "room": room}
        return [Signal("starved", flush.site._replace(module=name), values, "backward") for name in starved[:1]]

    def end_step(self, tracer: ScriptTracer, scale: float | None) -> None:
        self._history.add(self.steps, tracer.causes.sizes.peaks)
        self.samples += tracer.averages
        tracer.forget_step()
        self.ranges.flush()
        if scale is not None:
            self._scales += [scale] if self._scales else [self.ranges.scale, scale]
            self._skipped.append(self._step_failed)
        elif self._step_failed and self._backward_fault is not None and not self._faults.signals:
            self.add(self._backward_fault)
        self._step_failed = False
        self.steps += 1

    def window(self) -> ScaleWindow | None:
        return loss_scale.window_from_histograms(self.ranges.ranges(), self.returns_fp16)

    def signals(self, saw_fp16: bool) -> list[Signal]:
        signals = self._faults.signals
        if len(self._skipped) >= HOPELESS_SKIPS and all(self._skipped[-HOPELESS_SKIPS:]) and not signals:
            signals += [self._backward_fault] if self._backward_fault else []
        # A gradient that flushes on one batch in many does no harm.
        counts = Counter(sample.kind for sample in self.samples)
        rare = {kind for kind in ("no-scaler", "starved") if 2 * counts[kind] < self.steps - sum(self._skipped)}
        signals += [signal for signal in median_signals(self.samples) if signal.kind not in rare]
        if self._skipped:
            signals.append(loss_scale.scale_history_signal(self._scales[0], self._scales[-1], self._skipped))
        if self.steps and not saw_fp16:
            signals.append(Signal("no-fp16", Site(module=""), {"asked": self.asked_for_fp16}))
        return signals + self._history.peaks() + self._history.growth()
