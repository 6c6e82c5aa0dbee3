"""Prints a command's result on stdout, and all else on stderr."""

import sys

from rich.console import Console, RenderableType

from fp16doctor.reporting.terminal.parts import text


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
