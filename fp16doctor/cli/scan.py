"""`fp16doctor scan`."""

from typing import Annotated

import typer

from fp16doctor.cli import last_scan, options
from fp16doctor.cli.publish import publish
from fp16doctor.cli.session import check_outputs, outcomes, progress, show_users_frames
from fp16doctor.diagnosis.engine import diagnose
from fp16doctor.diagnosis.selection import choose
from fp16doctor.errors import CaptureError
from fp16doctor.records.map_file import load, mode_for


def scan(
    target: Annotated[str, typer.Argument(help=options.TARGET_HELP)],
    arguments: options.ScriptArguments = None,
    is_module: options.IsModule = False,
    is_script: options.IsScript = False,
    skip: options.Skip = 0,
    steps: Annotated[int, typer.Option(min=1, metavar="N", help="How many batches to run.")] = 8,
    seed: Annotated[int, typer.Option(metavar="N", help="Set before the model is built.")] = 0,
    map_path: options.Map = None,
    json: options.Json = None,
    html: options.Html = None,
    device: options.Device = None,
    mode: options.Mode = None,
    data: options.Data = None,
    input_shape: options.InputShape = None,
    input_dtype: options.InputDtype = None,
    checkpoint: options.Checkpoint = None,
    rules: options.Rules = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    fail_on: options.Failing = options.FailOn.ERROR,
    style: options.Formatting = options.Format.TEXT,
) -> None:
    """Name the op and the line that FP16 breaks."""
    with outcomes():
        check_outputs([json, html], [target, map_path, data, checkpoint])
        selection = choose(rules or (), select or (), ignore or ())
        given = load(map_path) if map_path else None
        mode = mode_for(given, mode)
        with progress() as on_progress:
            from fp16doctor.execution.step_runner import Settings
            from fp16doctor.scanning.scan import profile
            from fp16doctor.scripts import loading
            from fp16doctor.watch.runner import watch_instead
            from fp16doctor.workload.sources import Source

            source, settings = Source(target, data, input_shape, input_dtype, checkpoint), Settings(steps, seed, device)
            of_script = loading.ScriptOptions(tuple(arguments or ()), is_module, is_script, skip or 0)
            try:
                measured = profile(loading.load(source, of_script, steps, device), settings, given, mode, on_progress)
            except CaptureError as error:
                on_progress("Watching the script instead", 0, None)
                measured, crash = watch_instead(of_script.script(target), steps + of_script.skip, device, str(error))
                if crash is not None:
                    show_users_frames(crash)
            report = diagnose(measured, selection)
        last_scan.remember(source, of_script, settings, mode=mode)
        publish(report, style, json, html)
        raise typer.Exit(report.exit_status(fail_on))
