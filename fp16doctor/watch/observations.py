"""What the watched steps showed, as signals."""

import dataclasses
import math
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.analysis.peak_history import PeakHistory
from fp16doctor.analysis.thresholds import STARVED_PEAK
from fp16doctor.execution.half_storage import median_signals
from fp16doctor.execution.scale_window import estimate
from fp16doctor.execution.tracing import poisoned_buffers
from fp16doctor.formats import FP16, power_of_two_below
from fp16doctor.recording.ops import has_values
from fp16doctor.recording.ranges import RangeCollector
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.scaling import ScaleWindow
from fp16doctor.torch_support.trees import tensors_in
from fp16doctor.watch.probes.ops import ScriptTracer

# A stock scaler that is still backing off after this many steps has passed a scale of 1.
_HOPELESS_SKIPS = 17
# Too few to tell a habit from an accident.
_FEWEST_LATE_STEPS = 8


class Observations:
    def __init__(self, tracker: ModuleTracker) -> None:
        self.ranges = RangeCollector()
        self.returns_fp16: set[str] = set()
        self.asked_for_fp16 = False
        self.steps = 0
        # Taken at every step, and reported for the middling one.
        self.samples: list[Signal] = []
        self._tracker = tracker
        self._history = PeakHistory()
        self._signals: dict[tuple[str, Site], Signal] = {}
        self._scales: list[float] = []
        self._skipped: list[bool] = []
        self._step_failed = False
        self._hidden: list[Signal] = []
        self._backward_birth: Signal | None = None

    def add(self, signal: Signal) -> None:
        key = (signal.kind, signal.site)
        old = self._signals.setdefault(key, dataclasses.replace(signal, step=self.steps))
        if signal.values.get("peak", 0) > old.values.get("peak", 0):
            self._signals[key] = dataclasses.replace(signal, step=old.step)

    def on_output(self, name: str, module: nn.Module, output: Any) -> None:
        self.ranges.on_output(name, module, output)
        if any(each.dtype == torch.float16 for each in tensors_in(output)):
            self.returns_fp16.add(name)

    def after_forward(self, tracer: ScriptTracer, losses: list[Tensor], unfinished: bool = False) -> None:
        signals, tracer.signals = [each for each in tracer.signals if each.phase == "forward"], []
        origins = [origin for loss in losses if (origin := tracer.origin_of(loss))]
        if not unfinished and all(bool(loss.isfinite().all()) for loss in losses):
            self._hidden += [each for each in signals if each.kind != "non-finite"]
            return
        explained = [each for each in signals if each.kind != "non-finite"]
        # Once a bad step has reached the weights, every later one is non-finite for that reason alone.
        unexplained = [] if self._signals else origins or ([] if unfinished else [Signal("non-finite")])
        for signal in explained or unexplained:
            self.add(signal)
        for signal in poisoned_buffers(self._tracker.names):
            self.add(signal)
        self._step_failed = True

    def after_backward(self, tracer: ScriptTracer, scaled: bool) -> None:
        signals, tracer.signals = [each for each in tracer.signals if each.phase == "backward"], []
        births = [each for each in signals if each.kind != "flushed"]
        if births and not self._step_failed:
            self._backward_birth = dataclasses.replace(births[0], kind="non-finite", values={})
        flushes = [each for each in signals if each.kind == "flushed"]
        if flushes and not scaled:
            self.samples.append(dataclasses.replace(flushes[0], kind="no-scaler"))
        elif flushes and not births and not self._step_failed:
            self.samples += self._starved(flushes[0])
        for signal in self._hidden:
            values = {"peak": signal.values.get("peak"), "error": math.inf if births and not scaled else 0.0}
            if signal.kind == "overflow":
                self.add(Signal("hidden-overflow", signal.site, values))
            elif births:
                self.add(signal)
        self._hidden = []
        self._step_failed |= bool(births)
        self.ranges.add_weight_gradients(self._tracker.names)

    def _starved(self, flush: Signal) -> list[Signal]:
        """Under a scaler, a flush counts only if some module's weights are left with no gradient."""
        peaks = {}
        for module, name in self._tracker.names.items():
            gradients = [each.grad for each in module.parameters(recurse=False) if each.grad is not None]
            if gradients and name in self.returns_fp16 and all(map(has_values, gradients)):
                peaks[name] = max(float(each.abs().max()) for each in gradients)
        starved = [name for name, peak in peaks.items() if peak < STARVED_PEAK]
        if not starved:
            return []
        room = FP16.largest / max(*peaks.values(), FP16.smallest_subnormal)
        values = {"share": flush.values["share"], "scale": self.ranges.scale, "room": room}
        return [Signal("starved", flush.site._replace(module=starved[0]), values, "backward")]

    def end_step(self, tracer: ScriptTracer, scale: float | None) -> None:
        self._history.add(self.steps, tracer.peaks)
        self.samples += tracer.averages
        tracer.forget_step()
        self.ranges.flush()
        if scale is not None:
            self._scales += [scale] if self._scales else [self.ranges.scale, scale]
            self._skipped.append(self._step_failed)
        elif self._step_failed and self._backward_birth is not None and not self._signals:
            self.add(self._backward_birth)
        self._step_failed = False
        self.steps += 1

    def window(self) -> ScaleWindow | None:
        ranges = self.ranges.ranges()
        halves = [kinds for name, kinds in ranges.items() if name in self.returns_fp16]
        peak = max(
            (each.max or 0.0 for kinds in halves for kind, each in kinds.items() if kind != "activation"), default=0.0
        )
        if not peak:
            return None
        highest = power_of_two_below(FP16.largest / peak)
        return ScaleWindow(min(estimate(ranges, self.returns_fp16), highest), highest)

    def signals(self, saw_fp16: bool) -> list[Signal]:
        signals = list(self._signals.values())
        if len(self._skipped) >= _HOPELESS_SKIPS and all(self._skipped[-_HOPELESS_SKIPS:]) and not signals:
            signals += [self._backward_birth] if self._backward_birth else []
        # A gradient that flushes on one batch in many does no harm.
        counts = Counter(each.kind for each in self.samples)
        rare = {kind for kind in ("no-scaler", "starved") if 2 * counts[kind] < self.steps - sum(self._skipped)}
        signals += [each for each in median_signals(self.samples) if each.kind not in rare]
        if self._skipped:
            signals.append(self._scale_history())
        if self.steps and not saw_fp16:
            signals.append(Signal("no-fp16", Site(module=""), {"asked": self.asked_for_fp16}))
        return signals + self._history.peaks() + self._history.growth()

    def _scale_history(self) -> Signal:
        late = self._skipped[self._skipped.index(False) :] if False in self._skipped else []
        values = {
            "first": self._scales[0],
            "last": self._scales[-1],
            "steps": len(self._skipped),
            "skipped": sum(self._skipped),
            "late_skips": sum(late) / len(late) if len(late) >= _FEWEST_LATE_STEPS else 0.0,
        }
        return Signal("scale-history", Site(module=""), values, "optimizer")
