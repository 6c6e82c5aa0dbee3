"""Watches a script's training steps, and turns what was seen into a Profile."""

import dataclasses
import time
from collections.abc import Callable, Iterator

import torch

from fp16doctor.analysis.exceptions import is_from_anomaly_mode, jump_past_update, raised, scaler_misuse
from fp16doctor.emulation.switch import as_on_a_gpu, describe
from fp16doctor.launch.script import Script
from fp16doctor.listeners.watch.listener import WatchListener
from fp16doctor.loop.loop import Loop
from fp16doctor.records.profile import ModuleProfile, Profile, Run, Signal, Site
from fp16doctor.records.ranges import Range
from fp16doctor.replay.summaries import inner_peaks, versions, with_peak

_NOT_CHECKED = (
    "With no FP32 rerun, watch cannot check lost precision, gradient error, whether an overflow that the loss hides "
    "does harm, or whether FP32 fails too, and it sees only a step's first overflow. scan checks all of these."
)


class Watch:
    """Makes a Profile of what a WatchListener sees of one script. `on_step` is called after each optimizer step."""

    def __init__(self, loop: Loop, script: Script, on_step: Callable[[], None]) -> None:
        self._script, self._started = script, time.perf_counter()
        self.listener = WatchListener(loop, on_step)

    def profile(self, crash: BaseException | None) -> Profile:
        """What was seen since the listener was attached. `crash` is the script's own exception."""
        listener, seen, name_in_map = self.listener, self.listener.seen, self.listener.models.name_in_map
        listener.finish(crash is not None)
        signals, steps = seen.signals(listener.tracer.saw_fp16), seen.steps
        if crash is not None and not any(
            signal.kind in ("half-parameters", "bfloat16-parameters") for signal in signals
        ):
            signals.append(self._crash_signal(crash))
        elif not listener.has_trained and listener.tracer.saw_fp16 and listener.models.calls:
            # In a script that does not train, each call of a model counts as a step.
            steps = listener.models.calls
            signals.append(Signal("no-training", Site(module=""), {"calls": steps}))
        modules = tuple(dataclasses.replace(one, name=name_in_map(one.name)) for one in self._modules(signals))
        signals = [
            dataclasses.replace(one, site=one.site._replace(module=one.site.module and name_in_map(one.site.module)))
            for one in signals
        ]
        scale = seen.ranges.scale if listener.was_scaled else None
        return Profile(self._run(steps), tuple(signals), modules, seen.window(), starting_scale=scale)

    def _run(self, count: int) -> Run:
        listener = self.listener
        skipped = f"The scaler skipped all {count} steps, so no update was checked."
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
            caveats=(skipped,) * listener.seen.skipped_every_step,
            script=self._script.command(),
        )

    def _crash_signal(self, crash: BaseException) -> Signal:
        """Classify the script's exception: scaler misuse, anomaly mode, an FP16 error, or a plain crash."""
        listener, step = self.listener, self.listener.seen.steps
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
        seen = self.listener.seen
        seen.ranges.flush()
        ranges, inner = seen.ranges.ranges(), inner_peaks(signals)
        for name, module in self.listener.tracker.outermost().items():
            kinds = ranges.get(name, {})
            kinds["activation"] = with_peak(kinds.get("activation", Range()), inner.get(name))
            returns_fp16 = name in seen.returns_fp16 or name in inner
            yield ModuleProfile(name, type(module).__name__, "fp16", returns_fp16, **kinds)  # type: ignore[arg-type]


def watch_steps(loop: Loop, script: Script, steps: int) -> Callable[[BaseException | None], Profile]:
    """For the `watch` command: stop the loop after `steps`. Gives the function that then makes the profile."""

    def on_step() -> None:
        if watch.listener.seen.steps >= steps:
            loop.stop()

    def profile(crash: BaseException | None) -> Profile:
        found = watch.profile(crash)
        is_short = found.run.steps < steps and watch.listener.has_trained
        short = [f"The script ended after {found.run.steps} of {steps} steps."] * is_short
        return found.with_caveats(_NOT_CHECKED, *short, *found.run.caveats)

    loop.hold(as_on_a_gpu(None))
    watch = Watch(loop, script, on_step)
    return profile
