"""Tells the user of a scan's first error as soon as it is known, since the rest may take minutes."""

from collections.abc import Callable, Iterable

from fp16doctor.diagnosis import engine
from fp16doctor.diagnosis.selection import Selection
from fp16doctor.records.profile import Signal


class FirstFinding:
    """Call it with the signals so far. It gives `show` one line, once, for a rule that the report will show."""

    def __init__(self, selection: Selection, show: Callable[[str], None]) -> None:
        self._selection, self._show, self._is_told = selection, show, False

    def __call__(self, signals: Iterable[Signal]) -> None:
        for rule, signal in () if self._is_told else engine.match(signals, self._selection.rules):
            found = engine.finding(rule, signal)
            if rule.severity == "error" and self._selection.shows(rule, found.source or ""):
                module = f" in {found.module}" if found.module else ""
                line = f" ({found.file}:{found.line})" if found.file else ""
                self._show(f"Found {found.code}: {found.title}{module}{line}. Looking for more…")
                self._is_told = True
                return
