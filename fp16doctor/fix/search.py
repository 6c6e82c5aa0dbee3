"""Searches for a patch, one fault after another, and keeps only the edits that pass the proof."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from fp16doctor.analysis.thresholds import FP32_CHANGE_ALLOWED
from fp16doctor.errors import InputError
from fp16doctor.fix import proof
from fp16doctor.fix.candidates import Proposal, line_of, proposals
from fp16doctor.fix.edits.candidate import Effect
from fp16doctor.fix.patch import Patch
from fp16doctor.fix.survey import Survey
from fp16doctor.records.fixing import Cure, Fix, Outcome
from fp16doctor.records.installed import is_installed
from fp16doctor.records.observation import Line
from fp16doctor.records.quantities import percent
from fp16doctor.records.report import Finding, Report

MOST_LINES_FOR_A_FAULT = 10
# The most edits in one cure. An edit may need another, or let the program run on to a fault that it never reached.
_LONGEST_CHAIN = 8

# Identifies a fault across patches: a rule's code, and a line of the unpatched program.
Key = tuple[str, Line | None]


@dataclass(frozen=True)
class State:
    """A version of the program and its scan.

    `places` are the lines at which faults were found and edits made, numbered as in the unpatched program.
    """

    patch: Patch
    report: Report
    cures: tuple[Cure, ...] = ()
    places: tuple[Line, ...] = ()
    effects: frozenset[Effect] = frozenset()
    # How many more lines may be added for the fault that is being cured.
    lines_left: int = 0
    fp32_change: float | None = None

    def place_of(self, finding: Finding) -> Line | None:
        """The line of the unpatched program that a finding of this scan blames."""
        line = line_of(finding)
        return line and self.patch.old_line(line)

    @property
    def faults(self) -> dict[Key, Finding]:
        """The first error or warning of each rule at each unpatched line, worst first."""
        faults: dict[Key, Finding] = {}
        for finding in (one for one in self.report.findings if one.severity != "note"):
            faults.setdefault((finding.code, self.place_of(finding)), finding)
        return faults

    @property
    def errors(self) -> list[Finding]:
        return [one for one in self.faults.values() if one.severity == "error"]

    def new_faults(self, earlier: "State") -> list[Finding]:
        """The faults that `earlier` lacks.

        If `earlier` has errors, a warning of large values on an untouched line is left out, since a run that failed
        early could not have shown it.
        """
        known = earlier.faults
        new = (finding for key, finding in self.faults.items() if key not in known)
        return [one for one in new if not (earlier.errors and _is_a_margin(one) and self._is_untouched(one))]

    def _is_untouched(self, finding: Finding) -> bool:
        line = line_of(finding)
        return line is None or not self.patch.changes(line)


def _is_a_margin(finding: Finding) -> bool:
    """Whether it only warns of values that come close to overflowing."""
    return finding.severity == "warning" and finding.code.startswith("OV")


class Search:
    """Finds a patch for `program`, scanning at most `most_trials` candidates. `tell` is given lines of progress."""

    def __init__(
        self, program: proof.Program, target: str | None, most_trials: int, tell: Callable[[str], None]
    ) -> None:
        self._program, self._target, self._most_trials, self._tell = program, target, most_trials, tell
        self._fp32 = proof.Fp32Comparison(program)
        self._surveys: dict[tuple[bytes, ...], Survey] = {}
        self._visited: set[object] = set()
        self._scans: dict[tuple[bytes, ...], Report] = {}
        self._trials, self._obstacle, self._may_edit_libraries = 0, "", False

    def run(self) -> Fix:
        """Try to cure each fault in the user's own files, and if errors remain, in installed libraries too."""
        self._tell("Scanning the program as it is…")
        self._start = state = State(Patch(), self._program.scan({}))
        state = self._with_each_fault_tried(state)
        if state.errors:
            self._may_edit_libraries = True
            state = self._with_each_fault_tried(state)
        return Fix(
            _outcome(self._start, state),
            self._start.report,
            state.report,
            self._trials,
            state.cures,
            state.patch.files,
            state.fp32_change,
            Effect.CHANGES_THE_LOOP in state.effects,
            self._obstacle or None,
        )

    def _with_each_fault_tried(self, state: State) -> State:
        """The state after one attempt at each fault. Once libraries may be edited, only errors are attempted."""
        tried: set[Key] = set()
        while key := next((one for one in state.faults if one not in tried), None):
            tried.add(key)
            if not self._may_edit_libraries or state.faults[key] in state.errors:
                state = self._cured(state, state.faults[key], state, _LONGEST_CHAIN) or state
        return state

    def _cured(self, state: State, fault: Finding, base: State, edits_left: int) -> State | None:
        """A proved program without this fault, and with no fault that `base` lacks. None if none is found.

        The search is depth first: an edit that leads to a new fault is followed by up to `edits_left - 1` more. Trials
        that look like dead ends are followed up last.
        """
        visit = (tuple(state.patch.sources.values()), fault.code, state.place_of(fault), self._may_edit_libraries)
        if visit in self._visited:
            return None
        self._visited.add(visit)
        second_best: list[State] = []
        for trial in self._trials_for(state, fault, is_first=state is base):
            if not self._looks_finished(trial, base):
                second_best.append(trial)
            elif (done := self._finished(trial, base, edits_left)) is not None:
                return done
        second_best.sort(key=lambda one: (len(one.new_faults(base)), len(one.faults)))
        return next(filter(None, (self._finished(one, base, edits_left) for one in second_best)), None)

    def _looks_finished(self, trial: State, base: State) -> bool:
        """Whether to follow a trial up at once, before trying larger edits.

        False if the edited function has a new fault or still one of this rule, or if no edit applies to the worst fault
        that is left.
        """
        functions = {proof.function_at(trial.patch, place) for place in trial.places[-2:]}
        alike = (one for one in trial.faults.values() if one.code == trial.cures[-1].finding.code)
        moved_to = (trial.place_of(one) for one in (*trial.new_faults(base), *alike))
        has_moved = any(place and proof.function_at(trial.patch, place) in functions for place in moved_to)
        return not has_moved and all(one.edits for one in list(trial.faults.values())[:1])

    def _finished(self, trial: State, base: State, edits_left: int) -> State | None:
        """Prove a trial, or if it has new faults, first cure those. None if that fails."""
        if not (new := trial.new_faults(base)):
            return self._proved(trial)
        self._obstacle = f"an edit cures it, but leads to {new[0].code} ({new[0].title}), which none cures"
        return self._cured(trial, new[0], base, edits_left - 1) if edits_left > 1 else None

    def _trials_for(self, state: State, fault: Finding, is_first: bool) -> Iterator[State]:
        """Scan the proposals for a fault one at a time, and yield each patched program in which it is gone."""
        # A cast that the last edit has made necessary counts against that edit's budget of lines.
        lines_left = state.lines_left if not is_first and "narrow" in fault.edits else MOST_LINES_FOR_A_FAULT
        for proposal in self._proposals(state, fault):
            if self._trials >= self._most_trials:
                self._obstacle = f"the limit of {self._most_trials} trials was reached, which --trials raises"
                return
            # A thin margin is not worth the time that further products would take in FP32.
            is_too_dear = _is_a_margin(fault) and proposal.effect is Effect.WIDENS_PRODUCTS
            if (
                proposal.lines_added <= lines_left
                and not is_too_dear
                and (trial := self._scanned(state, fault, proposal)) is not None
            ):
                yield dataclasses.replace(trial, lines_left=lines_left - proposal.lines_added)

    def _proposals(self, state: State, fault: Finding) -> Iterator[Proposal]:
        try:
            if self._trials < self._most_trials and not (_is_a_margin(fault) and is_installed(fault.file or "")):
                yield from proposals(fault, self._survey(state), self._may_edit_libraries)
        except InputError as error:
            self._obstacle = str(error).splitlines()[0].rstrip(".")

    def _scanned(self, state: State, fault: Finding, proposal: Proposal) -> State | None:
        """The state with this proposal applied, or None if it raises, keeps the fault or takes no FP16 step."""
        patch = state.patch.with_edit(proposal.place.file, proposal.old_source, proposal.source)
        place = state.place_of(fault)
        try:
            report = self._scan(
                patch, f"for {fault.code} at {Path(fault.file or '').name}:{fault.line}. {proposal.reason}"
            )
        except proof.FAILURES:
            self._obstacle = self._obstacle or "the patched program raises"
            return None
        cure = Cure(dataclasses.replace(fault, line=place and place.number), proposal.reason)
        places = (*state.places, *filter(None, (place, state.patch.old_line(proposal.place))))
        trial = State(patch, report, (*state.cures, cure), places, state.effects | {proposal.effect})
        if (fault.code, place) in trial.faults:
            self._obstacle = self._obstacle or "the fault is still there"
        elif report.verdict == "inconclusive" or report.run.needs_amp > self._start.report.run.needs_amp:
            self._obstacle = "the patched program takes no step in FP16"
        else:
            return trial
        return None

    def _scan(self, patch: Patch, purpose: str) -> Report:
        if (key := tuple(patch.sources.values())) not in self._scans:
            self._trials += 1
            self._tell(f"Trial {self._trials}, {purpose}")
            self._scans[key] = self._program.scan(patch.sources)
        return self._scans[key]

    def _proved(self, trial: State) -> State | None:
        """The trial with its FP32 change filled in, or None if it fails a check in `proof`."""
        self._tell("Comparing it with the original…")
        with contextlib.suppress(*proof.FAILURES):
            self._obstacle = "the patched program raises"
            products = self._survey(self._start).products(), self._survey(trial).products()
            if (line := proof.widened_elsewhere(*products, trial.patch, trial.places)) is not None:
                self._obstacle = f"an edit would move the products at {line.file}:{line.number} to FP32 as well"
                return None
            change = self._fp32.change(trial.patch)
            if change is None and Effect.CHANGES_FP32 in trial.effects:
                self._obstacle = (
                    "an edit changes the FP32 result, and the program does not repeat well enough to say how much"
                )
            elif (change or 0) > FP32_CHANGE_ALLOWED and trial.effects != {Effect.CHANGES_THE_LOOP}:
                self._obstacle = f"an edit changes the FP32 result by {percent(min(change or 0, 10))}"
            else:
                self._obstacle = ""
                return dataclasses.replace(trial, fp32_change=change)
        return None

    def _survey(self, state: State) -> Survey:
        key = tuple(state.patch.sources.values())
        if key not in self._surveys:
            lines = filter(None, (line_of(one) for one in state.faults.values() if one.edits))
            likely = [self._target, *(line.file for line in lines if not is_installed(line.file))]
            self._surveys[key] = Survey(state.patch, self._program.observe, filter(None, likely))
        return self._surveys[key]


def _outcome(start: State, end: State) -> Outcome:
    if not end.cures:
        has_own = any(
            one.file and not is_installed(one.file) and not _is_a_margin(one) for one in start.faults.values()
        )
        is_faulty = start.errors or has_own or start.report.verdict == "inconclusive"
        return Outcome.NO_PATCH if is_faulty else Outcome.NOTHING_TO_DO
    if end.errors:
        return Outcome.PARTLY_CURED
    return Outcome.UPSTREAM if any(map(is_installed, end.patch.files)) else Outcome.CURED
