"""`fp16doctor tune`."""

import dataclasses
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fp16doctor import jobs
from fp16doctor.analysis.thresholds import DEFAULT_HEADROOM
from fp16doctor.cli import last_scan, options
from fp16doctor.cli.launching import launched, launcher_settings, with_progress
from fp16doctor.cli.outcomes import outcomes
from fp16doctor.cli.printing import show
from fp16doctor.cli.source_options import reading_ahead, with_source_options
from fp16doctor.records.files import check_outputs, json_text, kept_copy, write_json, write_text
from fp16doctor.records.map_file import dtype_for, mode_for
from fp16doctor.records.precision_map import LOSS
from fp16doctor.records.request import Request
from fp16doctor.records.tuning import Tuning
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
    allow_writes: options.AllowWrites = None,
    steps: Annotated[
        int | None, options.count("Batches for the search, 8 by default. The proof takes as many more.")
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
    verify: Annotated[int, options.count("Then train FP32, plain FP16 and the map for N steps.", least=0)] = 0,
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
        given: dict[str, Any] = {"target": target, "steps": steps, "seed": seed, "device": device, "mode": mode}
        given |= {"dtype": dtype, "skip": skip, "is_module": is_module or None, "is_script": is_script or None}
        given |= {
            "arguments": arguments or None,
            "allow_writes": allow_writes or None,
            "launched_with": launcher_settings() or None,
            "fault_file": None,
            "late_call": None,
        }
        request = last_scan.merged_request(given, loading, {} if target else last_scan.recall())
        request = dataclasses.replace(request, mode=mode_for(None, request.mode), dtype=dtype_for(None, request.dtype))
        inputs = [request.target, request.loading["data"], request.loading["checkpoint"], storage]
        check_outputs([out, json, html], inputs)
        if target:
            last_scan.remember_tune(request)
        search: dict[str, Any] = {"headroom": headroom, "trials": trials, "timeout": timeout, "verify": verify}
        search |= {"rescale": rescale, "keep_fp32": _names(keep_fp32), "keep_fp16": _names(keep_fp16)}
        search |= {"evidence": last_scan.evidence_for(request)}
        tuning = _tuned(request, search, storage)
        if (found := tuning.map) is not None:
            if (copy := kept_copy(out, json_text(found.to_dict()))) is not None:
                replaced = f"{out} had another map in it, which is replaced. A copy of that one is in {copy}."
                tuning = dataclasses.replace(tuning, warnings=(*tuning.warnings, replaced))
            found.save(out)
        if json:
            write_json(json, tuning.to_dict())
        if html:
            write_text(html, pages.tuning_page(tuning, str(out)))
        show(render(tuning, str(out)))
        raise typer.Exit(int(tuning.map is None))


def _tuned(request: Request, search: dict[str, Any], storage: str | None) -> Tuning:
    """Run the search, and for a script in FP16 autocast or inference mode, prove the map by running the script."""
    from fp16doctor.tuning.storage import open_storage, quiet_optuna

    if storage is None and (folder := last_scan.made_state_folder()) is not None:
        storage = str(folder / "studies.log")
    with quiet_optuna():
        job = partial(jobs.tune, reading_ahead(request, 2 * request.steps), search)
        tuning = launched(job, request, storage=open_storage(storage))
    found = tuning.map
    if (
        found is None
        or tuning.run.script is None
        or found.dtype != "fp16"
        or found.mode not in ("autocast", "inference")
    ):
        return tuning
    proof = with_progress(partial(jobs.prove, request, found, tuning.run.needs_amp), request)[0]
    if proof.lacks_scaler and not tuning.run.needs_amp:
        tuning = dataclasses.replace(tuning, run=dataclasses.replace(tuning.run, needs_amp=True))
        proof = with_progress(partial(jobs.prove, request, found, True), request)[0]
    if proof.failure is not None and found.loss != "fp32" and LOSS not in search["keep_fp16"]:
        # A tape misses dtypes and numbers that pass through plain Python, so the real loss code can fail where its
        # replay passed. Search again with the loss in FP32.
        again = _tuned(request, search | {"keep_fp32": (*search["keep_fp32"], LOSS)}, storage)
        if again.map is not None:
            reasons = again.map.reasons | {LOSS: f"With this code in FP16, the script itself meets {proof.failure}"}
            return dataclasses.replace(again, map=dataclasses.replace(again.map, reasons=reasons))
    return tuning.after(proof)


def _names(values: list[str] | None) -> tuple[str, ...]:
    """Split the values of a repeatable option at their commas."""
    return tuple(name.strip() for value in values or () for name in value.rstrip(", ").split(","))
