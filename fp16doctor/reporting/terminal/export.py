"""Shows what `export` did, or what stood in its way."""

import linecache

from rich.console import Group, RenderableType

from fp16doctor.credentials import conceal
from fp16doctor.records.export import Export, Obstacle
from fp16doctor.records.profile import Site
from fp16doctor.reporting import next_steps, wording
from fp16doctor.reporting.terminal.parts import BLANK, heading, indented, labelled, next_command, text

_MOST_GROUPS = 12


def render(export: Export, out: str) -> RenderableType:
    """The result, verdict first. `out` is the folder as the user named it."""
    if export.obstacle is not None or export.evidence is None:
        return _refusal(export, export.obstacle or Obstacle(""))
    groups = wording.factor_groups(export)
    parts = [
        heading("exported", "green", f"{out} works in plain FP16. {wording.export_summary(export)}", export.run),
        BLANK,
    ]
    parts += [labelled(text(factor, "bold"), text(names, "magenta")) for factor, names in groups[:_MOST_GROUPS]]
    if len(groups) > _MOST_GROUPS:
        parts.append(text(f"README.md in the folder lists {len(groups) - _MOST_GROUPS} more.", "dim"))
    parts += [BLANK] if groups else []
    parts += [
        labelled(text(label, "bold"), text(words)) for label, words in wording.export_measurements(export.evidence)
    ]
    return Group(*parts, BLANK, next_command("Load it, with no need of fp16doctor.", wording.loading_code(export, out)))


def _refusal(export: Export, obstacle: Obstacle) -> RenderableType:
    summary = "No powers of two make these weights work in plain FP16. Nothing was written."
    parts = [heading("no export", "red", summary, export.run), BLANK, text(obstacle.reason)]
    for label, site in (("The value", obstacle.value), ("Held by", obstacle.pin)):
        if site is not None:
            parts += [BLANK, labelled(text(label, "bold"), text(site._replace(file=None), "magenta")), *_source(site)]
    return Group(*parts, BLANK, next_command(*next_steps.after_refused_export(export.run)))


def _source(site: Site) -> list[RenderableType]:
    if site.file is None or site.line is None:
        return []
    place = text(f"{wording.short_path(site.file)}:{site.line}", "blue")
    return [indented(place + text(f"   {conceal(linecache.getline(site.file, site.line).strip())}"))]
