"""Small pieces that every command's output uses."""

import io
from collections.abc import Sequence

from rich.console import Console, Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from fp16doctor.records.profile import Run
from fp16doctor.reporting.wording import circumstances, printable

COLOURS = {"error": "red", "warning": "yellow", "note": "cyan"}
BLANK = Text()


def text(value: object, style: str = "") -> Text:
    """A value as rich Text, with its control characters escaped."""
    return Text(printable(str(value)), style, overflow="fold")


def labelled(label: Text, body: RenderableType, indent: int = 0) -> RenderableType:
    """A label with a body that wraps beside it."""
    grid = Table.grid(padding=(0, 1))
    grid.add_column(no_wrap=True)
    grid.add_column(overflow="fold")
    grid.add_row(label, body)
    return Padding(grid, (0, 0, 0, indent), expand=False)


def indented(body: RenderableType, indent: int = 2) -> RenderableType:
    return Padding(body, (0, 0, 0, indent), expand=False)


def heading(word: str, colour: str, summary: str, run: Run) -> RenderableType:
    """The top of a report: a coloured word such as the verdict, the summary, how the run was made, and its caveats."""
    lines = [labelled(text(word, f"bold {colour}") + Text(" "), text(summary, "bold")), text(circumstances(run), "dim")]
    return Group(*lines, *(labelled(text("!", "yellow"), text(caveat)) for caveat in run.caveats))


def plain_table(*columns: str, right: tuple[str, ...] = ()) -> Table:
    """A table with no borders. The columns in `right` are aligned to the right."""
    table = Table(box=None, pad_edge=False, header_style="dim", padding=(0, 1))
    for column in columns:
        table.add_column(Text(column), justify="right" if column in right else "left", overflow="fold")
    return table


def unbroken(value: object, style: str = "") -> Text:
    """A line that is left for the terminal to wrap, so that it can be copied whole. It must not be inside a table."""
    return Text(printable(str(value)), style, no_wrap=True, overflow="ignore")


def next_command(advice: str, command: str | None, choices: Sequence[tuple[str, str]] = ()) -> RenderableType:
    """The end of every report. `choices` are commands, each with what it would give."""
    names = [" ".join(one.split()[:2]) for one, _ in choices]
    rows = [
        labelled(text(name.ljust(max(map(len, names))), "cyan"), text(f"gives {gain}."))
        for name, (_, gain) in zip(names, choices, strict=True)
    ]
    last = [unbroken(f"  {command}", "bold cyan")] if command else []
    return Group(*rows, *[BLANK] * bool(rows), labelled(text("Next:", "bold"), text(advice)), *last)


def as_text(renderable: RenderableType) -> str:
    """Render to a plain string, 100 columns wide and with no colour."""
    console = Console(file=(buffer := io.StringIO()), width=100, force_jupyter=False, color_system=None)
    console.print(renderable, crop=False)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
