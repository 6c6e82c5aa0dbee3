"""Launches a command's job, shows its progress, and adds to its result what was held back."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fp16doctor import credentials
from fp16doctor.cli.printing import complain
from fp16doctor.launch import landlock, launcher, supervisor
from fp16doctor.launch.worker import Link
from fp16doctor.records.export import Export
from fp16doctor.records.report import Report
from fp16doctor.records.request import Request
from fp16doctor.records.timing import Bench
from fp16doctor.records.tuning import Tuning
from fp16doctor.reporting import wording
from fp16doctor.reporting.terminal.parts import text

Result = TypeVar("Result")
Record = TypeVar("Record", bound=Report | Tuning | Bench | Export)

_NO_BACKSTOP = (
    "What your code writes through Python, torch or safetensors is held back. This system has no Landlock, so other "
    "programs that it starts, such as wget or tar, and other native libraries can still change your files."
)


class _Progress:
    """Shows a job's progress and messages on stderr, so that stdout holds only the result.

    The bar starts at the first stage that has a total. Until then the user's code is loading, and may show a prompt.
    """

    def __init__(self) -> None:
        self._console, self._stage, self._shown = Console(stderr=True, highlight=False), "", ""
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        )
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("", total=None)

    def update(self, stage: str, done: int, total: int | None) -> None:
        self._bar.update(self._task, description=stage, completed=done, total=total)
        if total is not None:
            self._bar.start()
        if stage != self._stage and not self._bar.live.is_started:
            self.show(f"{stage}…")
        self._stage = stage

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
        # A stopped script's own progress bar may have left the cursor hidden.
        self._console.show_cursor()

    def show(self, words: str) -> None:
        """Print a message unless it repeats the last one, as when several ranks raise the same exception."""
        if words != self._shown:
            self._console.print(text(words), soft_wrap=True)
        self._shown = words


def launched(job: Callable[[Link], Record], request: Request, **services: Any) -> Record:
    """Do the job in a worker process, with the user's files protected. Its result says what was held back."""
    if not landlock.version():
        complain(_NO_BACKSTOP, "note")
    result, held = with_progress(job, request, **services)
    caveats = (*result.run.caveats, *([credentials.conceal(wording.held_back(held))] if held else []))
    words = launcher.command(request.launched_with) if result.run.script else None
    run = dataclasses.replace(result.run, caveats=caveats, launcher=words, options=request.options())
    return dataclasses.replace(result, run=run)


def quietly(job: Callable[[Link], Result], request: Request, sources: Mapping[str, bytes]) -> Result:
    """Run a job that sees `sources` in place of those files, and show none of its output."""
    credentials.remember(request.arguments)
    # The overlay cannot shadow a file that passes through, so drop the allowed paths that contain a source.
    allowed = [
        path
        for path in request.allow_writes
        if not any(Path(one).is_relative_to(Path(path).expanduser().resolve()) for one in sources)
    ]
    unshown = SimpleNamespace(update=lambda *_: None, show=lambda _: None)
    return supervisor.launch(job, request.arguments, allowed, {"progress": unshown}, sources)[0]


def launcher_settings() -> dict[str, str]:
    """Return the variables set by torchrun or `accelerate launch`. On any rank but the first, exit instead."""
    found = launcher.settings()
    if launcher.is_a_later_rank():
        raise typer.Exit
    return found


def with_progress(job: Callable[[Link], Result], request: Request, **services: Any) -> tuple[Result, list[str]]:
    """Run a job in a worker with a progress bar, and return its result and the paths that were held back."""
    credentials.remember(request.arguments)
    # Transformers' own bars would fight with ours.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    progress = _Progress()
    try:
        return supervisor.launch(job, request.arguments, request.allow_writes, services | {"progress": progress})
    finally:
        progress.close()
