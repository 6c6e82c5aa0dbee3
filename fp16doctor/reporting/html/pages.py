"""Fills the templates. Jinja escapes every value, and the script writes only text nodes."""

import functools
from typing import Any

import jinja2

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.formats import HALF
from fp16doctor.records import quantities
from fp16doctor.records.profile import ModuleProfile, layers_to_show
from fp16doctor.records.report import Report
from fp16doctor.records.timing import Bench
from fp16doctor.records.tuning import Tuning
from fp16doctor.reporting import wording
from fp16doctor.reporting.html import charts


def report_page(report: Report) -> str:
    flagged = {finding.module for finding in report.findings if finding.severity != "note"}
    scale = report.loss_scale.suggested if report.loss_scale else None
    return _render(
        "report",
        report=report,
        run=report.run,
        meaning=report.headline,
        next_step=wording.next_step(report),
        layers=_layers(report.modules, flagged, scale),
        errors=charts.errors_by_layer(report.modules),
    )


def tuning_page(tuning: Tuning) -> str:
    scale = tuning.map.scaler.init_scale if tuning.map else None
    return _render(
        "tuning",
        tuning=tuning,
        run=tuning.run,
        layers=_layers(tuning.layers, set(tuning.map.modules if tuning.map else ()), scale),
        trials=charts.trials(tuning.history),
        curves=charts.curves(tuning.curves),
    )


def bench_page(bench: Bench) -> str:
    return _render("bench", bench=bench, run=bench.run, speed=charts.speed(bench.results))


def _layers(modules: tuple[ModuleProfile, ...], flagged: set[str | None], scale: float | None) -> dict[str, Any]:
    shown = {module.name for module in layers_to_show(modules, flagged)}
    rows = [
        {
            "name": module.name,
            "type": module.type,
            "precision": module.precision,
            "half": module.returns_fp16,
            "layer": module.name in shown,
            "peak": module.activation.max,
            "activation": module.activation.histogram,
            "gradient": _merged(module.gradient.histogram, module.weight_gradient.histogram),
        }
        for module in modules
    ]
    limits = {
        "largest": HALF.largest,
        "normal": HALF.smallest_normal,
        "flushes": HALF.flushes_to_zero,
        "headroom": DEFAULT_HEADROOM,
    }
    return {"modules": rows, "scale": scale, "limits": limits}


def _merged(first: dict[int, int], second: dict[int, int]) -> dict[int, int]:
    return {exponent: first.get(exponent, 0) + second.get(exponent, 0) for exponent in sorted({*first, *second})}


def _render(name: str, **values: Any) -> str:
    return _environment().get_template(f"{name}.html.jinja").render(**values)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fp16doctor.reporting.html", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {"wording": wording, "largest": HALF.largest, "headroom": DEFAULT_HEADROOM}
    environment.filters |= {"number": quantities.number, "percent": quantities.percent}
    return environment
