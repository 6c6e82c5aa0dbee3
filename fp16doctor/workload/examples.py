"""Reads the user's own examples for a Transformers model: lines of text, a table, or JSON Lines. No row is dropped."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp16doctor.errors import InputError, suggestion

# Far more than a scan reads, so a large corpus is never loaded whole.
_MOST_ROWS = 10_000
_DELIMITERS = ",;\t|"
# As ShareGPT's format names the speakers.
_ROLES = {"human": "user", "gpt": "assistant"}

Row = tuple[int, dict[str, Any]]
# Stands for the cells of columns that share a name. That is an error only if the name is asked for.
_REPEATED = object()


class Example(NamedTuple):
    """A text, or a chat's messages, and what the model should make of it."""

    source: str | list[dict[str, Any]]
    target: str | None = None


def read_examples(path: Path, source_column: str | None = None, target_column: str | None = None) -> list[Example]:
    kind = path.suffix.lower()
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            if kind in (".csv", ".tsv", ".jsonl", ".json", ".ndjson"):
                rows = _table(path, _lines(path, file)) if kind.endswith("sv") else _records(path, _lines(path, file))
                found = (_example(path, row, source_column, target_column) for row in rows)
            elif source_column or target_column:
                raise InputError(f"{path} is read as plain text, which has no columns. Name it .csv, .tsv or .jsonl.")
            else:
                found = (Example(line.strip()) for line in _lines(path, file) if line.strip())
            examples = list(itertools.islice(found, _MOST_ROWS))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    if not examples:
        raise InputError(f"{path} holds no text.")
    return examples


def _lines(path: Path, file: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(file, start=1):
        if "\0" in line:
            raise InputError(f"{path}:{number} holds a null character, so it is not UTF-8 text. Save it as UTF-8.")
        yield line


def _table(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    lines, ahead = itertools.tee(lines)
    header = next((line for line in ahead if line.strip()), "")
    delimiter = "\t" if path.suffix.lower() == ".tsv" else max(_DELIMITERS, key=header.count)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    names, start = None, 1
    try:
        for cells in reader:
            if names is None and any(map(str.strip, cells)):
                names = cells
                repeated = {name: _REPEATED for name in names if names.count(name) > 1}
            elif names is not None and any(map(str.strip, cells)):
                if len(cells) != len(names):
                    count = f"{len(cells)} fields, and the header has {len(names)}"
                    raise InputError(f"{path}:{start} has {count}. Put quotes around a text that holds {delimiter!r}.")
                yield start, dict(zip(names, cells, strict=True)) | repeated
            start = reader.line_num + 1
    except csv.Error as error:
        advice = "Close any quote that opens there, and write a quote inside a text as two."
        raise InputError(f"{path}:{start} cannot be read: {error}. {advice}") from None


def _records(path: Path, lines: Iterator[str]) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if line.strip():
            try:
                record = json.loads(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise InputError(f"{path}:{number} is not valid JSON ({error}). It needs one object a line.") from None
            if not isinstance(record, dict):
                raise InputError(f"{path}:{number} is not a JSON object. It needs one object a line.")
            yield number, record


def _example(path: Path, row: Row, source_column: str | None, target_column: str | None) -> Example:
    place, fields = f"{path}:{row[0]}", row[1]
    source = _cell(place, fields, [source_column] if source_column else ["text", "messages", "conversations"])
    target = str(_cell(place, fields, [target_column])).strip() if target_column else None
    if isinstance(source, dict):
        raise InputError(f"{place} has an object where a text or a list of messages should be.")
    return Example(
        [_message(place, one) for one in source] if isinstance(source, list) else str(source).strip(), target
    )


def _cell(place: str, fields: dict[str, Any], wanted: list[str]) -> Any:
    """A column's exact name comes first, and then any spelling of it."""
    names = {name.strip().casefold(): name for name in reversed(fields)} | {name: name for name in fields}
    name = next((names[key] for asked in wanted for key in (asked, asked.strip().casefold()) if key in names), None)
    if name is None:
        hint = suggestion(wanted[0], fields) or " Name yours with --source-column."
        raise InputError(f"{place} has no column {wanted[0]!r}, only {', '.join(map(repr, fields))}.{hint}")
    if fields[name] is _REPEATED:
        raise InputError(f"{place} has more than one column {name!r}. Rename all but one.")
    if fields[name] in (None, []) or not str(fields[name]).strip():
        raise InputError(f"{place} has an empty or null {name!r}. Fill it in, or remove that row.")
    return fields[name]


def _message(place: str, message: Any) -> dict[str, Any]:
    if isinstance(message, dict) and "from" in message and "value" in message:
        message = {"role": _ROLES.get(message["from"], message["from"]), "content": message["value"]}
    if (
        not isinstance(message, dict)
        or "role" not in message
        or (message.get("content") is None and "tool_calls" not in message)
    ):
        raise InputError(f'{place}: each message needs a "role" and a "content" that is not null.')
    return message
