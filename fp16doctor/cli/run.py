"""`fp16doctor run`."""

import atexit
import sys
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from fp16doctor import credentials
from fp16doctor.cli import options
from fp16doctor.cli.outcomes import BAD_INPUT, outcomes
from fp16doctor.cli.printing import complain
from fp16doctor.errors import users_traceback
from fp16doctor.launch import processes
from fp16doctor.launch.script import Script, exit_status
from fp16doctor.records.files import check_outputs
from fp16doctor.records.map_file import load


def run(
    script: Annotated[str, typer.Argument(help="Your training script, unedited.")],
    arguments: options.OwnArguments = None,
    is_module: options.IsModule = False,
    map_path: options.Map = None,
    amp: Annotated[
        bool, typer.Option("--amp", help="Train an FP32 or bfloat16 script in FP16, with a scaler.")
    ] = False,
    catch: Annotated[bool, typer.Option("--catch", help="Move a part that fails in FP16 to FP32, and go on.")] = False,
    save_map: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the map, with what catch adds.")] = None,
) -> None:
    """Run your own training script with a precision map in force."""
    # The script runs in this very process, so that its signals and its exit status are its own.
    with outcomes(handles_signals=False):
        check_outputs([save_map], [script])
        given = load(map_path) if map_path else None
        from fp16doctor.listeners.run import process

        own = options.after_separator(arguments)
        credentials.remember(own)
        save_to, hook = save_map and save_map.resolve(), sys.excepthook
        crash = process.run(Script(script, own, is_module), given, catch, amp, save_to, _refuse, atexit.register)
    _end_as_python_does(crash, hook)


class Interrupted(BaseException):
    """Carries the script's KeyboardInterrupt past Typer, which would turn it into an exit status."""


def _end_as_python_does(crash: BaseException | None, stock_hook: object) -> NoReturn:
    """Print the script's exception and exit as Python would. If the script has set `sys.excepthook`, that prints."""
    if isinstance(crash, SystemExit):
        if not isinstance(crash.code, int):
            print(credentials.conceal(str(crash.code)), file=sys.stderr)
    elif crash is not None and sys.excepthook is not stock_hook:
        sys.excepthook(type(crash), crash, crash.__traceback__)
    elif crash is not None:
        print(users_traceback(crash), file=sys.stderr)
    raise Interrupted if isinstance(crash, KeyboardInterrupt) else typer.Exit(exit_status(crash))


def _refuse(reason: str) -> NoReturn:
    """Print an error and exit at once, from inside the script.

    An exception would run the script's `finally`, which might save an untrained model over a good one.
    """
    complain(reason)
    processes.exit_now(BAD_INPUT)
