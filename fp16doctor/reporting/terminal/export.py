"""What `export` did, for the terminal and as the folder's model card."""

import linecache
import re
from collections import defaultdict
from pathlib import PurePath

from rich.console import Group, RenderableType

from fp16doctor.credentials import conceal
from fp16doctor.formats import FP16
from fp16doctor.records.export import Evidence, Export, Obstacle
from fp16doctor.records.profile import Site
from fp16doctor.records.quantities import counted, number, percent
from fp16doctor.reporting import wording
from fp16doctor.reporting.terminal.parts import BLANK, heading, indented, labelled, next_command, text

_MOST_GROUPS = 12
_SCALED_INSIDE = (
    "Values inside the model, such as hidden states and the KV cache, may be scaled. "
    "Adapters and embeddings made for the original may not fit these weights."
)


def render(export: Export, out: str) -> RenderableType:
    """The result, verdict first. `out` is the folder as the user named it."""
    if export.obstacle is not None or export.evidence is None:
        return _refusal(export, export.obstacle or Obstacle(""))
    groups = _groups(export)
    parts = [heading("exported", "green", f"{out} works in plain FP16. {_summary(export)}", export.run), BLANK]
    parts += [labelled(text(factor, "bold"), text(names, "magenta")) for factor, names in groups[:_MOST_GROUPS]]
    if len(groups) > _MOST_GROUPS:
        parts.append(text(f"README.md in the folder lists {len(groups) - _MOST_GROUPS} more.", "dim"))
    parts += [BLANK] if groups else []
    parts += [labelled(text(label, "bold"), text(words)) for label, words in _measurements(export.evidence)]
    return Group(*parts, BLANK, next_command("Load it, with no need of fp16doctor.", _loading(export, out)))


def model_card(export: Export) -> str:
    """The folder's README. It may be published, so it names no path, argument or line of the user's."""
    header = f"---\nbase_model: {export.base_model}\n---\n\n" if export.base_model else ""
    version = export.run.versions["fp16doctor"]
    lines = [f"{header}# {export.base_model or 'A model'} for plain FP16", ""]
    lines += [f"Written by `fp16doctor export` {version}, and stored in FP16. {_summary(export)}", ""]
    lines += ["```py", _loading(export, "path/to/this/folder"), "```", ""]
    if export.exponents:
        rows = (f"| {factor} | `{names}` |" for factor, names in _groups(export))
        lines += ["## What was changed", "", "| factor | tensors |", "|---|---|", *rows, "", _SCALED_INSIDE, ""]
    lines += ["## What was measured", "", f"With torch {export.run.versions['torch']}, {export.run.numerics}.", ""]
    lines += [f"- **{label}:** {words}" for label, words in (_measurements(export.evidence) if export.evidence else [])]
    lines += [f"- {caveat}" for caveat in export.limits]
    return "\n".join([*lines, "", "The original's licence applies.", ""])


def _refusal(export: Export, obstacle: Obstacle) -> RenderableType:
    summary = "No powers of two make these weights work in plain FP16. Nothing was written."
    parts = [heading("no export", "red", summary, export.run), BLANK, text(obstacle.reason)]
    for label, site in (("The value", obstacle.value), ("Held by", obstacle.pin)):
        if site is not None:
            parts += [BLANK, labelled(text(label, "bold"), text(site._replace(file=None), "magenta")), *_source(site)]
    advice = "Scan it with --mode inference. Then `fp16doctor fix` patches the source, or a map keeps a part in FP32:"
    return Group(*parts, BLANK, next_command(advice, "fp16doctor tune"))


def _source(site: Site) -> list[RenderableType]:
    if site.file is None or site.line is None:
        return []
    place = text(f"{wording.short_path(site.file)}:{site.line}", "blue")
    return [indented(place + text(f"   {conceal(linecache.getline(site.file, site.line).strip())}"))]


def _summary(export: Export) -> str:
    if not export.exponents:
        return "No tensor needed a factor."
    also = " and the config's eps" * bool(export.config)
    return f"Powers of two were folded into {counted(len(export.exponents), 'tensor')}{also}."


def _groups(export: Export) -> list[tuple[str, str]]:
    """Each factor with its tensors. Names that differ only in their numbers are given as one pattern."""
    groups = defaultdict[tuple[int, float, str], list[str]](list)
    for name, exponent in export.exponents.items():
        groups[exponent, export.offsets.get(name, 0.0), re.sub(r"\b\d+\b", "*", name)].append(name)
    settings = [(f"{old:g} → {new:g}", f"{name}, in the config") for name, (old, new) in export.config.items()]
    return settings + [
        (
            f"× 2^{exponent}" + (f" on {offset:g} + w" if offset else ""),
            f"{pattern} ({len(names)})" if names[1:] else names[0],
        )
        for (exponent, offset, pattern), names in groups.items()
    ]


def _measurements(evidence: Evidence) -> list[tuple[str, str]]:
    unseen = f", on {counted(evidence.calls, 'call')} that the solver did not see" if evidence.calls else ""
    headroom = FP16.largest / max(evidence.peak_after, 1.0)
    peaks = f"The largest value is {number(evidence.peak_after)}"
    peaks += f", and was {number(evidence.peak_before)}" if evidence.peak_before != evidence.peak_after else ""
    return [
        ("In FP32", f"{percent(evidence.fp32_error)} from the original's outputs{unseen}."),
        ("After .half()", f"{percent(evidence.half_error)} from the original in FP32, as loaded from the folder."),
        ("Headroom", f"{number(headroom)}×. {peaks}. FP16 ends at {number(FP16.largest)}."),
    ]


def _loading(export: Export, out: str) -> str:
    """The code that loads the exported folder `out`, with a line for each of its parts."""
    lines = []
    for part, loader in export.loaders.items():
        folder = PurePath(out, part)
        plain = f"model.half().load_state_dict(safetensors.torch.load_file({str(folder / 'model.safetensors')!r}))"
        lines.append(plain if loader is None else f"{loader}.from_pretrained({str(folder)!r}).half()")
    return "\n".join(lines)
