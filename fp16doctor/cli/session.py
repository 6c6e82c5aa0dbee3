"""What every command needs around its work: progress, and turning exceptions into messages and exit statuses."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import typer
from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from fp16doctor.errors import OUT_OF_MEMORY, CaptureError, InputError, UserCodeError, is_out_of_memory
from fp16doctor.records.files import check_writable
from fp16doctor.reporting.terminal.parts import text

BAD_INPUT, UNFINISHED, INTERRUPTED = 2, 3, 130
_PACKAGE = str(Path(__file__).parents[1])


def show(renderable: RenderableType) -> None:
    console = Console(highlight=False)
    with console.capture() as captured:
        console.print(renderable)
    lines = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    sys.stdout.write(lines.encode(console.encoding, "replace").decode(console.encoding))


def complain(message: str, label: str = "error") -> None:
    Console(stderr=True, highlight=False).print(text(f"{label}: ", "bold red") + text(message), soft_wrap=True)


def show_users_frames(error: BaseException) -> None:
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [
        frame for frame in frames if not frame.filename.startswith((_PACKAGE + os.sep, "<frozen", contextlib.__file__))
    ]
    listed = "".join(traceback.format_list(theirs)).rstrip()
    Console(stderr=True, highlight=False).print(text(f"Traceback (most recent call last):\n{listed}"), soft_wrap=True)


def show_users_traceback(error: BaseException) -> None:
    show_users_frames(error)
    Console(stderr=True, highlight=False).print(
        text("".join(traceback.format_exception_only(error)).rstrip()), soft_wrap=True
    )


def check_outputs(outputs: list[Path | None], inputs: list[str | Path | None]) -> None:
    taken = [Path(given).resolve() for given in inputs if given is not None]
    for path in filter(None, outputs):
        check_writable(path)
        if path.resolve() in taken or path.suffix == ".py":
            raise InputError(f"Writing {path} would overwrite another file of this run, or source code.")
        taken.append(path.resolve())


@contextlib.contextmanager
def outcomes() -> Iterator[None]:
    try:
        yield
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        complain("No earlier file was changed. A study resumes where it stopped.", "interrupted")
        raise typer.Exit(INTERRUPTED) from None
    except InputError as error:
        if isinstance(error, (UserCodeError, CaptureError)) and error.__cause__ is not None:
            show_users_frames(error.__cause__)
        complain(str(error))
        raise typer.Exit(BAD_INPUT) from None
    except Exception as error:
        if is_out_of_memory(error):
            complain(OUT_OF_MEMORY + " No earlier file was changed.")
        elif isinstance(error, OSError):
            complain(str(error))
        else:
            traceback.print_exc()
            complain("fp16doctor could not finish. This is a bug of ours; please report it with the lines above.")
        raise typer.Exit(UNFINISHED) from None


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """On stderr, as is anything that the user's code prints, so that stdout holds only the result."""
    # Transformers' own bars would fight with ours.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    console = Console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("Starting", total=None)

    def update(stage: str, done: int, total: int | None) -> None:
        if not console.is_terminal and stage != bar.tasks[0].description:
            console.print(text(f"{stage}…"))
        bar.update(task, description=stage, completed=done, total=total)

    # The user's code may change the folder, and the outputs must go where they were asked for.
    with (
        contextlib.chdir("."),
        contextlib.redirect_stdout(sys.stderr),
        bar if console.is_terminal else contextlib.nullcontext(),
    ):
        yield update
