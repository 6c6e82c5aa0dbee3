"""Runs one candidate on the model, and says whether it trains like FP32."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Callable

from fp16doctor.analysis.thresholds import DECISIVE_ERROR, NARROWEST_WINDOW
from fp16doctor.diagnosis import engine
from fp16doctor.diagnosis.rule_files import built_in_rules
from fp16doctor.diagnosis.signals import finding_for
from fp16doctor.diagnosis.verdict import objections
from fp16doctor.formats import HALF
from fp16doctor.recording.flops import FlopRecorder
from fp16doctor.records.profile import Signal, Site
from fp16doctor.records.quantities import number
from fp16doctor.replay.comparison import Conclusion, PrecisionComparison
from fp16doctor.replay.generation import pooled
from fp16doctor.replay.half_storage import bad_casts, stored_in_fp16, with_casts_first
from fp16doctor.replay.progress import OnProgress
from fp16doctor.replay.reference import Reference
from fp16doctor.replay.step import StepSnapshot
from fp16doctor.replay.summaries import inner_peaks
from fp16doctor.tuning.plan import Candidate, Outcome, Suggestion
from fp16doctor.tuning.search_space import SearchSpace, Switches
from fp16doctor.tuning.suggestions import suggestions_for

# Kinds of signal that `tune` judges without the rules: peaks against --headroom, and the window by its width.
_JUDGED_APART = ("peak", "growth", "window")
# How many batches FLOPs are counted on. Several, since batches may differ in length.
_FLOP_BATCHES = 4


class TrialEvaluator:
    """Runs candidates on the model, and compares each with the FP32 reference.

    The FP32 run is made once a batch and kept, however many trials read it.
    """

    def __init__(
        self, reference: Reference, mode: str, steps: int, headroom: float, on_progress: OnProgress, dtype: str = "fp16"
    ) -> None:
        self.reference, self._steps, self._headroom = reference, steps, headroom
        # Called between batches, so that a time limit can end a trial.
        self.checkpoint: Callable[[], None] = lambda: None
        self.gives_suggestions = True
        # The signals of an earlier scan of the first batches. They stand in for the trial with nothing in FP32.
        self.scanned: tuple[Signal, ...] = ()
        # The keys of the candidates that this process has run itself, as opposed to read from a study.
        self.evaluated: set[tuple[Switches, int, bool]] = set()
        self._on_progress = on_progress
        self._stream = reference.snapshots(again=True)
        self._snapshots: list[StepSnapshot] = []
        self.space = self._measure_space(mode, dtype)

    def snapshots(self, count: int) -> list[StepSnapshot]:
        """The snapshots of the first `count` batches. Each is run in FP32 the first time that it is asked for."""
        for snapshot in itertools.islice(self._stream, max(count - len(self._snapshots), 0)):
            self._snapshots.append(self.reference.keep(snapshot))
            self._on_progress("Running FP32", len(self._snapshots), count)
        return self._snapshots[:count]

    def __call__(self, candidate: Candidate, rescale: dict[str, dict[str, float]] | None = None) -> Outcome:
        """Run one trial, with the candidate's switches in FP32 and with the map entries in `rescale`."""
        self.evaluated.add(candidate.key)
        seen, is_proof = (candidate.round + 1) * self._steps, candidate.stage == "proof"
        snapshots = self.snapshots(seen + self._steps)[seen:] if is_proof else self.snapshots(seen)
        # The headroom is meant for unseen batches to use, so the proof asks for only its square root.
        limit = HALF.largest / (math.sqrt(self._headroom) if is_proof else self._headroom)
        if self.scanned and candidate == Candidate(frozenset(), 0, "survey") and not rescale:
            faults = [one for one in self.scanned if one.kind != "peak" or one.values["peak"] > limit]
            return self._failed(faults, limit)
        comparison = PrecisionComparison(
            self.reference, dataclasses.replace(self.space.to_map(candidate.switches), rescale=rescale or {})
        )
        casts = bad_casts(stored_in_fp16(self.reference.runner, comparison.map), comparison.map.mode)
        for done, snapshot in enumerate(snapshots):
            self.checkpoint()
            self._on_progress(
                f"{'Proving' if is_proof else 'Trying'} {len(candidate.switches)} in FP32", done, len(snapshots)
            )
            comparison.examine(snapshot)
            if candidate.stage in ("follow", "check") and (casts or _has_failed(comparison, limit)):
                break
        if (candidate.stage == "check" or not self.gives_suggestions) and (
            failure := _plain_failure(comparison, limit)
        ):
            return Outcome(failure, hopeless=not all(snapshot.finite for snapshot in snapshots))
        conclusion = comparison.conclude()
        signals = with_casts_first(casts, conclusion.signals)
        if (generation := pooled(comparison.generations)) is not None and not comparison.faults:
            signals.append(Signal("generation", Site(), dataclasses.asdict(generation)))
        matches = engine.match([signal for signal in signals if signal.kind not in _JUDGED_APART], built_in_rules())
        faults = [signal for _, signal in objections(matches)]
        faults += [signal for signal in signals if signal.kind == "peak" and signal.values["peak"] > limit]
        return self._failed(faults, limit) if faults else _without_fault(comparison, conclusion)

    def _failed(self, faults: list[Signal], limit: float) -> Outcome:
        """The outcome of a trial with these faults, with the switches that might cure them."""
        hopeless = [fault for fault in faults if fault.kind in ("fp32-fault", "bad-values", "ignores-scale")]
        suggestions: list[Suggestion] = []
        guesses: list[Suggestion] = []
        for signal in faults:
            passed_on = signal.kind == "poisoned" or (signal.kind == "peak" and signal.values["input_peak"] > limit)
            if self.gives_suggestions and not passed_on and any(part is not None for part in signal.site):
                likely, wider = suggestions_for(self.space, signal, self.reason(signal))
                suggestions, guesses = suggestions + likely, guesses or wider
        first = (hopeless or faults)[0]
        peaks = {name: peak for name, peak in inner_peaks(faults).items() if name is not None}
        failure = f"{first.site}: {self.reason(first)}"
        return Outcome(failure, bool(hopeless), tuple(suggestions), tuple(guesses), {"peaks": peaks})

    def reason(self, signal: Signal) -> str:
        """Describe a signal for a trial's failure or a map's reasons, in its rule's words where it has one."""
        if signal.kind == "peak":
            return f"Reaches {number(signal.values['peak'])}, less than {self._headroom:g}× below {HALF.name}'s limit."
        found = finding_for(signal)
        return f"{found.code} {found.title}. {found.message}" if found else signal.kind

    def _measure_space(self, mode: str, dtype: str) -> SearchSpace:
        """Build the search space from each module's FLOPs and output sizes in FP32."""
        runner, snapshots = self.reference.runner, self.snapshots(2 * self._steps)
        recorder = FlopRecorder(runner.tracker)
        for snapshot in snapshots[:_FLOP_BATCHES]:
            with self.reference.at(snapshot), runner.step(snapshot, recorder=recorder) as step:
                step.forward()
        outputs = {name: kinds.get("activation") for name, kinds in self.reference.ranges.ranges().items()}
        traffic = Counter[str | None]({name: measured.count for name, measured in outputs.items() if measured})
        traffic[None] = traffic[""]
        return SearchSpace(runner.model, mode, runner.tracker.called, recorder.flops, traffic, dtype)


def _has_failed(comparison: PrecisionComparison, limit: float) -> bool:
    """Whether the batches so far already fail the trial, so that the rest can be skipped."""
    # A milder deviation may still average out over the other batches.
    gross = any(
        deviation.error > DECISIVE_ERROR and not deviation.is_sensitive for deviation in comparison.tally.deviations()
    )
    return bool(comparison.faults) or gross or comparison.history.largest() > limit


def _plain_failure(comparison: PrecisionComparison, limit: float) -> str | None:
    """A short reason why the trial fails, or None. It avoids the extra runs that locating a fault takes."""
    if comparison.faults:
        return f"{comparison.faults[0].site}: {comparison.faults[0].kind}"
    if deviations := comparison.tally.deviations():
        return f"{deviations[0].parameter} is {deviations[0].error:.0%} from FP32's."
    return f"A value reaches {number(comparison.history.largest())}." if comparison.history.largest() > limit else None


def _without_fault(comparison: PrecisionComparison, conclusion: Conclusion) -> Outcome:
    """The outcome of a trial with no fault: a pass, unless its window of loss scales is too narrow."""
    is_scaled = comparison.map.scales_loss and comparison.reference.runner.has_gradients
    window = conclusion.window if is_scaled else None
    if is_scaled and (window is None or window.width < NARROWEST_WINDOW):
        return Outcome(f"The window of loss scales is narrower than {NARROWEST_WINDOW:g}×.")
    measured = {
        "window": window and [window.min, window.max],
        "ceilings": comparison.ceilings,
        "peak": comparison.history.largest(),
        "gradient_error": comparison.tally.errors.whole_error(),
    }
    return Outcome(None, measured=measured)
