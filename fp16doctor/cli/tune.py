"""`fp16doctor tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.cli import last_scan, options
from fp16doctor.cli.session import check_outputs, outcomes, progress, show
from fp16doctor.cli.source_options import with_source_options
from fp16doctor.records.files import write_json, write_text
from fp16doctor.records.map_file import dtype_for, mode_for
from fp16doctor.records.precision_map import LOSS
from fp16doctor.reporting.html import pages
from fp16doctor.reporting.terminal.tuning import render

_KEEP = f"Module names or patterns; {LOSS} is the loss code."


@with_source_options
def tune(
    target: Annotated[
        str | None, typer.Argument(help=f"{options.TARGET_HELP} Without one, that of the last scan or watch.")
    ] = None,
    arguments: options.ScriptArguments = None,
    is_module: options.IsModule = False,
    is_script: options.IsScript = False,
    skip: options.Skip = None,
    steps: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Batches for the search, 8 by default. The proof takes as many more."),
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="The same seed gives the same map. 0 by default.")] = None,
    out: Annotated[Path, Option(metavar="FILE", help="Where to write the map.")] = Path("precision_map.json"),
    json: options.Json = None,
    html: options.Html = None,
    trials: Annotated[int, Option(min=1, metavar="N", help="The most sets of modules to try.")] = 100,
    timeout: Annotated[float | None, Option(metavar="SECONDS", help="Stop searching after this long.")] = None,
    storage: Annotated[
        str | None, Option(metavar="S", help="A journal file or a database URL, to share a study.")
    ] = None,
    verify: Annotated[int, Option(min=0, metavar="STEPS", help="Then train FP32, plain FP16 and the map.")] = 0,
    headroom: Annotated[
        float, Option(metavar="X", help="How many times below FP16's limit its values must stay.")
    ] = DEFAULT_HEADROOM,
    keep_fp32: Annotated[list[str] | None, Option(metavar="NAMES", help=_KEEP)] = None,
    keep_fp16: Annotated[list[str] | None, Option(metavar="NAMES", help=_KEEP)] = None,
    rescale: Annotated[
        bool, Option("--rescale", help="Where a power of two cures a fault, use that and not FP32.")
    ] = False,
    device: options.Device = None,
    mode: options.Mode = None,
    dtype: options.Dtype = None,
    *,
    loading: dict[str, Any],
) -> None:
    """Find the fewest modules to keep in FP32, and the scaler's settings."""
    with outcomes():
        of_source = {"target": target} | loading
        given = of_source | {"dtype": dtype, "steps": steps, "seed": seed, "device": device, "mode": mode}
        of_script = {
            "arguments": arguments or None,
            "is_module": is_module or None,
            "is_script": is_script or None,
            "skip": skip,
        }
        chosen = _with_defaults(given | of_script, {} if target else last_scan.recall())
        check_outputs([out, json, html], [chosen["target"], chosen["data"], chosen["checkpoint"], storage])
        mode = mode_for(None, chosen["mode"])
        if "://" not in (storage := storage or str(last_scan.FOLDER / "studies.log")):
            # The user's file may change the folder.
            storage = str(Path(storage).absolute())
        folder = last_scan.FOLDER.absolute()
        with progress() as on_progress:
            from fp16doctor.listeners.capture.loading import ScriptOptions, load_workload
            from fp16doctor.replay.step_runner import Settings
            from fp16doctor.tuning import tuner
            from fp16doctor.workload import sources

            settings = Settings(chosen["steps"], chosen["seed"], chosen["device"], dtype_for(None, chosen["dtype"]))
            source = sources.Source(**{key: chosen[key] for key in of_source})
            script = ScriptOptions(**{key: chosen[key] for key in of_script if chosen[key] is not None})
            # The proof takes as many steps again.
            workload = load_workload(source, script, 2 * settings.steps, settings.device, mode)
            if Path(storage).parent == folder:
                last_scan.ensure_folder(folder)
            search = tuner.Options(
                mode,
                headroom,
                _names(keep_fp32),
                _names(keep_fp16),
                trials,
                timeout,
                storage,
                verify,
                rescale=rescale,
            )
            tuning = tuner.tune(workload, settings, search, on_progress)
        if tuning.map is not None:
            tuning.map.save(out)
        if json:
            write_json(json, tuning.to_dict())
        if html:
            write_text(html, pages.tuning_page(tuning, str(out)))
        show(render(tuning, str(out)))
        raise typer.Exit(int(tuning.map is None))


def _with_defaults(given: dict[str, Any], recalled: dict[str, Any]) -> dict[str, Any]:
    defaults = {"target": "model.py", "steps": 8, "seed": 0} | recalled
    return {key: defaults.get(key) if value is None else value for key, value in given.items()}


def _names(values: list[str] | None) -> tuple[str, ...]:
    return tuple(name.strip() for value in values or () for name in value.rstrip(", ").split(","))
