"""Gathers the evidence on one model's step. It reads and replays, and decides nothing."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp16doctor.errors import errors_to
from fp16doctor.runtime import parallel
from fp16doctor.runtime.catch.calls import CallLog
from fp16doctor.runtime.catch.carried import CarriedState
from fp16doctor.runtime.catch.faults import Evidence, Fault, combined
from fp16doctor.runtime.catch.live_trace import LiveTrace, OnError
from fp16doctor.runtime.catch.replayed_faults import failed, replayed_faults
from fp16doctor.runtime.catch.stack_tracker import NameOfStranger, StackTracker
from fp16doctor.runtime.catch.statistics import RunningStatistics
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.runtime.scaler import Scaler


class Investigator:
    """Holds what was recorded of the current step, until `forget`. After an error of its own, it has no evidence."""

    def __init__(
        self,
        model: nn.Module,
        enforcement: Enforcement,
        scaler: Scaler,
        name_of_stranger: NameOfStranger,
        on_error: OnError,
    ) -> None:
        self.statistics = RunningStatistics(model)
        self._carried = CarriedState(model, self.statistics)
        self.calls = CallLog(model, self.begin_step, self._failed)
        self.trace: LiveTrace | None = None
        self.has_begun = False
        self._model, self._enforcement, self._scaler, self._on_error = model, enforcement, scaler, on_error
        self._tracker = StackTracker(enforcement.names, name_of_stranger)
        self._had_error = False

    @property
    def group(self) -> Any:
        """The ranks that skip this model's steps together, if they are known."""
        return parallel.ranks_sharing(self._model, self.calls.ddp, self._scaler.process_group)

    def begin_step(self) -> None:
        """Save the model's state, unless this step has begun already."""
        if not self.has_begun:
            self.has_begun = True
            self.save_state()

    def save_state(self) -> None:
        """Note the buffers and the carried state with which a step begins."""
        self.statistics.save()
        with errors_to(self._failed):
            self._carried.save()

    def restore_carried_state(self) -> None:
        """Put back the carried state that has become non-finite."""
        with errors_to(self._failed):
            self._carried.restore()

    @contextlib.contextmanager
    def tracing(self, eagerly: bool) -> Iterator[None]:
        """Record each op inside this. `eagerly` runs compiled code uncompiled, to show its inside."""
        with self._trace().forward(eagerly):
            yield

    def follow(self, loss: Tensor, min_scale_ratio: float | None) -> None:
        """Record the backward pass that is about to start from `loss`."""
        with errors_to(self._failed):
            self._trace().follow(loss, min_scale_ratio)

    def live_evidence(self, skipped: bool, losses_failed: Sequence[bool], trusts_backward: bool) -> Evidence:
        """What the step's own trace shows, joined with that of the other ranks."""
        evidence = Evidence((), any(losses_failed), any(losses_failed[:1]))
        if self.trace is not None:
            with errors_to(self._failed):
                self.trace.read()
                if skipped or evidence.loss_failed:
                    faults = self.trace.forward_faults()
                    if not faults and trusts_backward and not evidence.loss_failed:
                        faults = self.trace.backward_faults()
                    evidence = evidence._replace(faults=tuple(faults))
                else:
                    starved, room = self.trace.starvation()
                    evidence = evidence._replace(faults=tuple(self.trace.hidden_faults()), starved=starved, room=room)
        return self._shared(evidence._replace(faults=(), starved=()) if self._had_error else evidence)

    def replayed_faults(self, after_promotion: bool = False) -> tuple[Fault, ...]:
        """Replay the step's failed calls, and give the faults that any rank finds."""
        in_lockstep, faults = self.group is not None, list[Fault]()
        # With ranks that we cannot reach, a replay could start an exchange that no other joins.
        if in_lockstep or not parallel.is_distributed():
            with errors_to(self._failed):
                for at, logged in enumerate(calls := self.calls.latest()):
                    if in_lockstep or failed(logged):
                        found = replayed_faults(self._model, self._enforcement, self._tracker, logged, after_promotion)
                        # The NaN that an earlier call handed on looks like bad data here.
                        follows_a_failure = any(map(failed, calls[:at]))
                        faults += [fault for fault in found if fault.curable or not follows_a_failure]
        return self._shared(Evidence(() if self._had_error else tuple(faults))).faults

    def forget(self) -> None:
        """Drop all that was recorded of the step."""
        if self.trace is not None:
            self.trace.close()
        if not self.has_begun:
            # Compiled code under the user's own autocast gives no sign of a step's start.
            self.save_state()
        self.calls.calls.clear()
        self.trace, self.has_begun, self._had_error = None, False, False

    def _trace(self) -> LiveTrace:
        self.trace = self.trace or LiveTrace(self._tracker, self._failed)
        return self.trace

    def _failed(self, error: Exception) -> None:
        self._had_error = True
        self._on_error(error)

    def _shared(self, evidence: Evidence) -> Evidence:
        if (group := self.group) is None:
            return evidence
        return combined(parallel.gather(evidence, group, next(self._model.parameters(), torch.empty(0)).device))
