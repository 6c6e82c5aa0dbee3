"""Shows what `bench` measured."""

from rich.console import Group, RenderableType
from rich.filesize import decimal

from fp16doctor.records.timing import Bench, Timing
from fp16doctor.reporting.terminal.parts import BLANK, labelled, plain_table, text
from fp16doctor.reporting.wording import circumstances


def render(bench: Bench) -> RenderableType:
    """The timings by batch size and mode, the reasons, and last the recommendation."""
    numeric = ("batch", "step ms", "± ms", "samples/s", "memory", "speed")
    table = plain_table("batch", "mode", *numeric[1:], right=numeric)
    fp32 = {row.batch_size: row.step_ms for row in bench.results if row.mode == "fp32"}
    for row in bench.results:
        if row.status != "unsupported":
            cells = [
                str(row.batch_size) if row.mode == "fp32" else "",
                row.mode,
                *_cells(row, fp32.get(row.batch_size)),
            ]
            table.add_row(*map(text, cells), style="bold" if row.mode == bench.recommendation.mode else "")
    missing = dict.fromkeys(row.mode for row in bench.results if row.status == "unsupported")
    notes = [*bench.run.caveats, *([f"This device has no {' or '.join(missing)}."] if missing else [])]
    return Group(
        text(circumstances(bench.run), "dim"),
        *(labelled(text("!", "yellow"), text(note)) for note in notes),
        BLANK,
        table,
        BLANK,
        *(
            labelled(text("·"), text(reason))
            for reason in (*bench.recommendation.reasons, bench.recommendation.passed_over)
            if reason
        ),
        text(bench.recommendation.summary, "bold green"),
    )


def _cells(row: Timing, fp32_ms: float | None) -> list[str]:
    if row.step_ms is None:
        return [row.status.replace("-", " ")]
    speed = "NaN loss" if not row.finite else f"{fp32_ms / row.step_ms:.2f}×" if fp32_ms else ""
    timing = [
        f"{row.step_ms:,.1f}",
        "" if row.spread_ms is None else f"{row.spread_ms:,.1f}",
        f"{row.samples_per_second:,.1f}",
    ]
    return [*timing, decimal(row.peak_bytes or 0), speed]
