"""`fp16doctor bench`."""

from dataclasses import replace
from functools import partial
from typing import Annotated, Any

import typer
from typer import Option

from fp16doctor import jobs
from fp16doctor.cli import options
from fp16doctor.cli.launching import launched
from fp16doctor.cli.outcomes import UNFINISHED, outcomes
from fp16doctor.cli.printing import show
from fp16doctor.cli.source_options import reading_ahead, with_source_options
from fp16doctor.errors import InputError
from fp16doctor.records.files import check_outputs, write_json, write_text
from fp16doctor.records.map_file import load
from fp16doctor.records.request import MAX_COUNT, Request
from fp16doctor.reporting.html import pages
from fp16doctor.reporting.terminal.bench import render


@with_source_options
def bench(
    target: Annotated[str, typer.Argument(help=options.MODEL_HELP)],
    map_path: options.Map = None,
    batch_sizes: Annotated[
        str,
        Option(
            metavar="SIZES", help="Such as 1,8,64. The default is the batch's own, a quarter of it and four times it."
        ),
    ] = "",
    timeout: Annotated[float, Option(min=1, metavar="SECONDS", help="The time budget.")] = 120,
    allow_writes: options.AllowWrites = None,
    json: options.Json = None,
    html: options.Html = None,
    device: options.Device = None,
    *,
    loading: dict[str, Any],
) -> None:
    """Time real training steps, and say whether FP16 pays here."""
    with outcomes():
        check_outputs([json, html], [target, map_path, loading["data"], loading["checkpoint"]])
        sizes, given = _sizes(batch_sizes), load(map_path) if map_path else None
        request = Request(target, allow_writes=tuple(allow_writes or ()), device=device, loading=loading)
        # Enough for five batches of each size, so that reading the file is not timed.
        request = reading_ahead(request, 5 * max(sizes, default=4))
        result = launched(partial(jobs.bench, request, given, sizes, timeout), request)
        result = replace(result, run=replace(result.run, map_file=str(map_path) if map_path else None))
        if json:
            write_json(json, result.to_dict())
        if html:
            write_text(html, pages.bench_page(result))
        show(render(result))
        raise typer.Exit(0 if result.run.steps else UNFINISHED)


def _sizes(text: str) -> list[int]:
    parts = text.replace(",", " ").split()
    if not all(part.isdecimal() and 0 < float(part) <= MAX_COUNT for part in parts):
        wanted = f"whole numbers from 1 to {MAX_COUNT:,}, such as 1,8,64"
        raise InputError(f"--batch-sizes is {text!r}, but must be {wanted}.")
    return [int(part) for part in parts]
