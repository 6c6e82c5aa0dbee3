"""Makes a scanned script's Report: replays its tapes against FP32, and merges the result with the real run's."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

from fp16doctor.analysis.non_finite import hidden_overflows
from fp16doctor.diagnosis.engine import diagnose
from fp16doctor.diagnosis.selection import Selection
from fp16doctor.diagnosis.signals import as_side_fault, is_error
from fp16doctor.errors import InputError, InternalError, UserCodeError
from fp16doctor.launch.script import Script
from fp16doctor.listeners.capture import stored_fault
from fp16doctor.listeners.capture.capture import NO_GRADIENT, OWN_MAP, ended_while_skipping, not_captured
from fp16doctor.listeners.capture.tape import Tape
from fp16doctor.listeners.capture.workloads import (
    first_failure,
    has_fp16_weights,
    has_precision_map,
    models_of,
    of_script,
    workload_of,
)
from fp16doctor.listeners.ranks.alone import SHARDED
from fp16doctor.listeners.ranks.board import is_first_to
from fp16doctor.listeners.scan import checks
from fp16doctor.listeners.scan.listener import Phase, ScanListener
from fp16doctor.listeners.scan.steps import TapedStep
from fp16doctor.recording.ops import eager
from fp16doctor.records.profile import Profile, Signal, Site
from fp16doctor.records.report import Report
from fp16doctor.replay.progress import OnProgress
from fp16doctor.replay.step_runner import Settings
from fp16doctor.runtime import parallel
from fp16doctor.scanning import scan as scanning
from fp16doctor.scanning import untested
from fp16doctor.scanning.merging import IN_FP32_TOO, UNPLACED, merged, renumbered
from fp16doctor.torch_support.full_precision import outside_autocast
from fp16doctor.workload.workload import Workload

# The signals kept from a replay of side code, such as evaluation. The real run detects the other kinds itself.
_SIDE_KINDS = ("rounding", "overflow", "hidden-overflow", "lost-constant", "rounded-bound", "saturated", "flushed")
# A replay predicts these for a standard training loop. They are dropped, since the real run watched the actual one.
_OF_A_STOCK_LOOP = ("half-parameters", "bfloat16-parameters", "small-update", "optimizer-range")
_SKIPS_CALLS = "The script does not train, so it has no steps to skip. To skip calls instead, add --mode inference."
_NO_OUTPUTS = "its models gave no floating-point values"


class ScriptScan:
    """Turns what a ScanListener has recorded into a Report, once its loop is closed."""

    def __init__(
        self,
        listener: ScanListener,
        script: Script,
        selection: Selection,
        on_progress: OnProgress,
        try_export: scanning.TryExport,
        on_fault: Callable[[list[Signal]], None],
    ) -> None:
        self._try_export, self._on_fault = try_export, on_fault
        self._listener, self._script, self._selection, self._on_progress = listener, script, selection, on_progress
        self._request, self._given = listener.request, listener.precision.given
        self._caveats: list[str] = []

    def report(self, crash: BaseException | None, started: float) -> Report:
        """Replay, merge and diagnose. `crash` is the script's exception; raises InternalError if we caused it."""
        listener = self._listener
        listener.inference.expect_training_if(crash is not None or listener.was_stopped)
        self._is_inference = listener.inference.is_on
        tapes = listener.inference.finish() if self._is_inference else []
        if listener.phase is Phase.SKIPPING and crash is None and listener.obstacle is None:
            ended = ended_while_skipping(listener.counter.steps, self._request.skip)
            raise InputError(_SKIPS_CALLS if self._is_inference else ended)
        listener.finish()
        self._live = listener.live.profile(crash, listener.count)
        self._has_raised = crash is not None or listener.rescue.has_acted
        with self._after_the_script():
            if crash is not None:
                self._place(crash)
            report = self._of_inference(tapes) if self._is_inference else self._of_training()
        caveats = (*untested.of_run(listener, self._live, crash is not None), *self._caveats, *report.run.caveats)
        late_step = next((step.number for step in listener.fault), None)
        run = dataclasses.replace(
            report.run,
            command="scan",
            seconds=round(time.perf_counter() - started, 2),
            caveats=caveats,
            needs_amp=listener.precision.has_added_amp and not self._is_inference,
            late_step=listener.inference.failed_at if self._is_inference else late_step,
        )
        return dataclasses.replace(report, run=run)

    @contextlib.contextmanager
    def _after_the_script(self) -> Iterator[None]:
        """Prepare for replays: leave the script's grad and autocast modes, and free its optimizer state and gradients.

        The script never resumes, so the FP32 runs can have that memory.
        """
        watch = self._listener.live.listener
        for optimizer in watch.optimizers:
            optimizer.state.clear()
        for weight in watch.models.weights():
            weight.grad = None
        with (
            self._listener.surroundings(),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_detect_anomaly(False),
            outside_autocast(),
            eager(),
        ):
            yield

    def _place(self, crash: BaseException) -> None:
        """Find what caused the script's exception, and if FP16 did, turn its signal into an FP16 fault."""
        failure = self._listener.recorder.failure
        blame = checks.blame(crash, failure, self._listener.precision.region)
        if blame is checks.Blame.RECORDING:
            raise InternalError(crash) from crash
        # After a fault, an exception is only the script's own check for NaN.
        if blame is checks.Blame.FP16 and self._first_fault() is None:
            signals = [self._as_raised(one, crash) if one.kind == "crash" else one for one in self._live.signals]
            self._live = dataclasses.replace(self._live, signals=tuple(signals))

    def _first_fault(self) -> int | None:
        """The first step in which the real run has placed an error."""
        faults = (signal for signal in self._live.signals if signal.kind not in UNPLACED and is_error(signal))
        return min((signal.step for signal in faults), default=None)

    def _as_raised(self, signal: Signal, crash: BaseException) -> Signal:
        site = self._listener.live.listener.tracker.site_of(crash, None)
        module = site.module and self._listener.live.listener.models.name_in_map(site.module)
        return Signal("raises", site._replace(module=module), signal.values | {"cause": "other"}, step=signal.step)

    def _of_training(self) -> Report:
        listener, kept = self._listener, self._listener.steps
        steps = [step for step in kept.latest if any(one in kept.trained for one in step.tape.reached_weights)]
        if not steps:
            return self._without_comparison(NO_GRADIENT if listener.count else None)
        if self._given is None and has_precision_map([steps[0].tape]):
            return self._without_comparison(OWN_MAP)
        if listener.is_a_rank and any(map(parallel.is_sharded, models_of([steps[0].tape]))):
            return self._without_comparison(SHARDED)
        self._on_progress("Checking the recording", 0, None)
        # Code beside the step is replayed on the latest weights, so those are kept before any others are loaded.
        beside = [TapedStep(listener.count - 1, tape, 0.0) for tape in listener.side.tapes]
        for step in beside:
            kept.keep_weights(step, False)
        # The light tape of a late fault may have missed code that began to run only then.
        steps = [step for step in steps if step.tape.failure is None or step not in listener.fault] or steps
        failure = next(filter(None, map(self._mismatch, steps)), None)
        listener.precision.lift(models_of([step.tape for step in (*steps, *beside)]))
        if failure is not None:
            return self._without_comparison(failure)
        sound = [step for step in steps if not self._is_spoilt(step)]
        self._caveats += untested.of_steps(steps, sound)
        if not sound:
            self._store(listener.fault, sound)
            return self._without_comparison(None)
        tapes = [step.tape for step in sound]
        side = [signal for step in beside for signal in self._beside_the_step(step, models_of(tapes))]
        workload = dataclasses.replace(
            workload_of(tapes, listener.loop.models, listener.surroundings, True, kept.trained),
            go_to=kept.go_to,
            starting_scale=listener.starting_scale,
        )
        report = self._compared(workload, [step.number for step in sound], "autocast", len(steps), side)
        at_fault = [finding.step for finding in report.findings if finding.severity != "note"][:1]
        # A rank that is sound itself may have seen another's fault in the gradients that they share.
        if at_fault or not listener.is_a_rank:
            self._store(listener.fault or [step for step in sound if step.number in at_fault], sound)
        return report

    def _mismatch(self, step: TapedStep) -> str | None:
        """Why the step's tape cannot be trusted, or None.

        Each piece of code is replayed only once for this, and none is after a rescue, since it would raise again.
        """
        if self._listener.rescue.has_acted:
            return step.tape.failure
        if (witness := self._listener.steps.witnesses.pop(step.tape.lines, None)) is None or witness.moment is None:
            return step.tape.failure
        self._listener.steps.weights.go_to(witness.moment)
        if self._listener.is_a_rank:
            # Its gradients are the mean of all the ranks'.
            witness.gradients = {}
        return checks.mismatch(witness, self._listener.precision.region)

    def _is_spoilt(self, step: TapedStep) -> bool:
        """Whether the tape holds a NaN that FP16 made before it was taped, and so would fail in FP32 too."""
        if math.isfinite(step.loss):
            return False
        first = self._first_fault()
        if not step.was_dropped and (first is None or (step.number <= first and not step.has_escapes)):
            return False
        self._listener.steps.go_to(step.tape)
        return not checks.is_finite_in_fp32(step.tape)

    def _store(self, at_fault: Sequence[TapedStep], sound: Sequence[TapedStep]) -> None:
        """Save the first faulty step for a later `tune`, if it came after the first steps, which `tune` records."""
        listener, file = self._listener, self._request.fault_file
        if not file or not at_fault or listener.phase is Phase.WATCHING:
            return
        step = at_fault[0]
        if step.moment is None or not math.isfinite(step.moment.total):
            return
        if not listener.is_a_rank or is_first_to("store its fault"):
            listener.steps.weights.go_to(step.moment)
            stored_fault.store(Path(file), step.tape, listener.loop.models, listener.first_models, step in sound)

    def _beside_the_step(self, step: TapedStep, trained: Sequence[torch.nn.Module]) -> list[Signal]:
        """Compare one tape of side code, such as evaluation, with FP32, and return its faults."""
        listener = self._listener
        if step.moment is None or (
            self._given is not None and list(map(id, step.tape.models)) != list(map(id, trained))
        ):
            return []
        listener.steps.weights.go_to(step.moment)
        workload = workload_of([step.tape], listener.loop.models, listener.surroundings, True)
        self._on_progress("Comparing the code beside the step", 0, None)
        try:
            found = scanning.profile(workload, self._settings(1), self._given, "autocast")
        except (UserCodeError, InternalError):
            self._caveats.append(untested.SIDE_CODE)
            return []
        if any(one.kind in IN_FP32_TOO for one in found.signals):
            # What the real run only saw to be NaN is then no fault of FP16's.
            traced = tuple(one for one in self._live.signals if not one.values.get("is_untraced"))
            self._live = dataclasses.replace(self._live, signals=traced)
        signals = _outside_autocast([one for one in found.signals if one.kind in _SIDE_KINDS], [step.tape])
        in_the_step = {line for one in listener.steps.latest for line in one.tape.lines}
        # A model that the step calls too has been compared there.
        own = (
            one for one in signals if one.site.module is not None or (one.site.file, one.site.line) not in in_the_step
        )
        return renumbered([as_side_fault(one) for one in own], [step.number])

    def _of_inference(self, tapes: list[Tape]) -> Report:
        listener, models = self._listener, models_of(tapes)
        if not tapes:
            return self._without_comparison(_NO_OUTPUTS if listener.inference.calls else None)
        if self._given is None and has_precision_map(tapes):
            return self._without_comparison(OWN_MAP)
        listener.precision.lift(models)
        if (failure := first_failure(tapes)) is not None:
            return self._without_comparison(failure)
        has_fp16 = any(tape.has_fp16_block for tape in tapes) or any(map(has_fp16_weights, models))
        # With no map and the script's own blocks, a replay in autocast mode is the script as it is written.
        mode = self._given.mode if self._given is not None else "autocast" if has_fp16 else "inference"
        self._caveats += [] if has_fp16 else [untested.NEVER_IN_FP16]
        numbers = list(listener.inference.tapes)
        if self._first_fault() is not None:
            numbers = [number for number, tape in zip(numbers, tapes, strict=True) if checks.is_finite_in_fp32(tape)]
            tapes = [listener.inference.tapes[number] for number in numbers]
        if not tapes:
            return self._without_comparison(None)
        calls = min(sum(tape.model_calls for tape in tapes), listener.inference.calls)
        self._caveats += untested.of_calls(calls, listener.inference.calls)
        workload = workload_of(tapes, listener.loop.models, listener.surroundings, mode == "autocast")
        return self._compared(workload, numbers, mode, calls, [])

    def _compared(self, workload: Workload, numbers: list[int], mode: str, count: int, side: list[Signal]) -> Report:
        """Scan the tapes as a workload, and merge in the signals of the real run and of the `side` code.

        `numbers` has the script's step for each tape, and `count` is the number of steps to report.
        """
        tapes = list(workload.batches())

        def with_the_real_run(found: Profile) -> Profile:
            is_as_written = mode == "autocast" and found.run.mode != "master"
            if is_as_written and not self._has_raised and any(one.kind == "raises" for one in found.signals):
                raise InputError("it raises where the script itself did not")
            replayed = [self._fitted(one) for one in renumbered(_outside_autocast(found.signals, tapes), numbers)]
            signals = merged(self._live_signals(), [*filter(None, replayed), *side])
            return dataclasses.replace(found, signals=tuple(signals), run=dataclasses.replace(found.run, steps=count))

        workload, settings = of_script(workload, self._script), self._settings(len(tapes))
        try:
            return scanning.scan(
                workload,
                settings,
                self._given,
                mode,
                self._selection,
                self._on_progress,
                with_the_real_run,
                self._try_export,
                self._on_fault,
            )
        except InputError as error:
            return self._without_comparison(f"when it is replayed, {str(error).replace('loss()', 'it').rstrip('.')}")

    def _fitted(self, signal: Signal) -> Signal | None:
        """Adapt a replay's signal, which assumes a standard loop with a GradScaler, to the script. None drops it."""
        if signal.kind in _OF_A_STOCK_LOOP:
            return None
        if self._listener.sentry.has_scaler:
            return signal
        if signal.kind == "needs-scale" and self._listener.starting_scale == 1:
            return dataclasses.replace(signal, kind="no-scaler", values={"share": min(signal.values["error"], 1.0)})
        return None if signal.kind in ("window", "scaler-refuses") else signal

    def _live_signals(self) -> list[Signal]:
        """The real run's signals. For inference, they are restated in terms of the model's calls."""
        signals = [signal for signal in self._live.signals if signal.kind != "no-training"]
        if not self._is_inference:
            return signals
        if (failed_at := self._listener.inference.failed_at) is not None:
            signals = [Signal("non-finite", one.site) if one.kind == "side-fault" else one for one in signals]
            return [dataclasses.replace(one, step=failed_at) for one in signals]
        # Every call gave finite outputs, so later ops have hidden whatever overflowed inside a model.
        return [one if one.site.module is None else next(iter(hidden_overflows([one], 0.0)), one) for one in signals]

    def _without_comparison(self, failure: str | None) -> Report:
        """The verdict on the real run alone. `failure` is why its steps could not be replayed."""
        listener, signals = self._listener, self._live_signals()
        count = listener.inference.calls if self._is_inference else min(listener.count, self._request.steps)
        if count and not any(map(is_error, signals)):
            reason = not_captured(failure or "it is not finite in FP32 either")
            signals.append(Signal("not-captured", Site(module=""), {"reason": reason}))
        mode = "inference" if self._is_inference else "autocast"
        run = dataclasses.replace(self._live.run, steps=count, mode=mode, caveats=(untested.not_compared(failure),))
        return diagnose(
            dataclasses.replace(self._live, signals=tuple(signals), run=run, map=self._given), self._selection
        )

    def _settings(self, steps: int) -> Settings:
        return Settings(steps, self._request.seed)


def _outside_autocast(signals: Sequence[Signal], tapes: Sequence[Tape]) -> list[Signal]:
    """Mark the signals of lines that run outside any autocast block, for the advice."""
    outside = {line for tape in tapes for line in tape.lines_outside_autocast()}
    has_blocks = any(tape.has_fp16_block for tape in tapes)
    return [
        dataclasses.replace(one, values=one.values | {"under_autocast": False})
        if not has_blocks or (one.site.module is None and (one.site.file, one.site.line) in outside)
        else one
        for one in signals
    ]
