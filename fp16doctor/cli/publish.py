"""Shows and saves a report, for `scan` and `watch`."""

from pathlib import Path

import typer
from rich.console import Console

from fp16doctor.cli import last_scan
from fp16doctor.cli.options import Format
from fp16doctor.cli.printing import show
from fp16doctor.records.files import write_json, write_text
from fp16doctor.records.report import Report
from fp16doctor.reporting import github
from fp16doctor.reporting.html import pages
from fp16doctor.reporting.terminal.report import render


def publish(report: Report, style: Format, json: Path | None, html: Path | None) -> None:
    """Print the report, write the files that were asked for, and store its outcome for `fix` and `tune`."""
    last_scan.remember_files(report)
    if json:
        write_json(json, report.to_dict())
    if html:
        write_text(html, pages.report_page(report))
    if style == Format.GITHUB:
        typer.echo("\n".join(github.annotations(report)))
    else:
        show(render(report, Console().width))
