"""`fp16doctor scan`."""

from typing import Annotated, Any

import typer

from fp16doctor.cli import last_scan, options
from fp16doctor.cli.publish import publish
from fp16doctor.cli.session import check_outputs, outcomes, progress, show_users_frames
from fp16doctor.cli.source_options import with_source_options
from fp16doctor.diagnosis.engine import diagnose
from fp16doctor.diagnosis.selection import choose
from fp16doctor.errors import CaptureError
from fp16doctor.records.map_file import dtype_for, load, mode_for


@with_source_options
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
        check_outputs([json, html], [target, map_path, loading["data"], loading["checkpoint"]])
        selection = choose(rules or (), select or (), ignore or ())
        given = load(map_path) if map_path else None
        mode, dtype = mode_for(given, mode), dtype_for(given, dtype)
        with progress() as on_progress:
            from fp16doctor.listeners.capture.loading import ScriptOptions, load_workload
            from fp16doctor.listeners.watch.runner import watch_instead
            from fp16doctor.replay.step_runner import Settings
            from fp16doctor.scanning import scan as scanning
            from fp16doctor.workload.sources import Source

            source, settings = Source(target, **loading), Settings(steps, seed, device, dtype)
            of_script = ScriptOptions(tuple(arguments or ()), is_module, is_script, skip or 0)
            try:
                workload = load_workload(source, of_script, steps, device, mode)
                report = scanning.scan(workload, settings, given, mode, selection, on_progress)
            except CaptureError as error:
                on_progress("Watching the script instead", 0, None)
                measured, crash = watch_instead(of_script.script(target), steps + of_script.skip, device, str(error))
                if crash is not None:
                    show_users_frames(crash)
                report = diagnose(measured, selection)
        last_scan.remember(source, of_script, settings, mode=mode)
        publish(report, style, json, html)
        raise typer.Exit(report.exit_status(fail_on))
