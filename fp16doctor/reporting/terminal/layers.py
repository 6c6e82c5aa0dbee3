"""The per-layer table, with each layer's range drawn against FP16's limits."""

import math

from rich.console import Group, RenderableType
from rich.text import Text

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.formats import FP16
from fp16doctor.records.profile import ModuleProfile, layers_to_show
from fp16doctor.records.quantities import counted, number, percent
from fp16doctor.records.report import Report
from fp16doctor.reporting.terminal.parts import plain_table, text
from fp16doctor.reporting.wording import module_label

_MOST_ROWS = 12
# Each cell of a bar is four octaves. FP16 spans 2^-24 to 2^16, with two cells drawn on either side.
_OCTAVES, _LOWEST, _OUTSIDE, _INSIDE = 4, -32, 2, 10
# The bar starts where this share of the values lies below, since any tensor has a few near zero.
_TAIL = 0.01
_FIXED_WIDTH = 46


def table(report: Report, width: int) -> RenderableType | None:
    named = {finding.module for finding in report.findings}
    layers = [row for row in layers_to_show(report.modules, named) if row.activation.max]
    if not layers:
        return None
    ranked = sorted(layers, key=lambda row: (row.name not in named, not row.returns_fp16, -(row.activation.max or 0)))
    shown = {each.name for each in ranked[:_MOST_ROWS]}
    compared = ["error"] if any(row.error is not None for row in layers) else []
    rows = plain_table("layer", "peak", "  │FP16 range│", "gradient", *compared, right=("peak", "gradient", "error"))
    for layer in (row for row in layers if row.name in shown):
        gradient = number(layer.gradient.max) if layer.gradient.max is not None else ""
        error = [percent(layer.error)] if layer.error is not None else []
        name = _shortened(module_label(layer.name), max(width - _FIXED_WIDTH, 16))
        rows.add_row(text(name), text(number(layer.activation.max or 0), _colour(layer)), bar(layer), gradient, *error)
    folded = f" {counted(len(layers) - len(shown), 'more layer')}: see --html." if len(layers) > len(shown) else ""
    return Group(rows, text(f"█ in FP16  ░ in FP32 {folded}", "dim"))


def bar(layer: ModuleProfile) -> Text:
    histogram, below, low = layer.activation.histogram, 0, 0
    for low in sorted(histogram):
        below += histogram[low]
        if below > _TAIL * sum(histogram.values()):
            break
    peak = layer.activation.max or 1.0
    cells = 2 * _OUTSIDE + _INSIDE
    high = max(math.floor(math.log2(peak)), int(FP16.largest).bit_length() if peak > FP16.largest else _LOWEST)
    first, last = (min(max((exponent - _LOWEST) // _OCTAVES, 0), cells - 1) for exponent in (low, high))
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
    return "red" if peak > FP16.largest else "yellow" if peak * DEFAULT_HEADROOM > FP16.largest else "green"


def _shortened(name: str, width: int) -> str:
    """From the middle: the front says which block, and the end which layer."""
    front = (width - 1) * 2 // 3
    return name if len(name) <= width else f"{name[:front]}…{name[front + 1 - width :]}"
