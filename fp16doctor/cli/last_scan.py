"""The last scan or watch in this folder, which a bare `tune` repeats."""

import contextlib
import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from fp16doctor.errors import InputError
from fp16doctor.records.files import read_text, write_text
from fp16doctor.records.profile import Run
from fp16doctor.records.request import Request

_NAME, _FAULT = "last_scan.json", "fault.pt"
_SCHEMA = 1
_MOST_BYTES = 2**22


def state_folder() -> Path:
    """`.fp16doctor` here, or if that cannot be written, a folder for this one in `.fp16doctor` at home."""
    folder = Path(".fp16doctor").absolute()
    if os.access(folder if folder.is_dir() else folder.parent, os.W_OK):
        return folder
    return Path("~/.fp16doctor", hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]).expanduser()


def made_state_folder() -> Path | None:
    """None if there is nowhere to keep it."""
    with contextlib.suppress(OSError, RuntimeError):
        if not (folder := state_folder()).is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".gitignore").write_text("*\n", encoding="utf-8")
        return folder
    return None


def remember(request: Request, *without: str) -> None:
    """Keep the request, less the options named. Arguments may be secret, so the file is its owner's alone."""
    options = {name: value for name, value in dataclasses.asdict(request).items() if name not in without}
    if (folder := made_state_folder()) is not None:
        with contextlib.suppress(OSError, InputError):
            saved = {"schema": _SCHEMA, **options.pop("loading"), **options}
            write_text(folder / _NAME, json.dumps(saved, indent=2) + "\n", is_private=True)
            if request.fault_file is None:
                (folder / _FAULT).unlink(missing_ok=True)


def with_fault_file(request: Request) -> Request:
    """The same request, allowed to store the step that fails. That holds a batch, so it is its owner's alone too."""
    if (folder := made_state_folder()) is None:
        return request
    (folder / _FAULT).touch(0o600)
    file = str(folder / _FAULT)
    return dataclasses.replace(request, fault_file=file, allow_writes=(*request.allow_writes, file))


def remember_result(request: Request, run: Run) -> None:
    """Add what only the scan could tell: where a late fault came."""
    if run.script is not None and run.mode == "inference":
        remember(dataclasses.replace(request, late_call=run.late_step or 0))
    elif request.until_fault:
        file = state_folder() / _FAULT
        is_stored = file.exists() and file.stat().st_size > 0
        remember(dataclasses.replace(request, skip=0, fault_file=str(file)) if is_stored else request)


def recall() -> dict[str, Any]:
    """The options that were kept, by name."""
    if not (file := state_folder() / _NAME).exists():
        return {}
    try:
        saved = json.loads(read_text(file, _MOST_BYTES))
    except json.JSONDecodeError:
        saved = None
    if not isinstance(saved, dict) or saved.get("schema") != _SCHEMA:
        raise InputError(f"Cannot read {file}. Name the model file, or scan again.")
    return saved
