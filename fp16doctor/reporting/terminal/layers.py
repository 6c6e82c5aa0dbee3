"""The per-layer table, with each layer's range drawn against FP16's limits."""

import math
from collections import Counter

from rich.console import Group, RenderableType
from rich.text import Text

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.formats import FP16, HALF
from fp16doctor.records.profile import ModuleProfile, layers_to_show
from fp16doctor.records.quantities import counted, number
from fp16doctor.records.report import Report
from fp16doctor.reporting.agreement import error_text
from fp16doctor.reporting.terminal.parts import plain_table, text
from fp16doctor.reporting.wording import module_label

_MOST_ROWS = 12
# A bar's cells: those that span the format's range, and those drawn on either side. In FP16 each is four octaves.
_INSIDE, _OUTSIDE = 10, 2
# The bar starts where this share of the values lies below, since any tensor has a few near zero.
_TAIL = 0.01
_FIXED_WIDTH = 46


def table(report: Report, width: int) -> RenderableType | None:
    """The layers with a finding, and those with the largest peaks, in the model's order. None if none was measured."""
    named = {finding.module for finding in report.findings}
    layers = [row for row in layers_to_show(report.modules, named) if row.activation.max]
    if not layers:
        return None
    ranked = sorted(layers, key=lambda row: (row.name not in named, not row.returns_fp16, -(row.activation.max or 0)))
    shown = {each.name for each in ranked[:_MOST_ROWS]}
    compared = ["error"] if any(row.error is not None for row in layers) else []
    labels = _labels(sorted(shown), max(width - _FIXED_WIDTH, 16))
    rows = plain_table(
        "layer",
        "peak",
        "  │FP16 range│" if HALF == FP16 else "  │bf16 range│",
        "gradient",
        *compared,
        right=("peak", "gradient", "error"),
    )
    for layer in (row for row in layers if row.name in shown):
        gradient = number(layer.gradient.max) if layer.gradient.max is not None else ""
        error = [error_text(layer.error)] if layer.error is not None else []
        rows.add_row(
            text(labels[layer.name]),
            text(number(layer.activation.max or 0), _colour(layer)),
            bar(layer),
            gradient,
            *error,
        )
    folded = f" {counted(len(layers) - len(shown), 'more layer')}: see --html." if len(layers) > len(shown) else ""
    return Group(rows, text(f"█ in {HALF.name}  ░ in FP32 {folded}", "dim"))


def bar(layer: ModuleProfile) -> Text:
    """A layer's activations on a logarithmic scale, between two marks at the format's limits."""
    histogram, below, low = layer.activation.histogram, 0, 0
    for low in sorted(histogram):
        below += histogram[low]
        if below > _TAIL * sum(histogram.values()):
            break
    peak = layer.activation.max or 1.0
    bottom = math.log2(HALF.smallest_subnormal)
    cells = 2 * _OUTSIDE + _INSIDE
    high = max(math.floor(math.log2(peak)), int(HALF.largest).bit_length() if peak > HALF.largest else low)
    first, last = (
        min(max(int((exponent - bottom) * _INSIDE // HALF.octaves) + _OUTSIDE, 0), cells - 1)
        for exponent in (low, high)
    )
    drawn = Text(no_wrap=True)
    for cell in range(cells):
        if cell in (_OUTSIDE, _OUTSIDE + _INSIDE):
            drawn.append("│", "dim")
        filled = "█" if layer.returns_fp16 else "░"
        drawn.append(filled if first <= cell <= last else " ", _colour(layer))
    return drawn


def _colour(layer: ModuleProfile) -> str:
    peak = layer.activation.max or 0.0
    if not layer.returns_fp16:
        return "dim"
    return "red" if peak > HALF.largest else "yellow" if peak * DEFAULT_HEADROOM > HALF.largest else "green"


def _labels(names: list[str], width: int) -> dict[str, str]:
    """Shorten names to `width` by dropping their common start and then their middle, unless two would become equal."""
    labels = {name: module_label(name) for name in names}
    if max(map(len, labels.values())) > width:
        paths = [name.split(".")[:-1] for name in names]
        shared = next(
            (at for at, parts in enumerate(zip(*paths, strict=False)) if len(set(parts)) > 1), min(map(len, paths))
        )
        labels = {name: "…" * bool(shared) + ".".join(label.split(".")[shared:]) for name, label in labels.items()}
    short = {name: _shortened(label, width) for name, label in labels.items()}
    counts = Counter(short.values())
    return {name: label if counts[label] == 1 else labels[name] for name, label in short.items()}


def _shortened(name: str, width: int) -> str:
    """Cut a name in the middle, since its front says which block it is in, and its end which layer it is."""
    front = (width - 1) * 2 // 3
    return name if len(name) <= width else f"{name[:front]}…{name[front + 1 - width :]}"
