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
from fp16doctor.analysis.thresholds import FEWEST_AVERAGE_UPDATES, HOPELESS_SKIPS
from fp16doctor.diagnosis.signals import as_side_fault
from fp16doctor.formats import FP16
from fp16doctor.listeners.watch.ops import ScriptTracer
from fp16doctor.recording.buffers import non_finite_buffers
from fp16doctor.recording.ranges import RangeCollector
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.facts import GradientEdge
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.scaling import ScaleWindow
from fp16doctor.torch_support.trees import tensors_in

_UNTRACED_FAILURE = {
    "what": "Late in a long evaluation, this call gives NaN or infinity for finite inputs.",
    "advice": "To have the op named, move that batch to the start of the evaluation.",
}


class Observations:
    """Collects signals as its listener reports each forward pass, backward pass and step."""

    def __init__(self, tracker: ModuleTracker) -> None:
        self.ranges = RangeCollector()
        self.returns_fp16: set[str] = set()
        self.asked_for_fp16 = False
        self.steps = 0
        # Where the latest GradScaler was made.
        self.scaler_line = Site()
        # Measured at every step. Only the median step's is reported.
        self.samples: list[Signal] = []
        # Effects, which come after any cause.
        self.late_signals: list[Signal] = []
        # The first line at which a model that was not traced gave NaN or infinity.
        self.untraced_failure: Site | None = None
        self._tracker = tracker
        self._history = PeakHistory()
        self._faults = FirstSightings()
        # The scale after the latest `scaler.update()`.
        self._latest_scale = 1.0
        # The scale that each step's backward pass was run at.
        self._scales_used: list[float] = []
        # For each scaled step, whether it overflowed, and so was skipped by the scaler.
        self._skipped: list[bool] = []
        # The positions in `_skipped` at which a new optimizer was made, as for the next fold.
        self._new_runs: set[int] = set()
        # Whether this step has met a non-finite value, and whether one was in scaled gradients, which is routine.
        self._step_failed = self._has_overflowed_gradients = False
        # Faults of a forward pass whose loss was finite. The backward pass shows whether they matter.
        self._unconfirmed: list[Signal] = []
        self._backward_fault: Signal | None = None

    def add(self, *signals: Signal) -> None:
        self._faults.add(signals, self.steps)

    def on_new_optimizer(self) -> None:
        self._new_runs.add(len(self._skipped))

    def on_output(self, name: str, module: nn.Module, output: Any) -> None:
        self.ranges.on_output(name, module, output)
        if any(tensor.dtype == torch.float16 for tensor in tensors_in(output)):
            self.returns_fp16.add(name)

    def after_forward(self, tracer: ScriptTracer, losses: list[Tensor]) -> None:
        """Judge a forward pass: its faults count at once if a loss is not finite, and otherwise await the gradients."""
        explained = _explained(tracer)
        if self._has_overflowed_gradients:
            # This loss may be computed from them, as a gradient penalty is.
            return
        if all(bool(loss.isfinite().all()) for loss in losses):
            self._put_aside(tracer, explained)
            return
        origins = [origin for loss in losses if (origin := tracer.causes.origin_of(tracer.provenance.id_of(loss)))]
        self._failed(explained, origins or [Signal("non-finite")])

    def after_backward(self, tracer: ScriptTracer, edges: list[GradientEdge], scaled: bool, is_whole: bool) -> None:
        """Judge a backward pass's overflows and underflows. `is_whole` is False for `autograd.grad` inside a step."""
        tracer.readings.flush()
        signals = tracer.causes.take_signals("backward")
        faults, flushes = [one for one in signals if one.kind != "flushed"], underflow.flushes_among(signals)
        if faults and not self._step_failed:
            self._backward_fault = dataclasses.replace(faults[0], kind="non-finite", values={})
        self._has_overflowed_gradients |= bool(faults) and scaled
        if flushes and not scaled:
            self.samples.append(dataclasses.replace(flushes[0], kind="no-scaler"))
        elif flushes and not faults and not self._step_failed:
            self.samples += self._starved(flushes[0], edges)
        if is_whole and tracer.hand_scale.is_stuck(bool(faults)) and not self._faults.signals:
            self.add(*filter(None, [self._backward_fault]))
        self._step_failed |= bool(faults)
        if is_whole:
            self._confirm(tracer, edges, bool(faults), scaled)
            self.ranges.add_weight_gradients(self._tracker.names)

    def gradients_overflowed(self) -> None:
        """Note that scaled gradients from `autograd.grad` overflowed, which excuses later NaNs in this step."""
        self._has_overflowed_gradients = self._step_failed = True

    def step_dropped(self, tracer: ScriptTracer) -> None:
        """Report the forward faults of a step whose backward pass the loop skipped."""
        self.add(*_explained(tracer))

    def after_optimizer(self, tracer: ScriptTracer) -> None:
        """Blame a fault inside an optimizer on its own cast to FP16, since no autocast is on there."""
        if (cast := tracer.cast_in_optimizer) is not None:
            for signal in _explained(tracer)[:1]:
                values, site = signal.values | {"own_cast": True}, cast._replace(op=signal.site.op)
                self.add(dataclasses.replace(signal, site=site, values=values, phase="optimizer"))
        tracer.cast_in_optimizer = None

    def weights_failed(self, tracer: ScriptTracer, site: Site, cause: str) -> None:
        """Report non-finite weights, the first time only, with any forward fault that explains them."""
        if not self.late_signals:
            self.add(*([] if self._has_overflowed_gradients else _explained(tracer)))
            self.late_signals.append(Signal("weights-non-finite", site, {"cause": cause}, "optimizer", self.steps))

    def finish(self, tracer: ScriptTracer, is_failing: bool) -> None:
        """Judge the overflows since the last step. With `is_failing`, as after a crash, they count as faults."""
        explained = _explained(tracer)
        if is_failing:
            self._failed(explained, [])
        else:
            self._put_aside(tracer, explained)
            self.add(*hidden_overflows(self._unconfirmed, 0.0))
        self._history.add(self.steps, tracer.causes.sizes.peaks)

    def _failed(self, explained: list[Signal], unexplained: list[Signal]) -> None:
        # Once a bad step has reached the weights, every later one is non-finite for that reason alone.
        is_first = not self._faults.signals and not self.late_signals
        statistics = [buffer for buffer in non_finite_buffers(self._tracker.names) if buffer.is_norm_statistic]
        self.add(*(explained or (unexplained if is_first else [])), *poisoned_buffer(statistics, ()))
        self._step_failed = True

    def _put_aside(self, tracer: ScriptTracer, explained: list[Signal]) -> None:
        """For faults that left the loss finite: report those in no-grad code, and hold the rest for `_confirm`."""
        for signal in explained:
            if signal.site in tracer.sites_without_grad:
                self.add(as_side_fault(signal))
            else:
                self._unconfirmed.append(signal)

    def _confirm(self, tracer: ScriptTracer, edges: list[GradientEdge], has_faults: bool, scaled: bool) -> None:
        """Judge the forward pass's overflows by what became of the gradient."""
        reached = {tracer.node_sites.get(edge.node) for edge in edges}
        fed = {tracer.node_sites.get(edge.node) for edge in edges if edge.incoming_peak > 0}
        for signal in self._unconfirmed:
            # Under a scaler, non-finite gradients may only mean that the scale is still too high.
            error = math.inf if has_faults and not scaled else float(signal.site in reached - fed)
            self.add(
                *hidden_overflows([signal], error), *([signal] if has_faults and signal.kind != "overflow" else [])
            )
        self._unconfirmed = []

    def _starved(self, flush: Signal, edges: list[GradientEdge]) -> list[Signal]:
        """Under a scaler, a flush counts only if some module's weights are left with no gradient."""
        starved = underflow.starved_modules(edges, self._tracker.parameter_ids())
        room = min(underflow.room_to_scale_up(edges), FP16.largest / FP16.smallest_subnormal)
        values = {"share": flush.values["share"], "scale": self.ranges.scale, "room": room}
        return [Signal("starved", flush.site._replace(module=name), values, "backward") for name in starved[:1]]

    def end_step(self, tracer: ScriptTracer, scale: float | None) -> None:
        """Close the step. `scale` is the scaler's after its update, or None if the step was not scaled."""
        tracer.readings.flush()
        self._history.add(self.steps, tracer.causes.sizes.peaks)
        self.samples += tracer.averages
        tracer.forget_step()
        self.ranges.flush()
        if scale is not None:
            self._latest_scale = scale
            self._skipped.append(self._step_failed)
            self._scales_used.append(self.ranges.scale)
        elif self._step_failed and self._backward_fault is not None and not self._faults.signals:
            # A loop that scales its loss by hand may skip the step and lower the scale, as a GradScaler would.
            is_routine = tracer.hand_scale.scale > 1 and not self.late_signals
            self.add(*([] if is_routine else [self._backward_fault]))
        self._step_failed = self._has_overflowed_gradients = False
        self.steps += 1

    @property
    def skipped_every_step(self) -> bool:
        return bool(self._skipped) and all(self._skipped)

    @property
    def was_skipped(self) -> bool:
        """Whether the scaler refused the latest step."""
        return any(self._skipped[-1:])

    @property
    def has_faults(self) -> bool:
        return bool(self._faults.signals)

    def window(self) -> ScaleWindow | None:
        """The range of loss scales that would work, estimated from the gradients' histograms."""
        return loss_scale.window_from_histograms(self.ranges.ranges(), self.returns_fp16)

    def signals(self, saw_fp16: bool) -> list[Signal]:
        """All signals so far, with causes before their effects."""
        signals = self._faults.signals
        if self.untraced_failure is not None and not signals:
            signals.append(Signal("side-fault", self.untraced_failure, _UNTRACED_FAILURE, step=self.steps))
        if not signals:
            signals += loss_scale.stuck_scale(self._scales_used, self._skipped, self.scaler_line)
        if not signals:
            signals += loss_scale.restarted_scale(self._scales_used, self._skipped, self._new_runs, self.scaler_line)
        is_hopeless = len(self._skipped) >= HOPELESS_SKIPS and all(self._skipped[-HOPELESS_SKIPS:])
        if is_hopeless and self._backward_fault is not None and not (signals or self.late_signals):
            signals.append(self._backward_fault)
        # A gradient that flushes on one batch in many does no harm.
        counts = Counter(sample.kind for sample in self.samples)
        rare = {kind for kind in ("no-scaler", "starved") if 2 * counts[kind] < self.steps - sum(self._skipped)}
        updates = Counter(sample.site for sample in self.samples if sample.kind == "small-average")
        for signal in median_signals(self.samples):
            is_seldom = signal.kind == "small-average" and updates[signal.site] < FEWEST_AVERAGE_UPDATES
            signals += [] if signal.kind in rare or is_seldom else [signal]
        signals += self.late_signals
        if self._skipped:
            signals.append(loss_scale.scale_history_signal(self._scales_used[0], self._latest_scale, self._skipped))
        if self.steps and not saw_fp16:
            signals.append(Signal("no-fp16", Site(module=""), {"asked": self.asked_for_fp16}))
        return signals + self._history.peaks() + self._history.growth()


def _explained(tracer: ScriptTracer) -> list[Signal]:
    """Take the tracer's forward signals that name a cause. This clears all its signals."""
    tracer.readings.flush()
    return [signal for signal in tracer.causes.take_signals("forward") if signal.kind != "non-finite"]
