"""Reads the records of a JSON file: one a line, one array of them, or one object that holds a table."""

import contextlib
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ijson

from fp16doctor.errors import InputError
from fp16doctor.workload import text_file

# Each record, after how a message points to it.
Records = Iterator[tuple[str, Any]]
IsWanted = Callable[[str], bool]

_PIECE_CHARACTERS = 2**18
# An object that is not a wrapped list is loaded whole, which takes several times its size in memory.
_MOST_BYTES_LOADED = 500_000_000
# How far into an object to look for the list that it wraps.
_TOKENS_AHEAD = 100_000
_SPLITS = {"train", "validation", "valid", "val", "dev", "eval", "test"}
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_WHOLE_TOKENS = re.compile(rf'(?:{_STRING}|[\w-]++(?=\W)|[^"\w-])*+', re.DOTALL)
_STRING_OR_NOT_FINITE = re.compile(rf"({_STRING})|NaN|-?Infinity", re.DOTALL)


def records(path: Path, is_wanted: IsWanted) -> Records:
    """The file's records. Its start gives the layout, since each JSON suffix is used for all of them."""
    start = next(_filled(path, _PIECE_CHARACTERS), "").lstrip()
    if start.startswith("["):
        return _items(path, "item")
    top = _filled(path, text_file.LONGEST_LINE)
    first = next(top, "")
    is_one_of_many = first.endswith("\n") and first.rstrip().endswith("}") and any(top)
    return _in_object(path, is_wanted) if start.startswith("{") and not is_one_of_many else _lines(path)


def _filled(path: Path, size: int) -> Iterator[str]:
    """The lines that are not blank, in pieces of at most `size` characters."""
    return filter(str.strip, text_file.pieces(path, size))


def _lines(path: Path) -> Records:
    for number, line in enumerate(text_file.lines(path), start=1):
        if line.strip():
            yield f"{path}:{number}", _loaded(path, line.rstrip(), number)


def _loaded(path: Path, text: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        below = getattr(error, "lineno", 1) - 1
        line = text.split("\n", below + 1)[below]
        cause = f"{getattr(error, 'msg', error)}, in {line.strip()[:40]!r}"
        advice = "It needs one object a line, or one array of objects."
        raise InputError(f"{path}:{first_line + below} is not valid JSON ({cause}). {advice}") from None


def _strict(path: Path) -> Iterator[bytes]:
    """The file in pieces, with null for each NaN and Infinity, which Python writes and ijson refuses."""
    rest = ""
    for piece in text_file.pieces(path, _PIECE_CHARACTERS):
        whole = found[0] if (found := _WHOLE_TOKENS.match(rest := rest + piece)) else ""
        rest = rest[len(whole) :]
        # ijson takes an empty piece for the file's end.
        if whole:
            yield _STRING_OR_NOT_FINITE.sub(lambda token: token[1] or "null", whole).encode()
    yield rest.encode()


def _items(path: Path, prefix: str) -> Records:
    """The items of the array at one of ijson's prefixes, such as `item` or `data.item`."""
    number, name = 0, prefix.replace(".", " ")
    try:
        for number, record in enumerate(ijson.items(ijson.from_iter(_strict(path)), prefix, use_float=True), start=1):
            yield f"{path}, {name} {number},", record
    except (ijson.JSONError, UnicodeError) as error:
        raise InputError(f"{path} is not valid JSON at {name} {number + 1}: {' '.join(str(error).split())}") from None


def _in_object(path: Path, is_wanted: IsWanted) -> Records:
    """The items of the list that the object wraps, as `{"data": [...]}` does, or else the rows of its table."""
    if lists := _wrapped_lists(path, is_wanted):
        return itertools.chain.from_iterable(_items(path, prefix) for prefix in lists)
    if path.stat().st_size > _MOST_BYTES_LOADED:
        cause = f"is one JSON object of over {_MOST_BYTES_LOADED:,} bytes, and wraps no list of rows with the column"
        raise InputError(f'{path} {cause}. Save it with one object a line: to_json(orient="records", lines=True).')
    document = _loaded(path, "".join(text_file.pieces(path, _PIECE_CHARACTERS)))
    table = _table(document, is_wanted)
    return iter([(f"{path}:1", document)]) if table is None else ((f"{path}, row {key},", row) for key, row in table)


def _wrapped_lists(path: Path, is_wanted: IsWanted) -> list[str]:
    """The prefixes of the lists whose rows have a wanted column. Empty if the object has such a column itself."""
    owners: dict[str, None] = {}
    # Reading the items, or the whole object, names any fault.
    with contextlib.suppress(ijson.JSONError, UnicodeError):
        for prefix, event, value in itertools.islice(ijson.parse(ijson.from_iter(_strict(path))), _TOKENS_AHEAD):
            if event == "map_key" and is_wanted(value):
                owners[prefix] = None
    lists = {prefix.partition(".")[0]: prefix for prefix in owners if prefix.partition(".")[2] == "item"}
    if "" in owners:
        return []
    if len(lists) > 1 and not lists.keys() <= _SPLITS:
        raise InputError(f"{path} has the column in several lists: {', '.join(lists)}. Save one of them by itself.")
    return list(lists.values())


def _table(document: dict[str, Any], is_wanted: IsWanted) -> Iterator[tuple[Any, Any]] | None:
    """The labelled rows of a table as pandas or `datasets` lays it out, or None if the object is itself one row."""
    columns = {name: _labelled(cells) for name, cells in document.items()}
    if wanted := [name for name in document if is_wanted(name)]:
        # By column. A list of objects is one chat.
        if not all(columns[name] and not _is_list_of(dict, document[name]) for name in wanted):
            return None
        labels = dict.fromkeys(label for name in wanted for label in columns[name])
        return ((label, {name: cells.get(label) for name, cells in columns.items()}) for label in labels)
    if _is_list_of(list, document.get("data")) and isinstance(document.get("columns"), list):
        names = list(map(str, document["columns"]))
        return enumerate((dict(zip(names, cells, strict=False)) for cells in document["data"]), start=1)
    if all(map(str.isdecimal, document)) or any(is_wanted(str(name)) for row in columns.values() for name in row):
        return iter(document.items())
    # No row has the column. The error that follows should show the columns that the rows do have.
    return next((enumerate(rows, start=1) for rows in document.values() if _is_list_of(dict, rows)), None)


def _labelled(cells: Any) -> dict[Any, Any]:
    """An object as it is, a list's items by their number, and nothing for a single value."""
    return cells if isinstance(cells, dict) else dict(enumerate(cells, start=1)) if isinstance(cells, list) else {}


def _is_list_of(kind: type, value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)
