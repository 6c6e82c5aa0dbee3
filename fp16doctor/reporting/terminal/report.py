"""A scan's or a watch's report: the verdict, the findings, the layers, and what to run next."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from fp16doctor.formats import judging
from fp16doctor.records.quantities import counted
from fp16doctor.records.report import Finding, Report
from fp16doctor.reporting import next_steps, wording
from fp16doctor.reporting.terminal import layers
from fp16doctor.reporting.terminal.parts import BLANK, COLOURS, heading, indented, labelled, next_command, text

_VERDICT_COLOURS = {"safe": "green", "at-risk": "yellow", "inconclusive": "yellow"}
# Of one rule's findings. The JSON and the HTML have them all.
_MOST_OF_A_KIND = 6


def render(report: Report, width: int, with_next: bool = True) -> RenderableType:
    """The whole report, for a terminal `width` columns wide. `with_next` adds the command to run next."""
    summary = f"{report.headline} ({wording.tally(report)})"
    parts = [heading(report.verdict, _VERDICT_COLOURS.get(report.verdict, "red"), summary, report.run)]
    parts += _findings(report.findings, width)
    measured = [labelled(text(label, "bold"), text(words)) for label, words in wording.measurements(report)]
    parts += [BLANK, *measured] if measured else []
    with judging(report.run.dtype):
        table = layers.table(report, width)
    if table is not None:
        parts += [BLANK, table]
    return Group(*parts, *([BLANK, next_command(*next_steps.next_step(report))] if with_next else []))


def _findings(findings: tuple[Finding, ...], width: int) -> Iterator[RenderableType]:
    seen: dict[str, int] = {}
    for finding in findings:
        seen[finding.code] = count = seen.get(finding.code, 0) + 1
        if count <= _MOST_OF_A_KIND:
            yield BLANK
            yield _finding(finding, width, with_fix=count == 1)
    for code, count in seen.items():
        if count > _MOST_OF_A_KIND:
            yield BLANK
            yield text(f"{counted(count - _MOST_OF_A_KIND, 'more finding')} of {code}: see --html or --json.", "dim")


def _finding(finding: Finding, width: int, with_fix: bool) -> RenderableType:
    title = text(f"{finding.severity} {finding.code}", f"bold {COLOURS[finding.severity]}")
    title += text(f"  {finding.title}", "bold")
    title += text(" [*]" * next_steps.can_be_patched(finding), "cyan")
    module = text(wording.place_label(finding), "magenta")
    gap = min(width, 100) - title.cell_len - module.cell_len
    lines: list[RenderableType] = [title + Text(" " * gap) + module] if gap >= 2 else [title, indented(module)]
    if finding.file:
        place = text(f"{wording.short_path(finding.file)}:{finding.line}", "blue")
        source = text(finding.source or "")
        if place.cell_len + source.cell_len + 5 <= width:
            lines.append(indented(place + Text("   ") + source))
        else:
            lines += [indented(place), indented(source, 4)]
    lines.append(indented(text(finding.message)))
    if with_fix:
        lines.append(labelled(text("Fix:", "green"), text(finding.fix), indent=2))
    return Group(*lines)
