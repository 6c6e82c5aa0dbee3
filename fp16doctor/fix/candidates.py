"""The patches to try for one finding, best first."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from fp16doctor.fix import edits
from fp16doctor.fix.edits.candidate import Effect, Fault
from fp16doctor.fix.patch import lines_added
from fp16doctor.fix.survey import Survey
from fp16doctor.records.installed import is_installed
from fp16doctor.records.observation import Line
from fp16doctor.records.report import Finding

# How many lines of a fault's call stack are tried as places to edit: this many of the user's, and of libraries'.
_MOST_PLACES = 2


class Proposal(NamedTuple):
    """One candidate patch: the file's bytes before and after an edit that is made around the line `place`."""

    place: Line
    old_source: bytes
    source: bytes
    lines_added: int
    reason: str
    effect: Effect


def line_of(finding: Finding) -> Line | None:
    """The line that a finding blames, with the file's real path. None if it blames none."""
    return Line(os.path.realpath(finding.file), finding.line) if finding.file and finding.line else None


def proposals(finding: Finding, survey: Survey, with_libraries: bool) -> Iterator[Proposal]:
    """The candidate patches for a finding, made at its own line or at a call that led to it.

    Those in the user's files come first. Installed libraries are edited only `with_libraries`.
    """
    if (own := line_of(finding)) is None or not finding.edits:
        return
    places = [one for one in dict.fromkeys([own, *survey.callers(own)]) if Path(one.file).is_file()]
    for in_a_library in (False, True) if with_libraries else (False,):
        chosen = [one for one in places if is_installed(one.file) == in_a_library][:_MOST_PLACES]
        found = (one for place in chosen for one in _at(place, finding, survey, place != own))
        yield from _distinct(sorted(found, key=_preference))


def _preference(proposal: Proposal) -> tuple[int, int]:
    """The sort key: the mildest effect first, and the fewest lines among edits that widen products.

    Ties keep the order of the rule's edits, each of which yields its smallest candidate first.
    """
    return proposal.effect, proposal.lines_added if proposal.effect is Effect.WIDENS_PRODUCTS else 0


def _at(place: Line, finding: Finding, survey: Survey, is_a_caller: bool) -> Iterator[Proposal]:
    """The proposals of each of the finding's edits at one line, without those that change nothing."""
    code = survey.code(place.file)
    if (statement := code.statement_on(place.number)) is None:
        return
    fault = Fault(finding, code, place.number, statement, is_a_caller)
    for change, reason, effect in (one for name in finding.edits for one in edits.BY_NAME[name](fault)):
        if (source := change.result()) != code.source:
            yield Proposal(place, code.source, source, lines_added(code.source, source), reason, effect)


def _distinct(found: Iterable[Proposal]) -> Iterator[Proposal]:
    seen = set()
    for proposal in found:
        if proposal.source not in seen:
            seen.add(proposal.source)
            yield proposal
