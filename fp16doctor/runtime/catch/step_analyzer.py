"""Gathers the evidence on one step: from the live recording if there was one, and from a replay."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from fp16doctor.recording.gradient_flow import GradientFlowProbe
from fp16doctor.recording.ops import eager
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.profile import Site
from fp16doctor.runtime.catch.faults import Evidence, Fault, fault_from
from fp16doctor.runtime.catch.replay import Replayer
from fp16doctor.runtime.enforcement import Enforcement


class StepAnalyzer:
    def __init__(self, enforcement: Enforcement, replayer: Replayer) -> None:
        self.tracker = ModuleTracker(enforcement.names)
        self._enforcement, self._replayer = enforcement, replayer
        self._losses: list[Tensor] = []
        self._probes: list[GradientFlowProbe] = []
        self._live: ShadowFp32Mode | None = None
        self._recording = False

    @property
    def has_recording(self) -> bool:
        return bool(self._probes)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if self._recording:
            yield
            return
        self._live = self._live or ShadowFp32Mode(self.tracker, live=True)
        self._recording = True
        try:
            with eager(), self.tracker.tracking(), self._live:
                yield
        finally:
            self._recording = False

    def saw_loss(self, loss: Tensor, shrink: float | None) -> None:
        self._losses.append(loss.detach())
        if shrink is not None:
            self._probes.append(GradientFlowProbe(loss, shrink))

    def forget(self) -> None:
        self._losses, self._probes, self._live = [], [], None

    def evidence(self, skipped: bool) -> Evidence:
        loss_finite = all(bool(loss.isfinite().all()) for loss in self._losses)
        faults = (self.replayed_faults(loss_finite) if skipped else []) + self._live_faults(skipped)
        if skipped and loss_finite and not faults:
            faults = self._backward_faults()
        peak = max((probe.peak for probe in self._probes), default=0.0)
        return Evidence(faults, loss_finite, () if skipped else self._starved(), peak)

    def replayed_faults(self, loss_finite: bool = True) -> list[Fault]:
        baseline = ShadowFp32Mode(self.tracker, live=True)
        fp32_origins, _ = self._replayer.replay(baseline, self._enforcement.suspended)
        tracer = ShadowFp32Mode(self.tracker, live=True, repair=True, excused={each.site for each in baseline.signals})
        _, error = self._replayer.replay(tracer, self._enforcement.context)
        # A model may return an infinity on purpose, as the log of an action mask.
        if fp32_origins and not loss_finite:
            return [fault_from(fp32_origins[0], curable=False)]
        faults = [fault_from(signal, curable=True) for signal in tracer.signals]
        if error is not None and not faults:
            faults.append(
                Fault(self.tracker.site_of(error, tracer.last_op), "met FP32 and FP16 tensors", True, raises=True)
            )
        return faults

    def _live_faults(self, skipped: bool) -> list[Fault]:
        if self._live is None:
            return []
        if not skipped:
            # An overflow that later ops hide.
            return [fault_from(each, True) for each in self._live.signals if each.kind == "overflow"]
        origins = [origin for loss in self._losses if (origin := self._live.origin_of(loss))]
        # With no rounding of FP16's upstream, FP32 would have done the same.
        unexplained = [each for each in origins if each.kind in ("non-finite", "bad-values")]
        explained = [each for each in self._live.signals if each.kind != "non-finite"]
        if explained and not any(each.kind == "bad-values" for each in unexplained):
            return [fault_from(each, True) for each in explained]
        return [fault_from(each, False) for each in unexplained]

    def _backward_faults(self) -> list[Fault]:
        births = [probe.birth for probe in self._probes if probe.birth and probe.birth.at_any_scale]
        if not births:
            return []
        if self._live is None or births[0].node not in self._live.node_sites:
            reason = "gradients are non-finite at every scale; run the forward under precision.autocast() to see where"
            return [Fault(Site(), reason, False)]
        site, singular = self._live.node_sites[births[0].node], births[0].node in self._live.singular_nodes
        reason = "its gradient is non-finite at every scale" + (", and FP16 is not the cause" if singular else "")
        return [Fault(site, reason, not singular)]

    def _starved(self) -> tuple[str, ...]:
        def is_starved(weights: list[Tensor]) -> bool:
            votes = {probe.is_starved(weight) for probe in self._probes for weight in weights}
            return True in votes and False not in votes

        names = self._enforcement.names
        return tuple(name for module, name in names.items() if is_starved(list(module.parameters(recurse=False))))
