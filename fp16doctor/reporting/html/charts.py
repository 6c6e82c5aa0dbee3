"""Computes the geometry of the inline SVG charts. Series differ by marker and dash, not by colour alone."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp16doctor.records.profile import ModuleProfile
from fp16doctor.records.quantities import number, percent
from fp16doctor.records.timing import BENCH_MODES, Timing
from fp16doctor.records.tuning import Curve, TrialRow
from fp16doctor.reporting.agreement import error_text
from fp16doctor.reporting.wording import CURVE_NAMES

# A chart is as wide as the page, so x is in percent. Text and markers keep their size.
_LEFT, _RIGHT = 2.0, 98.0
_TOP, _BOTTOM = 14, 236
_MOST_TICKS = 6


class Point(NamedTuple):
    """A point, with the text of its tooltip."""

    x: float
    y: float
    label: str


class Series(NamedTuple):
    """Points that share a colour and a name in the legend."""

    name: str
    points: list[Point]
    joined: bool = True
    marked: bool = True


class Axis(NamedTuple):
    """How values are placed along one side of a chart, and how its ticks are written."""

    title: str
    show: Callable[[float], str] = number
    logarithmic: bool = False
    whole: bool = False


@dataclass(frozen=True)
class Chart:
    """A chart in the page's own coordinates, ready for the template."""

    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    series: list[Series]
    bottom = _BOTTOM


class ErrorRow(NamedTuple):
    """A layer's row in the error chart: its gradient error as text, and points for that and for its noise floor."""

    name: str
    error: str
    points: list[Point]


class ErrorChart(NamedTuple):
    """A row for each layer, so that every name can be read. `kinds` is the most points that a row has."""

    rows: list[ErrorRow]
    ticks: list[tuple[float, str]]
    kinds: int


def errors_by_layer(modules: Sequence[ModuleProfile]) -> ErrorChart | None:
    """Each layer's gradient error and noise floor on one logarithmic axis, worst first. None if none was measured."""
    shares = {one.name: [one.error, *filter(None, [one.floor])] for one in modules if one.error}
    finite = [share for pair in shares.values() for share in pair if math.isfinite(share)]
    if not finite:
        return None
    place, ticks = _scale(Axis("", lambda share: f"{share * 100:g}%", logarithmic=True), finite, 10.0, 90.0)
    rows = [
        ErrorRow(name, error_text(pair[0]), [Point(min(_RIGHT, place(one)), 9, error_text(one)) for one in pair])
        for name, pair in sorted(shares.items(), key=lambda item: -item[1][0])
    ]
    return ErrorChart(rows, ticks[:: math.ceil(len(ticks) / 4)], max(map(len, shares.values())))


def trials(history: Sequence[tuple[int, TrialRow]]) -> Chart | None:
    """The share of FLOPs in FP32 of each trial, by its number."""
    series = [
        Series(
            name,
            [Point(at, row.fp32_flop_share, row.failure or "passed") for at, row in history if row.passed == passed],
            joined=False,
        )
        for name, passed in (("passed", True), ("failed", False))
    ]
    return _chart(series, Axis("trial", whole=True), Axis("matrix FLOPs in FP32", percent))


def curves(runs: Sequence[Curve]) -> Chart | None:
    """The loss by step of each run of `--verify`. A run with no finite loss stays in the legend."""
    series = []
    for run in runs:
        points = [Point(step, loss, "") for step, loss in enumerate(run.losses, start=1) if math.isfinite(loss)]
        state = " (raised)" if run.exception else " (NaN)" if len(points) < len(run.losses) else ""
        series.append(Series(CURVE_NAMES[run.name] + state, points, marked=False))
    return _chart(series, Axis("step", whole=True), Axis("loss"), keep_empty=True)


def speed(results: Sequence[Timing]) -> Chart | None:
    """Samples a second by batch size, with a line for each mode."""
    series = [
        Series(
            mode,
            [
                Point(row.batch_size, row.samples_per_second, f"{row.step_ms:,.1f} ms")
                for row in results
                if row.mode == mode and row.samples_per_second
            ],
        )
        for mode in BENCH_MODES
    ]
    return _chart(series, Axis("batch size", logarithmic=True, whole=True), Axis("samples a second", logarithmic=True))


def _chart(series: list[Series], x: Axis, y: Axis, keep_empty: bool = False) -> Chart | None:
    points = [point for line in series for point in line.points]
    if not points:
        return None
    place_x, x_ticks = _scale(x, [point.x for point in points], _LEFT, _RIGHT)
    place_y, y_ticks = _scale(y, [point.y for point in points], _BOTTOM - 6, _TOP + 6)
    placed = [
        line._replace(points=[Point(place_x(point.x), place_y(point.y), point.label) for point in line.points])
        for line in series
        if line.points or keep_empty
    ]
    return Chart(x.title, y.title, x_ticks, y_ticks, placed)


def _scale(
    axis: Axis, values: list[float], start: float, end: float
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    """A function that places a value between `start` and `end`, and each tick's place and label."""
    ticks = _ticks(axis, values)
    warp: Callable[[float], float] = math.log10 if axis.logarithmic else float
    low, high = warp(min(values + ticks)), warp(max(values + ticks))

    def place(value: float) -> float:
        return round(start + (end - start) * ((warp(value) - low) / (high - low) if high > low else 0.5), 2)

    return place, [(place(tick), axis.show(tick)) for tick in ticks]


def _ticks(axis: Axis, values: list[float]) -> list[float]:
    low, high = min(values), max(values)
    if axis.logarithmic and axis.whole:
        return sorted(set(values))
    if axis.logarithmic:
        return [10.0**power for power in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)]
    if low == high:
        return [low]
    rough = max((high - low) / _MOST_TICKS, 1.0 if axis.whole else 0.0)
    decade = 10.0 ** math.floor(math.log10(rough))
    step = next(factor * decade for factor in (1, 2, 5, 10) if factor * decade >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
