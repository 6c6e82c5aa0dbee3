"""Shows what `tune` found."""

import math

from rich.console import Group, RenderableType

from fp16doctor.records.quantities import number
from fp16doctor.records.tuning import Curve, Tuning
from fp16doctor.reporting import agreement, next_steps, wording
from fp16doctor.reporting.terminal.parts import BLANK, heading, indented, labelled, next_command, plain_table, text

_SPARKS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 36
_MOST_ENTRIES = 20


def render(tuning: Tuning, path: str | None) -> RenderableType:
    """The map with its reasons and what was measured under it. With the `path` it was written to, also what is next."""
    found, summary = tuning.map, wording.tuning_summary(tuning)
    if found is None:
        details = [BLANK, text(more)] if (more := wording.failure_details(tuning)) else []
        advice = [BLANK, next_command(*next_steps.after_tuning(tuning, path))] if path is not None else []
        return Group(heading("no map", "red", summary, tuning.run), *details, *advice)
    parts: list[RenderableType] = [heading("tuned", "green", summary, tuning.run), BLANK]
    cured = [name for name in found.reasons if wording.cure_of(found, name) != "fp16"]
    for name in cured[:_MOST_ENTRIES]:
        parts += [labelled(text(wording.cure_of(found, name), "bold"), text(wording.module_label(name), "magenta"))]
        parts += [indented(text(found.reasons[name], "dim"), 5)]
    if len(cured) > _MOST_ENTRIES:
        parts.append(text(f"The map lists {len(cured) - _MOST_ENTRIES} more.", "dim"))
    if (compared := agreement.against_fp32(tuning)) is not None:
        parts.append(labelled(text("Against FP32", "bold"), text(compared)))
    if found.scales_loss:
        parts.append(labelled(text("The scaler", "bold"), text(wording.scaler(found.scaler))))
    if tuning.loss_scale is not None:
        parts.append(labelled(text("Loss scales", "bold"), text(wording.why_this_start(tuning.loss_scale))))
    if (estimate := wording.time_estimate(tuning)) is not None:
        parts.append(labelled(text("An estimate", "bold"), text(estimate)))
    if tuning.curves:
        parts += [BLANK, _curves(tuning.curves)]
    for warning in tuning.warnings:
        parts += [BLANK, labelled(text("warning", "bold yellow"), text(warning))]
    if path is not None:
        parts += [BLANK, next_command(*next_steps.after_tuning(tuning, path))]
    return Group(*parts)


def _curves(curves: tuple[Curve, ...]) -> RenderableType:
    finite = [loss for curve in curves for loss in curve.losses if math.isfinite(loss)] or [0.0]
    table = plain_table("training", "loss", "last ten", "skipped", right=("last ten", "skipped"))
    for curve in curves:
        final = "raised" if curve.exception or curve.final_loss is None else number(curve.final_loss)
        line = _sparkline(curve.losses, min(finite), max(finite))
        table.add_row(wording.CURVE_NAMES[curve.name], line, final, str(curve.skipped_steps))
    return table


def _sparkline(losses: tuple[float, ...], low: float, high: float) -> str:
    stride = math.ceil(len(losses) / _CURVE_WIDTH) or 1
    means = (
        sum(part) / len(part) for start in range(0, len(losses), stride) if (part := losses[start : start + stride])
    )
    levels = ((mean - low) / (high - low or 1.0) * (len(_SPARKS) - 1) for mean in means)
    return "".join(_SPARKS[round(level)] if math.isfinite(level) else "×" for level in levels)
