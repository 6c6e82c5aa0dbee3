"""Places a fault by making the step's calls into the model again."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from fp16doctor.analysis.exceptions import raised
from fp16doctor.analysis.non_finite import NonFiniteCauses
from fp16doctor.diagnosis import catch_reasons
from fp16doctor.recording.shadow import ShadowFp32Mode
from fp16doctor.records.profile import Signal
from fp16doctor.runtime.catch.calls import LoggedCall
from fp16doctor.runtime.catch.faults import Fault, fault_from
from fp16doctor.runtime.catch.replay import replay
from fp16doctor.runtime.catch.stack_tracker import ELSEWHERE, StackTracker
from fp16doctor.runtime.enforcement import Enforcement
from fp16doctor.torch_support.trees import measurable_in


class _ReplayMode(ShadowFp32Mode):
    """A recorder under which dropout falls as it did in the real call."""

    draws_in_fp32 = False


class _Replay:
    """One call, made again under the recorder."""

    def __init__(
        self,
        model: nn.Module,
        logged: LoggedCall,
        tracker: StackTracker,
        region: Callable[[], Any],
        causes: NonFiniteCauses,
    ) -> None:
        mode = _ReplayMode(tracker, causes)

        @contextlib.contextmanager
        def recorded() -> Iterator[None]:
            with region(), mode:
                yield

        self.signals, self.is_finite = causes.signals, True
        # Why its outputs are non-finite, and what it raised.
        self.origins: list[Signal] = []
        self.exception: Signal | None = None
        tracker.sees_compiled = True
        try:
            outputs = list(measurable_in(replay(model, logged.call, recorded)))
        except Exception as error:
            self.exception = raised(tracker.site_of(error, mode.running_op), error, "forward")
        else:
            self.is_finite = all(bool(output.isfinite().all()) for output in outputs)
            self.origins = [origin for output in outputs if (origin := causes.origin_of(mode.provenance.id_of(output)))]


def replayed_faults(
    model: nn.Module, enforcement: Enforcement, tracker: StackTracker, logged: LoggedCall, after_promotion: bool
) -> list[Fault]:
    """The faults of one call, but only if it failed and its replay fails too.

    All three replays are always made, since under FSDP or SyncBatchNorm the other ranks are making theirs.
    """
    run = functools.partial(_Replay, model, logged, tracker)
    as_it_was, in_fp32 = run(enforcement.context, NonFiniteCauses()), run(enforcement.suspended, NonFiniteCauses())
    repaired = run(enforcement.context, NonFiniteCauses(repair=True, excused={one.site for one in in_fp32.signals}))
    if (exception := as_it_was.exception) is not None:
        # The real call did not raise. A promotion since then can hand FP32 to code that takes only FP16.
        is_ours = after_promotion and exception.values["cause"] == "mixed-dtypes" and in_fp32.exception is None
        return [Fault(exception.site, catch_reasons.MIXED_DTYPES, True, raises=True)] if is_ours else []
    if as_it_was.is_finite or not failed(logged) or in_fp32.exception is not None:
        return []
    if in_fp32.origins:
        return [fault_from(in_fp32.origins[0], curable=False)]
    return [fault_from(signal, curable=True) for signal in repaired.signals if signal.site.module != ELSEWHERE]


def failed(logged: LoggedCall) -> bool:
    """Whether the real call returned a non-finite value, or nothing is known of what it returned."""
    return not logged.ends or not all(extremes.are_finite for extremes in logged.extremes())
