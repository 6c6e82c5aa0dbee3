"""`fp16doctor watch`."""

from typing import Annotated

import typer

from fp16doctor.cli import last_scan, options
from fp16doctor.cli.publish import publish
from fp16doctor.cli.session import check_outputs, outcomes, show_users_frames
from fp16doctor.diagnosis.engine import diagnose
from fp16doctor.diagnosis.selection import choose


def watch(
    script: Annotated[str, typer.Argument(help="Your training script, unedited.")],
    arguments: options.OwnArguments = None,
    is_module: options.IsModule = False,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="Stop it after this many optimizer steps.")] = 30,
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
        check_outputs([json, html], [script])
        selection = choose(rules or (), select or (), ignore or ())
        from fp16doctor.listeners.capture.loading import ScriptOptions
        from fp16doctor.listeners.watch import runner

        of_script = ScriptOptions(tuple(arguments or ()), is_module, is_script=True)
        watched = runner.watch(of_script.script(script), steps)
        last_scan.remember(of_script, target=script)
        if watched.crash is not None:
            show_users_frames(watched.crash)
        report = diagnose(watched.profile, selection)
        publish(report, style, json, html)
        raise typer.Exit(report.exit_status(fail_on))
