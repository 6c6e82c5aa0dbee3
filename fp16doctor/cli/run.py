"""`fp16doctor run`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fp16doctor.cli import options
from fp16doctor.cli.session import check_outputs, outcomes, show_users_traceback
from fp16doctor.records.map_file import load


def run(
    script: Annotated[str, typer.Argument(help="Your training script, unedited.")],
    arguments: options.OwnArguments = None,
    is_module: options.IsModule = False,
    map_path: options.Map = None,
    catch: Annotated[bool, typer.Option("--catch", help="Move a part that fails in FP16 to FP32, and go on.")] = False,
    save_map: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the map, with what catch adds.")] = None,
) -> None:
    """Run your own training script with a precision map in force."""
    with outcomes():
        check_outputs([save_map], [script])
        given = load(map_path) if map_path else None
        from fp16doctor.launch.script import Script, exit_status
        from fp16doctor.listeners.run import runner

        # `scan` needs the separator, so people will type it here too.
        own = arguments[1:] if arguments and arguments[0] == "--" else arguments or []
        crash = runner.run(Script(script, tuple(own), is_module), given, catch, save_map and save_map.resolve())
        if isinstance(crash, Exception):
            show_users_traceback(crash)
        elif isinstance(crash, SystemExit) and not isinstance(crash.code, int):
            print(crash.code, file=sys.stderr)
        raise typer.Exit(exit_status(crash))
