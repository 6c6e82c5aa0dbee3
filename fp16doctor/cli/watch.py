"""`fp16doctor watch`."""

from functools import partial
from typing import Annotated

import typer

from fp16doctor import jobs
from fp16doctor.cli import last_scan, options
from fp16doctor.cli.launching import launched, launcher_settings
from fp16doctor.cli.outcomes import outcomes
from fp16doctor.cli.publish import publish
from fp16doctor.diagnosis.selection import choose
from fp16doctor.records.files import check_outputs
from fp16doctor.records.request import Request


def watch(
    script: Annotated[str, typer.Argument(help="Your training script, unedited.")],
    arguments: options.OwnArguments = None,
    is_module: options.IsModule = False,
    steps: Annotated[int, options.count("Stop it after this many optimizer steps.")] = 30,
    allow_writes: options.AllowWrites = None,
    json: options.Json = None,
    html: options.Html = None,
    rules: options.Rules = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    fail_on: options.Failing = options.FailOn.ERROR,
    style: options.Formatting = options.Format.TEXT,
) -> None:
    """Run your own training script for a few steps, and check its loop."""
    with outcomes():
        launched_with = launcher_settings()
        check_outputs([json, html], [script])
        request = Request(
            script,
            options.after_separator(arguments),
            is_module,
            is_script=True,
            allow_writes=tuple(allow_writes or ()),
            steps=steps,
            launched_with=launched_with,
        )
        # `steps` is not stored: it counts optimizer steps here, and is far more than a bare `tune` needs.
        last_scan.remember(request, "steps")
        selection = choose(rules or (), select or (), ignore or ())
        report = launched(partial(jobs.watch, request, selection), request)
        publish(report, style, json, html)
        raise typer.Exit(report.exit_status(fail_on))
