"""Records one training step as it runs, and changes nothing in it."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp16doctor.analysis import underflow
from fp16doctor.analysis.non_finite import UNEXPLAINED, NonFiniteCauses, hidden_overflows
from fp16doctor.diagnosis import catch_reasons
from fp16doctor.recording.gradient_flow import GradientFlowProbe
from fp16doctor.recording.ops import OpInfo, eager
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.records.facts import TensorId
from fp16doctor.records.profile import Site
from fp16doctor.runtime.catch.faults import Fault, fault_from
from fp16doctor.runtime.catch.stack_tracker import ELSEWHERE, StackTracker
from fp16doctor.torch_support.private import Op

OnError = Callable[[Exception], None]


class _LiveMode(ShadowFp32Mode):
    """Lets `torch.compile` go on compiling, and keeps out of compiled code, which may be capturing a CUDA graph."""

    stopped = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def wants(self, op: Op, info: OpInfo) -> bool:
        return info.computes and not self.stopped and self.tracker.current != ELSEWHERE


class LiveTrace:
    """What the forward and backward passes of one step showed. An error in recording goes to `on_error`."""

    def __init__(self, tracker: StackTracker, on_error: OnError) -> None:
        self._tracker, self._on_error = tracker, on_error
        self._causes = NonFiniteCauses()
        self._mode = _LiveMode(tracker, self._causes, live=True)
        self._mode.on_error = on_error
        self._probes: list[GradientFlowProbe] = []
        self._losses: list[TensorId | None] = []

    @contextlib.contextmanager
    def forward(self, eagerly: bool) -> Iterator[None]:
        """Record the ops inside this. `eagerly` shows the inside of compiled code, and changes how it rounds."""
        self._tracker.sees_compiled = eagerly
        with eager() if eagerly else contextlib.nullcontext(), self._mode:
            yield

    def follow(self, loss: Tensor, min_scale_ratio: float | None) -> None:
        """Record the backward pass that is about to start from `loss`."""
        if not self._mode.stopped and not torch.compiler.is_compiling():
            self._losses.append(self._mode.provenance.id_of(loss))
            self._probes.append(GradientFlowProbe(loss, min_scale_ratio, self._on_error))

    def stop(self) -> None:
        """Record no further forward op or loss."""
        self._mode.stopped = True

    def read(self) -> None:
        """Fetch what has been measured from the device. The methods below need that."""
        self._mode.readings.flush()

    def close(self) -> None:
        """Take the hooks off the autograd graph."""
        for probe in self._probes:
            probe.remove()

    def hidden_faults(self) -> list[Fault]:
        """Overflows in a forward pass whose loss and gradients were finite."""
        return [fault_from(signal, curable=True) for signal in hidden_overflows(self._causes.signals, error=0.0)]

    def forward_faults(self) -> list[Fault]:
        """The causes of a non-finite loss. Unlike those of a replay, these cover the loss code."""
        origins = map(self._causes.origin_of, self._losses)
        unexplained = [origin for origin in origins if origin is not None and origin.kind in UNEXPLAINED]
        explained = [signal for signal in self._causes.signals if signal.kind != "non-finite"]
        if explained and not any(origin.kind == "bad-values" for origin in unexplained):
            return [fault_from(signal, curable=True) for signal in explained]
        return [fault_from(origin, curable=False) for origin in unexplained]

    def backward_faults(self) -> list[Fault]:
        """The op whose gradient is non-finite even at the lowest scale."""
        firsts = (probe.first_non_finite for probe in self._probes)
        node = next((first.node for first in firsts if first is not None and first.at_any_scale), None)
        if node is None:
            return []
        if node not in self._mode.node_sites:
            return [Fault(Site(), catch_reasons.UNPLACED_BACKWARD, False)]
        curable = node not in self._causes.singular_nodes
        return [Fault(self._mode.node_sites[node], catch_reasons.for_backward(curable), curable)]

    def starvation(self) -> tuple[tuple[str, ...], float]:
        """The modules that a loss term no longer reaches, and how many times larger the scale could be."""
        edges = [edge for probe in self._probes for edge in probe.edges]
        return tuple(underflow.cut_off_modules(edges, self._tracker.parameter_ids())), underflow.room_to_scale_up(edges)
