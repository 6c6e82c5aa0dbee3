"""Reading small hand-edited files, and writing files whole or not at all."""

import itertools
import json
import math
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from fp16doctor.errors import InputError

StrPath = str | os.PathLike[str]


def read_text(path: StrPath, most_bytes: int) -> str:
    """A UTF-8 file's text. Raises InputError if it cannot be read, or is larger than `most_bytes`."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(most_bytes + 1)
        if len(data) > most_bytes:
            raise InputError(f"{path} is larger than the limit of {most_bytes:,} bytes.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None


def nesting(value: Any) -> int:
    """How many levels of lists and dicts a value has. It does not recurse, so any depth is safe."""
    depth, level = 0, [value]
    while level := [node for node in level if isinstance(node, (dict, list))]:
        depth += 1
        level = [item for node in level for item in (node.values() if isinstance(node, dict) else node)]
    return depth


def check_writable(path: StrPath) -> None:
    """Raise InputError if `path` cannot be written. Call it before long work, so that a bad path fails early."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"Cannot write {path}: it is a folder.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: there is no folder {target.parent}.")
    if not os.access(target.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: the folder is read-only.")


def check_outputs(outputs: list[Path | None], inputs: list[str | Path | None]) -> None:
    """Refuse, before any work, an output that cannot be written or would replace an input, an output or code."""
    taken = [Path(given).resolve() for given in inputs if given is not None]
    for path in filter(None, outputs):
        check_writable(path)
        if path.resolve() in taken or path.suffix == ".py":
            raise InputError(f"Writing {path} would overwrite another file of this run, or source code.")
        taken.append(path.resolve())


def write_text(path: StrPath, text: str, is_private: bool = False) -> None:
    """Write a file atomically, in UTF-8. With `is_private`, only its owner can read it, even while it is written."""
    check_writable(path)
    # A name that is not UTF-8 reaches Python as lone surrogates. JSON reads their escapes back as they were.
    data = text.encode("utf-8", "backslashreplace")
    if Path(path).exists() and not Path(path).is_file():
        # A pipe or a device, such as /dev/stdout, must not be replaced.
        Path(path).write_bytes(data)
        return
    target = Path(path).resolve()
    mode = 0o600 if is_private else 0o666
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if target.exists() and not is_private:
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def kept_copy(path: Path, new_text: str) -> Path | None:
    """Back up a file that `new_text` is about to replace, and return the copy's path.

    The copy is the first of `.bak`, `.bak1`, ... that is free or already holds these bytes. Returns None if there is no
    file, or it would not change.
    """
    if not path.is_file() or (old := path.read_bytes()) == new_text.encode("utf-8", "backslashreplace"):
        return None
    names = (path.with_name(f"{path.name}.bak{number or ''}") for number in itertools.count())
    copy = next(name for name in names if not os.path.lexists(name) or (name.is_file() and name.read_bytes() == old))
    return copy if copy.exists() else Path(shutil.copy2(path, copy))


def write_json(path: StrPath, value: Any) -> None:
    """Write a value as strict JSON, atomically."""
    write_text(path, json_text(value))


def json_text(value: Any) -> str:
    """A value as strict, indented JSON."""
    return json.dumps(plain(value), indent=2, ensure_ascii=False, allow_nan=False) + "\n"


def plain(value: Any) -> Any:
    """Convert a value for strict JSON: tuples become lists, and NaN and infinity become None."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(item) for item in value]
    return value
