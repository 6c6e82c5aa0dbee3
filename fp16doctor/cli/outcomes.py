"""Turns the exception that ends a command into a message and an exit status."""

import contextlib
import signal
import traceback
from collections.abc import Iterator

import typer

from fp16doctor.cli.printing import complain, show_on_stderr
from fp16doctor.errors import OUT_OF_MEMORY, InputError, is_out_of_memory
from fp16doctor.launch import signals

BAD_INPUT, UNFINISHED = 2, 3
_SIGNS_OF_DENIAL = ("Permission denied", "CalledProcessError")
_DENIED = (
    " If another program or a native library had to write a file, that was denied, to protect yours. "
    "--allow-writes PATH lets it."
)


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
