"""`fp16doctor scan`."""

import dataclasses
import math
from functools import partial
from typing import Annotated, Any

import typer

from fp16doctor import jobs
from fp16doctor.cli import last_scan, options
from fp16doctor.cli.launching import launched, launcher_settings
from fp16doctor.cli.outcomes import outcomes
from fp16doctor.cli.publish import publish
from fp16doctor.cli.source_options import reading_ahead, with_source_options
from fp16doctor.diagnosis.selection import choose
from fp16doctor.errors import InputError
from fp16doctor.records.files import check_outputs
from fp16doctor.records.map_file import dtype_for, load, mode_for
from fp16doctor.records.request import Request


@with_source_options
def scan(
    target: Annotated[str, typer.Argument(help=options.TARGET_HELP)],
    arguments: options.ScriptArguments = None,
    is_module: options.IsModule = False,
    is_script: options.IsScript = False,
    skip: options.Skip = 0,
    until_fault: Annotated[
        bool, typer.Option("--until-fault", help="Let a script train until its first fault, and examine that step.")
    ] = False,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="Stop waiting for a script after this long, and judge it then."),
    ] = None,
    allow_writes: options.AllowWrites = None,
    steps: Annotated[int, options.count("How many batches, or steps of a script, to run.")] = 8,
    seed: Annotated[int, typer.Option(metavar="N", help="Set before the model is built.")] = 0,
    map_path: options.Map = None,
    json: options.Json = None,
    html: options.Html = None,
    device: options.Device = None,
    mode: options.Mode = None,
    dtype: options.Dtype = None,
    rules: options.Rules = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    fail_on: options.Failing = options.FailOn.ERROR,
    style: options.Formatting = options.Format.TEXT,
    *,
    loading: dict[str, Any],
) -> None:
    """Name the op and the line that FP16 breaks."""
    with outcomes():
        launched_with = launcher_settings()
        check_outputs([json, html], [target, map_path, loading["data"], loading["checkpoint"]])
        given = load(map_path) if map_path else None
        mode, dtype = mode_for(given, mode), dtype_for(given, dtype)
        request = Request(
            target,
            tuple(arguments or ()),
            is_module,
            is_script,
            skip=skip or 0,
            allow_writes=tuple(allow_writes or ()),
            steps=steps,
            seed=seed,
            device=device,
            mode=mode,
            dtype=dtype,
            loading=loading,
            until_fault=until_fault,
            timeout=timeout,
            launched_with=launched_with,
        )
        if timeout is not None and not 0 < timeout < math.inf:
            raise InputError(f"--timeout is {timeout:g}, but must be a number of seconds above 0.")
        # Stored first, so that after a failed scan a bare `tune` does not take an earlier target.
        last_scan.remember(request)
        selection = choose(rules or (), select or (), ignore or ())
        launch = last_scan.with_fault_file(request) if until_fault else request
        report = launched(partial(jobs.scan, reading_ahead(launch, steps), given, selection), launch)
        last_scan.remember_result(request, report.run)
        report = dataclasses.replace(report, run=dataclasses.replace(report.run, map_file=str(map_path or "") or None))
        publish(report, style, json, html)
        raise typer.Exit(report.exit_status(fail_on))
