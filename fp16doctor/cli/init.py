"""`fp16doctor init`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from fp16doctor.cli.outcomes import outcomes
from fp16doctor.cli.printing import show
from fp16doctor.errors import InputError
from fp16doctor.records.files import write_text
from fp16doctor.reporting.terminal.parts import next_command

_STARTER = Path(__file__).parents[1] / "workload" / "starter.txt"


def init(path: Annotated[Path, typer.Argument(help="The file to write.")] = Path("model.py")) -> None:
    """Write a starter model file."""
    with outcomes():
        if path.exists():
            raise InputError(f"{path} exists. Name another file, as in: fp16doctor init fp16_model.py")
        write_text(path, _STARTER.read_text(encoding="utf-8"))
        show(
            next_command(
                f"Put your own model, batches and loss in {path}, then:", f"fp16doctor scan {shlex.quote(str(path))}"
            )
        )
