"""`fp16doctor rules`."""

from typing import Annotated

import typer
from rich.console import Group, RenderableType

from fp16doctor.cli import options
from fp16doctor.cli.outcomes import outcomes
from fp16doctor.cli.printing import show
from fp16doctor.diagnosis import manual
from fp16doctor.diagnosis.rule import Rule
from fp16doctor.diagnosis.selection import choose, codes
from fp16doctor.reporting.terminal.parts import BLANK, COLOURS, indented, labelled, plain_table, text


def rules(
    code: Annotated[str | None, typer.Argument(help="A code, a prefix or a name to explain.")] = None,
    folders: options.Rules = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Write the catalogue as Markdown.")] = False,
) -> None:
    """List the rules, or explain one."""
    with outcomes():
        known = choose(folders or ()).rules
        wanted = codes(known, [code or "ALL"])
        chosen = [rule for rule in known if rule.code in wanted]
        if markdown:
            typer.echo(manual.markdown(chosen), nl=False)
        else:
            show(Group(*map(_explained, chosen)) if code else _listed(chosen))


def _listed(chosen: list[Rule]) -> RenderableType:
    table = plain_table("code", "severity", "finds")
    for rule in chosen:
        table.add_row(text(rule.code, "bold"), text(rule.severity, COLOURS[rule.severity]), text(rule.title))
    return table


def _explained(rule: Rule) -> RenderableType:
    parts = [
        text(f"{rule.severity} {rule.code}", f"bold {COLOURS[rule.severity]}")
        + text(f"  {rule.title} ({rule.name})", "bold")
    ]
    body = [
        BLANK,
        text(manual.flowed(rule.explanation)),
        BLANK,
        labelled(text("Fix:", "green"), text(manual.advice(rule))),
    ]
    if rule.edits:
        body.append(labelled(text("fp16doctor fix tries to:", "green"), text(manual.edits(rule))))
    if rule.example:
        for label, snippet in (("Fails:", rule.example.failing), ("Use instead:", rule.example.corrected)):
            body += [BLANK, text(label, "dim"), indented(text(snippet.strip()), 4)]
    return Group(*parts, *body, BLANK)
