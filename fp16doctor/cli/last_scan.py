"""The last scan or watch in this folder, which a bare `tune` repeats."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any

from fp16doctor.errors import InputError
from fp16doctor.records.files import read_text, write_json

FOLDER = Path(".fp16doctor")
_FILE = FOLDER / "last_scan.json"
_SCHEMA = 1
_MOST_BYTES = 2**16


def ensure_folder(folder: Path = FOLDER) -> None:
    if not folder.is_dir():
        folder.mkdir(exist_ok=True)
        (folder / ".gitignore").write_text("*\n", encoding="utf-8")


def remember(*groups: Any, **options: Any) -> None:
    """Each group is a dataclass of options."""
    for group in groups:
        options |= dataclasses.asdict(group)
    # A read-only checkout can still be scanned.
    with contextlib.suppress(OSError, InputError):
        ensure_folder()
        write_json(_FILE, {"schema": _SCHEMA, **options})


def recall() -> dict[str, Any]:
    if not _FILE.exists():
        return {}
    try:
        saved = json.loads(read_text(_FILE, _MOST_BYTES))
    except json.JSONDecodeError:
        saved = None
    if not isinstance(saved, dict) or saved.get("schema") != _SCHEMA:
        raise InputError(f"Cannot read {_FILE}. Name the model file, or scan again.")
    return saved
