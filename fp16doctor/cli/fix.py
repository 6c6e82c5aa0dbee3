"""`fp16doctor fix`."""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, TypeVar

import typer
from rich.console import Console

from fp16doctor import jobs
from fp16doctor.cli import last_scan
from fp16doctor.cli.launching import quietly
from fp16doctor.cli.outcomes import outcomes
from fp16doctor.cli.printing import show, show_on_stderr
from fp16doctor.diagnosis.selection import choose
from fp16doctor.fix import patch
from fp16doctor.launch.worker import Link
from fp16doctor.records.fixing import Fix, Outcome
from fp16doctor.records.observation import Fp32Results, Observation
from fp16doctor.records.report import Report
from fp16doctor.records.request import Request
from fp16doctor.reporting.terminal import fix as terminal

Result = TypeVar("Result")

# A patch is proved on this many times the scan's steps, or with `--until-fault`, its time plus these seconds.
_LONGER, _SPARE_SECONDS = 2, 10


def fix(
    apply: Annotated[bool, typer.Option("--apply", help="Write the patch to your files.")] = False,
    trials: Annotated[int, typer.Option(min=1, metavar="N", help="The most patched programs to scan.")] = 40,
) -> None:
    """Cure what the last scan found, with a few lines in your own source."""
    from fp16doctor.fix.search import Search

    with outcomes():
        request, scanned = last_scan.unchanged_scan()
        found = Search(_Program(request, scanned), last_scan.file_of(request), trials, show_on_stderr).run()
        if found.outcome is Outcome.NOTHING_TO_DO and scanned.verdict not in ("safe", found.before.verdict):
            found = dataclasses.replace(found, outcome=Outcome.NOT_REPEATED)
        is_written = apply and found.outcome is Outcome.CURED
        if is_written:
            patch.write(found.files)
            run = dataclasses.replace(found.after.run, steps=scanned.steps, seconds=scanned.seconds)
            last_scan.remember_files(dataclasses.replace(found.after, run=run))
        _show(found, is_written)
        raise typer.Exit(int(found.outcome not in (Outcome.CURED, Outcome.NOTHING_TO_DO)))


class _Program:
    """Runs the last scan's target with patched sources, for the search.

    Its scans are twice as long as the last one, so that a patch is proved on unseen steps too.
    """

    def __init__(self, request: Request, scanned: last_scan.Scanned) -> None:
        steps = _LONGER * (request.steps if request.until_fault else max(request.steps, scanned.steps))
        timeout = _LONGER * scanned.seconds + _SPARE_SECONDS if request.until_fault else request.timeout
        self._long = dataclasses.replace(request, steps=steps, timeout=timeout, fault_file=None)
        self._short = dataclasses.replace(request, until_fault=False, fault_file=None)

    def scan(self, sources: Mapping[str, bytes]) -> Report:
        return self._launched(partial(jobs.scan, self._long, None, choose()), sources)

    def observe(self, sources: Mapping[str, bytes]) -> Observation:
        return self._launched(partial(jobs.observe, self._short), sources, is_probed=True)

    def in_fp32(self, sources: Mapping[str, bytes]) -> Fp32Results:
        return self._launched(partial(jobs.in_fp32, self._short), sources)

    def _launched(self, job: Callable[[Link], Result], sources: Mapping[str, bytes], is_probed: bool = False) -> Result:
        return quietly(partial(jobs.seeded, self._long.seed, is_probed, job), self._long, sources)


def _show(found: Fix, is_written: bool) -> None:
    """Print the result and its diff. When piped, the diff keeps the files' own bytes, so `git apply` accepts it."""
    root = os.path.relpath(patch.diff_root(found.files), Path.cwd())
    show(terminal.above_the_diff(found))
    if (diff := patch.unified_diff(found.files)) and Console().is_terminal:
        show(terminal.coloured(diff))
    elif diff:
        sys.stdout.flush()
        sys.stdout.buffer.write(b"\n" + diff)
        sys.stdout.buffer.flush()
    show(terminal.below_the_diff(found, is_written, root))
