"""Fills the templates. Jinja escapes every value, and the script writes only text nodes."""

import functools
import re
from pathlib import PurePath
from typing import Any

import jinja2
from markupsafe import Markup

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.formats import FORMATS
from fp16doctor.records import quantities
from fp16doctor.records.profile import ModuleProfile, layers_to_show
from fp16doctor.records.report import Finding, Report
from fp16doctor.records.timing import Bench
from fp16doctor.records.tuning import TrialRow, Tuning
from fp16doctor.reporting import agreement, next_steps, wording
from fp16doctor.reporting.html import charts

_LOOP = """\
import fp16doctor

precision = fp16doctor.apply(model, {map})
optimizer = precision.prepare(optimizer)
for batch in batches():
    optimizer.zero_grad()
    with precision.autocast():
        value = loss(model, batch)
    precision.scaler.scale(value).backward()
    precision.scaler.step(optimizer)
    precision.scaler.update()"""


def report_page(report: Report) -> str:
    """The page of a scan or a watch."""
    faults = [finding for finding in report.findings if finding.severity != "note"]
    # Every place that the first finding's fix applies to.
    places = dict.fromkeys((finding.module, _place(finding)) for finding in faults if finding.fix == faults[0].fix)
    by_size = {finding.module for finding in faults if finding.code.startswith("OV")}
    needs_scale = report.verdict == "needs-scale"
    layers = _layers(report, report.modules, {finding.module for finding in faults}, by_size, report.starting_scale)
    return _render(
        "report",
        report=report,
        run=report.run,
        places=list(places),
        next_step=next_steps.next_step(report),
        can_be_patched=next_steps.can_be_patched,
        layers=layers,
        linked={row["name"] for row in layers["modules"] if row["layer"] and row["peak"] is not None},
        errors=charts.errors_by_layer(report.modules),
        errors_at=f"the starting loss scale of {quantities.scale(report.starting_scale or 1)}" if needs_scale else None,
    )


def tuning_page(tuning: Tuning, path: str | None = None) -> str:
    """The page of a `tune`. `path` is where the map was written, or None if the API returned it."""
    history = _numbered(tuning.history)
    has_own_loop = tuning.map is not None and tuning.run.script is None and tuning.run.mode != "inference"
    scale = tuning.map.scaler.init_scale if tuning.map else None
    cured: set[str | None] = {*tuning.map.modules, *tuning.map.rescale} if tuning.map else set()
    return _render(
        "tuning",
        tuning=tuning,
        run=tuning.run,
        next_step=next_steps.after_tuning(tuning, path),
        layers=_layers(tuning, tuning.layers, cured, cured, scale),
        against_fp32=agreement.against_fp32(tuning),
        loop_code=_LOOP.format(map="result" if path is None else repr(path)) if has_own_loop else None,
        history=history,
        trials=charts.trials(history),
        curves=charts.curves(tuning.curves),
    )


def bench_page(bench: Bench) -> str:
    """The page of a `bench`."""
    return _render(
        "bench", bench=bench, run=bench.run, next_step=next_steps.after_bench(bench), speed=charts.speed(bench.results)
    )


def _place(finding: Finding) -> str:
    """The finding's module, or outside any module, its line."""
    if finding.module is None and finding.file:
        return f"{PurePath(finding.file).name}:{finding.line}"
    return wording.place_label(finding)


def _numbered(history: tuple[TrialRow, ...]) -> list[tuple[int, TrialRow]]:
    """Number the rows from 1. Rows that ran the same map share a number, so the highest is the count of trials."""
    numbers: dict[object, int] = {}
    return [(numbers.setdefault((row.fp32, str(row.rescale)), len(numbers) + 1), row) for row in history]


def _layers(
    result: Report | Tuning,
    modules: tuple[ModuleProfile, ...],
    named: set[str | None],
    marked: set[str | None],
    scale: float | None,
) -> dict[str, Any]:
    """The data that the page's scripts draw from.

    `named` modules get a column even if they have children. `marked` ones get a ▲ or a △ if their peak is large.
    """
    shown = {module.name for module in layers_to_show(modules, named)}
    cures = {name: wording.cure_of(result.map, name) for name in result.map.rescale} if result.map else {}
    rows = [
        {
            "name": module.name,
            "type": module.type,
            "precision": cures[module.name] + ", fp32" * (module.precision == "fp32")
            if module.name in cures
            else module.precision,
            "half": module.returns_fp16,
            "layer": module.name in shown,
            "marked": module.name in marked,
            "peak": module.activation.max,
            "gradientPeak": max(filter(None, (module.gradient.max, module.weight_gradient.max)), default=None),
            "activation": module.activation.histogram,
            "gradient": _merged(module.gradient.histogram, module.weight_gradient.histogram),
        }
        for module in modules
    ]
    half = FORMATS[result.run.dtype]
    limits = {
        "largest": half.largest,
        "normal": half.smallest_normal,
        "flushes": half.flushes_to_zero,
        "headroom": DEFAULT_HEADROOM,
    }
    window = result.loss_scale.to_dict() if result.loss_scale else None
    return {"modules": rows, "scale": scale, "window": window, "limits": limits}


def _merged(first: dict[int, int], second: dict[int, int]) -> dict[int, int]:
    return {exponent: first.get(exponent, 0) + second.get(exponent, 0) for exponent in sorted({*first, *second})}


def _breakable(text: str) -> Markup:
    """Escaped text, in which a name or a path may break onto a new line after a dot or a slash."""
    return Markup("<wbr>").join(re.split(r"(?<=/)|(?<=\.)(?=[^\d\s])|(?<=\D\.)", text))


def _render(name: str, **values: Any) -> str:
    return _environment().get_template(f"{name}.html.jinja").render(half=FORMATS[values["run"].dtype], **values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fp16doctor.reporting.html", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "headroom": DEFAULT_HEADROOM}
    environment.filters |= {"number": quantities.number, "percent": quantities.percent, "breakable": _breakable}
    return environment
