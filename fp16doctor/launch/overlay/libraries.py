"""Redirects the libraries that open files in native code, where Python's file calls never see the path."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from .changes import Overlay
from .stand_ins import once_imported, step_into
from .view import status_of

_DATABASE = "sqlite"
# By module: a function, the position and keyword of its path argument, and how it opens the file. The last is a
# mode as `open` takes it, or the position, name and default of the argument that holds one.
_OPENERS: dict[str, list[tuple[str, int, str, Any]]] = {
    "torch": [
        ("_C.PyTorchFileWriter.__init__", 1, "", "w"),
        ("_C.PyTorchFileReader.__init__", 1, "", "r"),
        ("_C.ScriptModule.save", 1, "filename", "w"),
        ("_C.ScriptModule._save_for_mobile", 1, "filename", "w"),
        ("_C.ScriptFunction.save", 1, "filename", "w"),
        ("_C.import_ir_module", 1, "", "r"),
        ("_C._autograd._ProfilerResult.save", 1, "", "w"),
        ("distributed.FileStore.__init__", 1, "file_name", "a"),
        ("UntypedStorage.from_file", 0, "filename", (1, "shared", False)),
        ("from_file", 0, "filename", (1, "shared", False)),
    ],
    "safetensors": [("serialize_file", 1, "filename", "w"), ("safe_open", 0, "filename", "r")],
    "tokenizers": [("Tokenizer.save", 1, "path", "w"), ("Tokenizer.from_file", 0, "path", "r")],
    "sentencepiece": [("SentencePieceProcessor.LoadFromFile", 1, "arg", "r")],
    "sqlite3.dbapi2": [("connect", 0, "database", _DATABASE), ("Connection", 0, "database", _DATABASE)],
    "h5py": [("File.__init__", 1, "name", (2, "mode", "r"))],
    "cv2": [("imwrite", 0, "filename", "w"), ("imread", 0, "filename", "r"), ("VideoWriter", 0, "filename", "w")],
    "pyarrow.lib": [("memory_map", 0, "path", (1, "mode", "r")), ("OSFile", 0, "path", (1, "mode", "r"))],
    "pyarrow.ipc": [(name, 0, "sink", "w") for name in ("new_file", "new_stream")],
    "pyarrow.feather": [("write_feather", 1, "dest", "w"), ("read_table", 0, "source", "r")],
    "pyarrow.csv": [("write_csv", 1, "output_file", "w"), ("read_csv", 0, "input_file", "r")],
    "pyarrow.parquet": [
        ("ParquetWriter.__init__", 1, "where", "w"),
        ("ParquetFile.__init__", 1, "source", "r"),
        ("read_table", 0, "source", "r"),
    ],
    "torchvision.io.image": [("write_file", 0, "filename", "w"), ("read_file", 0, "path", "r")],
}


def redirect(files: Overlay) -> None:
    for module, openers in _OPENERS.items():
        for function, position, name, mode in openers:
            around = functools.partial(_with_actual_path, files, position, name, mode)
            once_imported(module, functools.partial(step_into, path=function, around=around))


def _with_actual_path(
    files: Overlay, position: int, name: str, mode: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call `original` with its path argument redirected through the overlay."""
    if not isinstance(mode, str):
        given = args[mode[0]] if len(args) > mode[0] else kwargs.get(mode[1], mode[2])
        # For torch's `from_file` it is the flag `shared`, which maps the file for writing.
        mode = given if isinstance(given, str) else "r+" if given else "r"
    if len(args) > position:
        args = (*args[:position], _actual(files, args[position], mode), *args[position + 1 :])
    elif name in kwargs:
        kwargs[name] = _actual(files, kwargs[name], mode)
    return original(*args, **kwargs)


def _actual(files: Overlay, given: Any, mode: str) -> Any:
    """Return the path that native code should open in this mode. URLs and file objects are returned unchanged."""
    if not isinstance(given, (str, bytes, os.PathLike)) or (path := os.fsdecode(given)) in ("", ":memory:"):
        return given
    if mode == _DATABASE:
        return _actual_database(files, path)
    if "://" in path:
        return given
    is_read = mode in ("r", "rb")
    try:
        entry = files.find(path, is_read=is_read)
    except OSError:
        # The folder does not exist for the script. Pass a path that is missing on the disk too, so that the library
        # raises its own error.
        return given if status_of(os.path.dirname(path) or ".") is None else os.path.join(files.root, "removed", "file")
    # Anything but a plain "w" needs the old file, if only to refuse it.
    return entry.actual if is_read else files.file_to_write(entry, mode not in ("w", "wb"), needs_folder=True)


def _actual_database(files: Overlay, name: str) -> str:
    """Redirect an SQLite path or URI. The journals hold the latest rows, so they are copied with the database."""
    from urllib.parse import quote, unquote, urlsplit

    if name.startswith("file:"):
        uri = urlsplit(name)
        if "memory" in name or not uri.path:
            return name
        actual = _actual(files, unquote(uri.path), "r" if "mode=ro" in uri.query else _DATABASE)
        return f"file:{quote(actual)}?{uri.query}"
    for journal in filter(os.path.exists, (f"{name}-wal", f"{name}-journal")):
        _actual(files, journal, "a")
    return str(_actual(files, name, "a"))
