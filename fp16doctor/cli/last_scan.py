"""Stores the last scan or watch in `.fp16doctor`, so that `fix`, and a `tune` or `export` with no target, reuse it."""

import contextlib
import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

from fp16doctor.errors import InputError
from fp16doctor.records.files import read_text, write_text
from fp16doctor.records.profile import Run, Signal, Site
from fp16doctor.records.report import Report
from fp16doctor.records.request import Request

_NAME, _TUNED, _FAULT, _FILES = "last_scan.json", "last_tune.json", "fault.pt", "scanned_files.json"
_SCHEMA = 1
_MOST_BYTES = 2**22


def state_folder() -> Path:
    """The folder for this project's state: `./.fp16doctor`, or if that is not writable, one in `~/.fp16doctor`."""
    folder = Path(".fp16doctor").absolute()
    if os.access(folder if folder.is_dir() else folder.parent, os.W_OK):
        return folder
    return Path("~/.fp16doctor", hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]).expanduser()


def made_state_folder() -> Path | None:
    """Create the state folder if need be, and return it. None if it cannot be created."""
    with contextlib.suppress(OSError, RuntimeError):
        if not (folder := state_folder()).is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n", encoding="utf-8")
        return folder
    return None


def remember(request: Request, *without: str) -> None:
    """Keep a scan's request, less the options named, and forget what belonged to the scan before it."""
    _store(_NAME, request, without, forgotten=(_FILES, _TUNED, *[_FAULT] * (request.fault_file is None)))


def remember_tune(request: Request) -> None:
    """Keep the request of a `tune` that named its own target, for a bare `export`."""
    _store(_TUNED, request, (), forgotten=())


def _store(name: str, request: Request, without: tuple[str, ...], forgotten: tuple[str, ...]) -> None:
    """Write a request to the file `name`, and delete the `forgotten` files. Failures to write are ignored.

    A script's arguments may hold secrets, so only the owner can read the file.
    """
    options = {key: value for key, value in dataclasses.asdict(request).items() if key not in without}
    if (folder := made_state_folder()) is not None:
        with contextlib.suppress(OSError, InputError):
            saved = {"schema": _SCHEMA, **options.pop("loading"), **options}
            write_text(folder / name, json.dumps(saved, indent=2) + "\n", is_private=True)
            for other in forgotten:
                (folder / other).unlink(missing_ok=True)


def with_fault_file(request: Request) -> Request:
    """Add to a request the file in which `--until-fault` stores the failing step.

    The file holds a batch of the user's data, so only the owner can read it.
    """
    if (folder := made_state_folder()) is None:
        return request
    (folder / _FAULT).touch(0o600)
    file = str(folder / _FAULT)
    return dataclasses.replace(request, fault_file=file, allow_writes=(*request.allow_writes, file))


def remember_result(request: Request, run: Run) -> None:
    """Update the stored request with where the scan met a late fault, so that a bare `tune` can include that step."""
    if run.script is not None and run.mode == "inference":
        remember(dataclasses.replace(request, late_call=run.late_step or 0))
    elif request.until_fault:
        file = state_folder() / _FAULT
        is_stored = file.exists() and file.stat().st_size > 0
        remember(dataclasses.replace(request, skip=0, fault_file=str(file)) if is_stored else request)


def recall(or_tune: bool = False) -> dict[str, Any]:
    """The last scan's options by name, or {}. With `or_tune`, those of a `tune` that has named a target since."""
    files = (state_folder() / name for name in (*[_TUNED] * or_tune, _NAME))
    if (file := next(filter(Path.exists, files), None)) is None:
        return {}
    try:
        saved = json.loads(read_text(file, _MOST_BYTES))
    except json.JSONDecodeError:
        saved = None
    if not isinstance(saved, dict) or saved.get("schema") != _SCHEMA:
        raise InputError(f"Cannot read {file}. Name the model file, or scan again.")
    return saved


def file_of(request: Request) -> str | None:
    """The real path of the Python file that the request names, if it names one."""
    names = (request.target, request.target.rpartition(":")[0])
    return next((os.path.realpath(name) for name in names if not request.is_module and Path(name).is_file()), None)


class Scanned(NamedTuple):
    """How the last scan ended. `hashes` are of its target and of each file that it blames."""

    verdict: str
    steps: int
    seconds: float
    hashes: dict[str, str | None]
    # The kind, site and values of each of the report's `evidence`.
    evidence: list[Any]


def remember_files(report: Report) -> None:
    """Store the scan's outcome and the hashes of its source files, for `unchanged_scan`."""
    with contextlib.suppress(OSError, InputError):
        files = [file_of(_request(recall())), *(one.file for one in report.findings)]
        evidence = [(one.kind, one.site, one.values) for one in report.evidence]
        hashes = {os.path.realpath(file): _hash_of(file) for file in files if file}
        scanned = Scanned(report.verdict, report.run.steps, report.run.seconds, hashes, evidence)
        write_text(state_folder() / _FILES, json.dumps(scanned._asdict()) + "\n")


def unchanged_scan() -> tuple[Request, Scanned]:
    """The last scan's request and outcome. Raises InputError if none has finished, or its files have changed."""
    try:
        scanned = Scanned(**json.loads(read_text(state_folder() / _FILES, _MOST_BYTES)))
        changed = [file for file, old in scanned.hashes.items() if _hash_of(file) != old]
    except (InputError, ValueError, TypeError, AttributeError):
        raise InputError("No scan has finished in this folder. Run `fp16doctor scan train.py` first.") from None
    if changed:
        raise InputError(f"{os.path.relpath(changed[0])} has changed since the scan. Scan again.")
    return _request(recall()), scanned


def evidence_for(request: Request) -> tuple[Signal, ...]:
    """The signals that the last scan found, if it ran this very request and its files are unchanged."""
    with contextlib.suppress(InputError, ValueError, TypeError):
        scanned_request, scanned = unchanged_scan()
        if scanned_request == request:
            return tuple(Signal(kind, Site(*site), values) for kind, site, values in scanned.evidence)
    return ()


def merged_request(given: dict[str, Any], loading: dict[str, Any], recalled: dict[str, Any]) -> Request:
    """Build a Request from a command's options. One that is None takes its `recalled` value, or else its default.

    Only the names in `given` and `loading` are looked up in `recalled`.
    """

    def filled(options: dict[str, Any]) -> dict[str, Any]:
        return {name: recalled.get(name) if value is None else value for name, value in options.items()}

    fields: dict[str, Any] = {
        name: tuple(one) if isinstance(one, list) else one for name, one in filled(given).items() if one is not None
    }
    return Request(**fields, loading=filled(loading))


def _request(saved: dict[str, Any]) -> Request:
    fields = {field.name: None for field in dataclasses.fields(Request) if field.name != "loading"}
    return merged_request(fields, {name: None for name in saved if name not in {"schema", *fields}}, saved)


def _hash_of(file: str) -> str | None:
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if Path(file).is_file() else None
