"""`fp16doctor export`."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fp16doctor import jobs
from fp16doctor.cli import last_scan, options
from fp16doctor.cli.launching import launched
from fp16doctor.cli.outcomes import outcomes
from fp16doctor.cli.printing import show
from fp16doctor.cli.source_options import reading_ahead, with_source_options
from fp16doctor.errors import InputError
from fp16doctor.records.export import Export
from fp16doctor.records.files import check_outputs, write_json
from fp16doctor.records.request import Request
from fp16doctor.reporting.model_card import model_card
from fp16doctor.reporting.terminal.export import render


@with_source_options
def export(
    out: Annotated[Path, Option(metavar="DIR", help="The folder to write. It must be new, or empty.")],
    target: Annotated[
        str | None,
        typer.Argument(help=f"{options.MODEL_HELP[:-1]}, or a script. Without one, that of the last scan or tune."),
    ] = None,
    arguments: options.ScriptArguments = None,
    is_module: options.IsModule = False,
    is_script: options.IsScript = False,
    allow_writes: options.AllowWrites = None,
    steps: Annotated[
        int | None, options.count("Batches for the solver, 8 by default. The proof takes as many more.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Set before the model is built. 0 by default.")] = None,
    json: options.Json = None,
    device: options.Device = None,
    *,
    loading: dict[str, Any],
) -> None:
    """Write weights that compute the same function, and work after a plain .half()."""
    with outcomes():
        given: dict[str, Any] = {"target": target, "arguments": arguments or None, "allow_writes": allow_writes or None}
        given |= {"is_module": is_module or None, "is_script": is_script or None, "skip": None, "late_call": None}
        given |= {"steps": steps, "seed": seed, "device": device, "mode": "inference"}
        recalled = {} if target else last_scan.recall(or_tune=True)
        if not (target or recalled):
            raise InputError("Nothing has been scanned in this folder. Name a model file, hf:NAME or a script.")
        request = last_scan.merged_request(given, loading, recalled)
        check_outputs([json], [request.target, request.loading["data"], request.loading["checkpoint"], out])
        folder = _checked_folder(out, request.target, json)
        with _draft_of(folder) as draft:
            job = partial(jobs.export, reading_ahead(request, 2 * request.steps), str(draft))
            allowed = Request(arguments=request.arguments, allow_writes=(*request.allow_writes, str(draft)))
            result: Export = launched(job, allowed)
            if result.obstacle is None:
                _publish(draft, folder, model_card(result))
        # The draft folder is not among the user's options.
        result = replace(result, run=replace(result.run, options=request.options()))
        if json:
            write_json(json, result.to_dict())
        show(render(result, str(out)))
        raise typer.Exit(int(result.obstacle is not None))


def _checked_folder(out: Path, target: str, json: Path | None) -> Path:
    """Resolve `--out`. Raises InputError if one rename could not put it in place, or other files would be at risk."""
    folder, source = out.resolve(), Path(target.removeprefix("hf:")).resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Nothing is overwritten, so name another.")
    if source.is_dir() and folder.is_relative_to(source):
        raise InputError(f"{out} lies in the source model's folder, which is never changed. Name another.")
    if folder == Path.cwd().resolve() or os.path.ismount(folder):
        raise InputError(f"{out} is the current folder or a mount point, so it cannot be replaced. Name one inside it.")
    if json is not None and json.resolve().is_relative_to(folder):
        raise InputError(f"{json} lies in {out}, which is for the model alone. Name a file elsewhere.")
    if not (parent := _existing_parent(folder)).is_dir() or not os.access(parent, os.W_OK):
        raise InputError(f"Cannot write {out}: {parent} is not a folder that you can write to.")
    return folder


def _existing_parent(folder: Path) -> Path:
    return next(parent for parent in folder.parents if parent.exists())


@contextlib.contextmanager
def _draft_of(folder: Path) -> Iterator[Path]:
    """Make a hidden folder on the disk of `folder`, for one rename to publish. It is deleted if it is not renamed."""
    draft = _existing_parent(folder) / f".fp16doctor-export-{uuid.uuid4().hex[:12]}"
    draft.mkdir()
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _publish(draft: Path, folder: Path, card: str) -> None:
    """Add the model card to the draft, and rename it to `folder`."""
    (draft / "README.md").write_text(card, encoding="utf-8")
    for file in draft.rglob("*.safetensors"):
        # Safetensors leaves the owner-only mode of its temporary file, which a server's account could not read.
        shutil.copymode(draft / "README.md", file)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Both calls fail, and lose nothing, if files have come into the folder meanwhile.
    if folder.exists():
        shutil.copymode(folder, draft)
        folder.rmdir()
    draft.rename(folder)
