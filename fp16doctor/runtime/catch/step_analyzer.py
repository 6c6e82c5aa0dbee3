"""Gathers the evidence on one step: from the live recording if there was one, and from a replay."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from fp16doctor.analysis import underflow
from fp16doctor.analysis.non_finite import UNEXPLAINED, NonFiniteCauses, hidden_overflows
from fp16doctor.diagnosis import catch_reasons
from fp16doctor.recording.gradient_flow import GradientFlowProbe
from fp16doctor.recording.ops import eager
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.recording.tracker import ModuleTracker
from fp16doctor.records.profile import Site
from fp16doctor.runtime.catch.faults import Evidence, Fault, fault_from
from fp16doctor.runtime.catch.replay import Replayer
from fp16doctor.runtime.enforcement import Enforcement


class StepAnalyzer:
    """Holds what was recorded of the current step, and turns it into faults. `forget` readies it for the next."""

    def __init__(self, enforcement: Enforcement, replayer: Replayer) -> None:
        self.tracker = ModuleTracker(enforcement.names)
        self._enforcement, self._replayer = enforcement, replayer
        self._losses: list[Tensor] = []
        self._probes: list[GradientFlowProbe] = []
        self._live: tuple[ShadowFp32Mode, NonFiniteCauses] | None = None
        self._recording = False

    @property
    def has_recording(self) -> bool:
        return bool(self._probes)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        if self._recording:
            yield
            return
        self._live = self._live or self._observed_by(NonFiniteCauses())
        self._recording = True
        try:
            with eager(), self.tracker.tracking(), self._live[0]:
                yield
        finally:
            self._recording = False

    def saw_loss(self, loss: Tensor, min_scale_ratio: float | None) -> None:
        """With the ratio of the lowest scale to the present one, its backward pass is recorded."""
        self._losses.append(loss.detach())
        if min_scale_ratio is not None:
            self._probes.append(GradientFlowProbe(loss, min_scale_ratio))

    def forget(self) -> None:
        self._losses, self._probes, self._live = [], [], None

    def evidence(self, skipped: bool) -> Evidence:
        loss_finite = all(bool(loss.isfinite().all()) for loss in self._losses)
        if skipped:
            faults = self.replayed_faults(loss_finite) + self._forward_faults()
            return Evidence(faults or (self._backward_faults() if loss_finite else []), loss_finite)
        hidden = hidden_overflows(self._live[1].signals, error=0.0) if self._live else []
        edges = [edge for probe in self._probes for edge in probe.edges]
        starved = tuple(underflow.starved_modules(edges, self.tracker.parameter_ids()))
        faults = [fault_from(signal, curable=True) for signal in hidden]
        return Evidence(faults, loss_finite, starved, underflow.room_to_scale_up(edges))

    def replayed_faults(self, loss_finite: bool = True) -> list[Fault]:
        fp32_mode, in_fp32 = self._observed_by(NonFiniteCauses())
        outputs, _ = self._replayer.replay(fp32_mode, self._enforcement.suspended)
        fp32_origins = [origin for output in outputs if (origin := in_fp32.origin_of(output))]
        mode, causes = self._observed_by(NonFiniteCauses(repair=True, excused={one.site for one in in_fp32.signals}))
        _, error = self._replayer.replay(mode, self._enforcement.context)
        # A model may return an infinity on purpose, as the log of an action mask.
        if fp32_origins and not loss_finite:
            return [fault_from(fp32_origins[0], curable=False)]
        if error is not None and not causes.signals:
            return [Fault(self.tracker.site_of(error, mode.running_op), catch_reasons.MIXED_DTYPES, True, raises=True)]
        return [fault_from(signal, curable=True) for signal in causes.signals]

    def _observed_by(self, causes: NonFiniteCauses) -> tuple[ShadowFp32Mode, NonFiniteCauses]:
        return ShadowFp32Mode(self.tracker, causes, live=True), causes

    def _forward_faults(self) -> list[Fault]:
        """Those of the live recording, which unlike a replay covers the loss code."""
        if self._live is None:
            return []
        mode, causes = self._live
        origins = (causes.origin_of(mode.provenance.id_of(loss)) for loss in self._losses)
        unexplained = [origin for origin in origins if origin is not None and origin.kind in UNEXPLAINED]
        explained = [signal for signal in causes.signals if signal.kind != "non-finite"]
        if explained and not any(origin.kind == "bad-values" for origin in unexplained):
            return [fault_from(signal, curable=True) for signal in explained]
        return [fault_from(origin, curable=False) for origin in unexplained]

    def _backward_faults(self) -> list[Fault]:
        firsts = (probe.first_non_finite for probe in self._probes)
        node = next((first.node for first in firsts if first is not None and first.at_any_scale), None)
        if node is None:
            return []
        if self._live is None or node not in self._live[0].node_sites:
            return [Fault(Site(), catch_reasons.UNPLACED_BACKWARD, False)]
        mode, causes = self._live
        curable = node not in causes.singular_nodes
        return [Fault(mode.node_sites[node], catch_reasons.for_backward(curable), curable)]
