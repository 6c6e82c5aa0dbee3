"""What all commands share: printing, checking output paths, and turning exceptions into exit statuses."""

import contextlib
import signal
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import typer
from rich.console import Console, RenderableType

from fp16doctor.errors import OUT_OF_MEMORY, InputError, is_out_of_memory
from fp16doctor.launch import signals
from fp16doctor.records.files import check_writable
from fp16doctor.reporting.terminal.parts import text

BAD_INPUT, UNFINISHED = 2, 3
_SIGNS_OF_DENIAL = ("Permission denied", "CalledProcessError")
_DENIED = (
    " If another program or a native library had to write a file, that was denied, to protect yours. "
    "--allow-writes PATH lets it."
)


def show(renderable: RenderableType) -> None:
    """Print a result on stdout, with a ? for each character that its encoding lacks."""
    console = Console(highlight=False)
    with console.capture() as captured:
        console.print(renderable, crop=False)
    lines = "".join(f"{line.rstrip()}\n" for line in captured.get().splitlines())
    sys.stdout.write(lines.encode(console.encoding, "replace").decode(console.encoding))


def complain(message: str, label: str = "error") -> None:
    """Print an error on stderr, after a red label."""
    Console(stderr=True, highlight=False).print(text(f"{label}: ", "bold red") + text(message), soft_wrap=True)


def show_on_stderr(words: str) -> None:
    """Print plain words on stderr."""
    Console(stderr=True, highlight=False).print(text(words), soft_wrap=True)


def check_outputs(outputs: list[Path | None], inputs: list[str | Path | None]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input, an output or code."""
    taken = [Path(given).resolve() for given in inputs if given is not None]
    for path in filter(None, outputs):
        check_writable(path)
        if path.resolve() in taken or path.suffix == ".py":
            raise InputError(f"Writing {path} would overwrite another file of this run, or source code.")
        taken.append(path.resolve())


@contextlib.contextmanager
def outcomes(handles_signals: bool = True) -> Iterator[None]:
    """Turn exceptions into messages and exit statuses. A worker's exception has its traceback in a note."""
    try:
        with signals.raising() if handles_signals else contextlib.nullcontext():
            yield
    except typer.Exit:
        raise
    except (KeyboardInterrupt, signals.Signalled) as stop:
        complain("The command did not finish.", "interrupted")
        raise typer.Exit(128 + (stop.args[0] if isinstance(stop, signals.Signalled) else signal.SIGINT)) from None
    except Exception as error:
        notes = getattr(error, "__notes__", [])
        for note in notes:
            show_on_stderr(note)
        if isinstance(error, (InputError, OSError)):
            complain(str(error) + _DENIED * any(sign in str(error) for sign in _SIGNS_OF_DENIAL if notes))
        elif is_out_of_memory(error):
            complain(OUT_OF_MEMORY)
        else:
            show_on_stderr("" if notes else traceback.format_exc())
            complain("fp16doctor could not finish. This is a bug of ours; please report it with the lines above.")
        raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else UNFINISHED) from None
