"""Script → Profile."""

import dataclasses
import time
from collections.abc import Iterator

import torch

from fp16doctor.analysis.exceptions import is_from_anomaly_mode, jump_past_update, raised, scaler_misuse
from fp16doctor.emulation.switch import as_on_a_gpu, describe
from fp16doctor.launch.script import Script
from fp16doctor.listeners.watch.listener import WatchListener
from fp16doctor.loop.loop import Loop
from fp16doctor.recording.ops import eager
from fp16doctor.records.profile import ModuleProfile, Profile, Run, Signal, Site
from fp16doctor.records.ranges import Range
from fp16doctor.replay.summaries import inner_peaks, versions, with_peak

_NOT_CHECKED = (
    "With no FP32 rerun, watch cannot check lost precision, gradient error, whether an overflow that the loss hides "
    "does harm, or whether FP32 fails too, and it sees only a step's first overflow."
)


class Watch:
    """Watches one script for `steps`. `not_captured` is the reason why a scan has fallen back on this."""

    def __init__(self, script: Script, steps: int, device: str | None = None, not_captured: str | None = None) -> None:
        self._script, self._steps, self._device, self._not_captured = script, steps, device, not_captured
        self._started = time.perf_counter()

    def listen(self, loop: Loop) -> None:
        loop.hold(as_on_a_gpu(self._device, self._script.package))
        loop.hold(eager())
        self._listener = WatchListener(loop, self._steps)

    def profile(self, crash: BaseException | None) -> Profile:
        """What was seen, once the loop is closed. `crash` is the script's own exception."""
        listener, seen, name_in_map = self._listener, self._listener.seen, self._listener.models.name_in_map
        listener.finish(crash is not None)
        signals, steps = seen.signals(listener.tracer.saw_fp16), seen.steps
        if crash is not None and not any(signal.kind == "half-parameters" for signal in signals):
            signals.append(self._crash_signal(crash))
        elif not listener.has_trained and listener.tracer.saw_fp16 and listener.models.calls:
            # In a script that does not train, each call of a model counts as a step.
            steps = listener.models.calls
            signals.append(Signal("no-training", Site(module=""), {"calls": steps}))
        if self._not_captured is not None:
            signals.append(Signal("not-captured", Site(module=""), {"reason": self._not_captured}))
        modules = tuple(dataclasses.replace(one, name=name_in_map(one.name)) for one in self._modules(signals))
        signals = [
            dataclasses.replace(one, site=one.site._replace(module=one.site.module and name_in_map(one.site.module)))
            for one in signals
        ]
        return Profile(self._run(steps), tuple(signals), modules, seen.window())

    def _run(self, count: int) -> Run:
        listener = self._listener
        caveats = [f"{_NOT_CHECKED} scan checks all of these."]
        if self._not_captured is not None:
            caveats = [self._not_captured, _NOT_CHECKED]
        if count < self._steps and listener.has_trained:
            caveats.append(f"The script ended after {count} of {self._steps} steps.")
        if listener.seen.skipped_every_step:
            caveats.append(f"The scaler skipped all {count} steps, so no update was checked.")
        device = next(iter(listener.models.weights()), torch.empty(0)).device
        return Run(
            command="watch",
            source=str(self._script),
            steps=count,
            seed=None,
            device=str(device),
            numerics=describe(device),
            mode="as written",
            seconds=round(time.perf_counter() - self._started, 2),
            versions=versions(),
            caveats=tuple(caveats),
            script=self._script.command(),
        )

    def _crash_signal(self, crash: BaseException) -> Signal:
        listener, step = self._listener, self._listener.seen.steps
        signal = raised(listener.tracker.site_of(crash, listener.tracer.running_op), crash, "forward")
        values = {"exception": signal.values["exception"]}
        if (cause := scaler_misuse(crash)) is not None:
            site = jump_past_update(listener.awaits_update) if cause == "no-update" and listener.awaits_update else None
            return Signal("scaler-misuse", site or signal.site.whole_line, values | {"cause": cause}, "optimizer", step)
        if is_from_anomaly_mode(crash) and listener.was_scaled and not listener.seen.has_faults:
            return Signal("anomaly-raises", listener.anomaly_line, values, "optimizer", step)
        if listener.tracer.saw_fp16 and signal.values["cause"] != "other":
            return signal
        return Signal("crash", signal.site.whole_line, values, step=step)

    def _modules(self, signals: list[Signal]) -> Iterator[ModuleProfile]:
        seen = self._listener.seen
        seen.ranges.flush()
        ranges, inner = seen.ranges.ranges(), inner_peaks(signals)
        for module, name in self._listener.tracker.names.items():
            kinds = ranges.get(name, {})
            kinds["activation"] = with_peak(kinds.get("activation", Range()), inner.get(name))
            returns_fp16 = name in seen.returns_fp16 or name in inner
            yield ModuleProfile(name, type(module).__name__, "fp16", returns_fp16, **kinds)  # type: ignore[arg-type]
