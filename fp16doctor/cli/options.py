"""Options that several commands share."""

import enum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fp16doctor.records.request import MAX_COUNT


class Format(enum.StrEnum):
    """How findings are written to stdout."""

    TEXT = "text"
    GITHUB = "github"


class FailOn(enum.StrEnum):
    """The mildest severity that makes the exit status 1."""

    ERROR = "error"
    WARNING = "warning"


MODEL_HELP = "A model file, FILE:ClassName, hf:NAME or a Transformers folder."
TARGET_HELP = "A training script, a model file, FILE:ClassName, hf:NAME or a Transformers folder."


def count(help: str, least: int = 1) -> Any:
    """An option that takes a whole number, from `least` to `MAX_COUNT`."""
    return Option(min=least, max=MAX_COUNT, metavar="N", help=help)


ScriptArguments = Annotated[list[str] | None, Argument(metavar="[-- ARGUMENTS]", help="A script's own, after --.")]
OwnArguments = Annotated[list[str] | None, Argument(help="Its own arguments. Ours go before the script.")]
IsModule = Annotated[bool, Option("-m", "--module", help="The script is a module's name, as for python -m.")]
IsScript = Annotated[bool, Option("--script", help="Take the file for a script, even if it could be a model file.")]
Skip = Annotated[int | None, Option(min=0, metavar="N", help="Let a script train for N optimizer steps first.")]
AllowWrites = Annotated[
    list[str] | None,
    Option(metavar="PATH", help="Let your code really write to this file or folder. All else is held back."),
]

Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Also write the result as JSON.")]
Html = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write the result as one HTML page.")]
Map = Annotated[Path | None, Option("--map", metavar="FILE", help="Run under this precision map.")]
Device = Annotated[str | None, Option(metavar="D", help="cpu, cuda or cuda:N. The default is a GPU if there is one.")]
Mode = Annotated[str | None, Option(metavar="M", help="autocast (the default), master, memory-efficient or inference.")]

Dtype = Annotated[str | None, Option(metavar="D", help="The 16-bit format to judge: fp16 (the default) or bf16.")]

Rules = Annotated[list[Path] | None, Option("--rules", metavar="DIR", help="A folder of your own rules.")]
Select = Annotated[list[str] | None, Option(metavar="CODES", help="Show only these rules: codes, prefixes or names.")]
Ignore = Annotated[list[str] | None, Option(metavar="CODES", help="Hide these rules. The verdict stays the same.")]
Failing = Annotated[FailOn, Option("--fail-on", help="The mildest finding that gives exit status 1.")]
Formatting = Annotated[Format, Option("--format", help="github writes annotations for Actions.")]


def after_separator(arguments: list[str] | None) -> tuple[str, ...]:
    """A script's own arguments, without the `--` that `scan` needs before them and `run` and `watch` allow."""
    return tuple(arguments[1:] if arguments and arguments[0] == "--" else arguments or ())
