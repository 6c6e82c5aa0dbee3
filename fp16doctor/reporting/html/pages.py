"""Fills the templates. Jinja escapes every value, and the script writes only text nodes."""

import functools
from typing import Any

import jinja2

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.formats import FORMATS
from fp16doctor.records import quantities
from fp16doctor.records.profile import ModuleProfile, layers_to_show
from fp16doctor.records.report import Report
from fp16doctor.records.timing import Bench
from fp16doctor.records.tuning import Tuning
from fp16doctor.reporting import wording
from fp16doctor.reporting.html import charts


def report_page(report: Report) -> str:
    faults = [finding for finding in report.findings if finding.severity != "note"]
    # Every place that the first finding's fix applies to.
    places = dict.fromkeys(wording.place_label(finding) for finding in faults if finding.fix == faults[0].fix)
    by_size = {finding.module for finding in faults if finding.code.startswith("OV")}
    needs_scale = report.verdict == "needs-scale"
    return _render(
        "report",
        report=report,
        run=report.run,
        meaning=report.headline,
        places=list(places),
        next_step=wording.next_step(report),
        layers=_layers(report, report.modules, {finding.module for finding in faults}, by_size, report.starting_scale),
        errors=charts.errors_by_layer(report.modules, FORMATS[report.run.dtype].name),
        errors_at=f"the starting loss scale of {quantities.scale(report.starting_scale or 1)}" if needs_scale else None,
    )


def tuning_page(tuning: Tuning, path: str | None = None) -> str:
    scale = tuning.map.scaler.init_scale if tuning.map else None
    cured: set[str | None] = {*tuning.map.modules, *tuning.map.rescale} if tuning.map else set()
    return _render(
        "tuning",
        tuning=tuning,
        run=tuning.run,
        next_step=wording.after_tuning(tuning, path),
        layers=_layers(tuning, tuning.layers, cured, cured, scale),
        trials=charts.trials(tuning.history),
        curves=charts.curves(tuning.curves),
    )


def bench_page(bench: Bench) -> str:
    return _render(
        "bench", bench=bench, run=bench.run, next_step=wording.after_bench(bench), speed=charts.speed(bench.results)
    )


def _layers(
    result: Report | Tuning,
    modules: tuple[ModuleProfile, ...],
    named: set[str | None],
    marked: set[str | None],
    scale: float | None,
) -> dict[str, Any]:
    """What the scripts draw from. Only the `marked` modules get a mark, and not those that pass their values on."""
    shown, rescaled = (
        {module.name for module in layers_to_show(modules, named)},
        result.map.rescale if result.map else {},
    )
    rows = [
        {
            "name": module.name,
            "type": module.type,
            "precision": wording.cure_of(result.map, module.name)
            if result.map and module.name in rescaled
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
    environment.filters |= {"number": quantities.number, "percent": quantities.percent, "scale": quantities.scale}
    return environment
