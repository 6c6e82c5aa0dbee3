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
from fp16doctor.records.request import Request

_NAME = "last_scan.json"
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
