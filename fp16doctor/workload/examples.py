"""Makes examples for a Transformers model from the file given with `--data`: texts, pairs or chats."""

import ast
import contextlib
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp16doctor.errors import InputError, suggestion
from fp16doctor.workload import text_file
from fp16doctor.workload.rows import READERS, REPEATED, Row, folded

Chat = list[dict[str, Any]]

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
# The columns that are taken when none is named, each with that of its target. The last two are TRL's and Alpaca's.
_USUAL_COLUMNS = dict.fromkeys(("text", *_CHAT_COLUMNS)) | {"prompt": "completion", "instruction": "output"}
# By folded name, the roles as chat templates spell them. The last two are ShareGPT's.
_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"human": "user", "gpt": "assistant"}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
# A Python string, or the place between two objects where NumPy prints no comma.
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|(?<=\})\s+(?=\{)""")
_BINARY = (".xlsx", ".xlsm", ".parquet", ".pq")
_MOST_NAMES_SHOWN = 12


class Example(NamedTuple):
    """A text or a chat, and what the model should make of it."""

    source: str | Chat
    target: str | Chat | None = None


def read_examples(
    path: Path, source_column: str | None = None, target_column: str | None = None, count: int | None = None
) -> list[Example]:
    """The file's first `count` examples, or all. Empty rows are passed over, and any other bad row is an InputError."""
    try:
        examples = list(itertools.islice(_examples(path, source_column, target_column), count))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except ModuleNotFoundError as error:
        raise InputError(f"Reading {path} needs another package: pip install {error.name}") from None
    if not examples:
        raise InputError(f"{path} holds no text.")
    return examples


def guesses(path: Path) -> tuple[str, ...]:
    """A caveat if the encoding had to be guessed, as any but Unicode's has."""
    if path.suffix.lower() in _BINARY or (encoding := text_file.encoding_of(path)).startswith("utf"):
        return ()
    return (f"{path} was read as {encoding}. If that is wrong, save it as UTF-8.",)


def _format(path: Path, wanted: Collection[str]) -> str:
    """The suffix that says how to read the file."""
    suffix = path.suffix.lower()
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a folder or a pipe, and --data takes one file.")
    if suffix in (".xls", ".ods", ".numbers"):
        raise InputError(f"--data cannot read a {suffix} workbook. Save {path} as .xlsx or .csv.")
    if suffix in (".gz", ".bz2", ".xz", ".zst", ".zip"):
        raise InputError(f"{path} is packed. Unpack it, and give --data the file inside.")
    if suffix != ".txt":
        return suffix
    # Notepad adds .txt to the name that was typed, and Excel gives that suffix to a tab-separated table.
    if (typed := Path(path.stem).suffix.lower()) in READERS:
        return typed
    header = next(text_file.lines(path), "").split("\t")
    return ".tsv" if len(header) > 1 and any(folded(name).strip('"') in wanted for name in header) else suffix


def _examples(path: Path, source_column: str | None, target_column: str | None) -> Iterator[Example]:
    sources = [source_column] if source_column else list(_USUAL_COLUMNS)
    others = [] if source_column else ["completion", "input", "output"]
    wanted = {folded(name) for name in (*sources, *others, target_column) if name}
    if (suffix := _format(path, wanted)) not in READERS:
        if source_column or target_column:
            raise InputError(f"{path} is read as plain text, which has no columns. These have: {', '.join(READERS)}.")
        yield from (Example(_text(str(path), line)) for line in text_file.lines(path) if line.strip())
        return
    for row in READERS[suffix](path, wanted):
        if not all(isinstance(cell, str) and not cell.strip() for cell in row.cells.values()):
            yield _example(row, source_column, target_column)


def _example(row: Row, source_column: str | None, target_column: str | None) -> Example:
    names = {folded(name): name for name in reversed(row.cells)}
    if source_column is not None:
        return Example(_cell(row, names, source_column), _cell(row, names, target_column) if target_column else None)
    column = next((name for name in _USUAL_COLUMNS if name in names), "text")
    source, target_column = _cell(row, names, column), target_column or _USUAL_COLUMNS[column]
    # Alpaca keeps what an instruction is about in a column of its own, which is often empty.
    if column == "instruction" and isinstance(about := row.cells.get(names.get("input", "")), str):
        source = _text(row.place, f"{source}\n\n{about}")
    return Example(source, _cell(row, names, target_column) if target_column else None)


def _cell(row: Row, names: dict[str, str], column: str) -> str | Chat:
    """A row's text or chat in one column. `names` gives each column's own name by its folded one."""
    name = column if column in row.cells else names.get(folded(column))
    if name is None:
        shown = ", ".join(map(repr, itertools.islice(row.cells, _MOST_NAMES_SHOWN)))
        hint = suggestion(column, (one for one in row.cells if column != _USUAL_COLUMNS.get(folded(one))))
        hint = hint or " Name yours with --source-column and --target-column."
        raise InputError(f"{row.place} has no column {column!r}. It has {shown}.{hint}")
    value = row.cells[name]
    if value is REPEATED:
        raise InputError(f"{row.place} has more than one column {name!r}. Rename all but one.")
    # pandas writes NaN for a missing value.
    if value in (None, []) or (isinstance(value, float) and math.isnan(value)) or not str(value).strip():
        raise InputError(f"{row.place} has an empty or null {name!r}. Fill it in, or remove that row.")
    if isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        written = _written_list(value)
        # In another column such a text may be meant as it stands, as a model's answer in JSON is.
        if folded(name) in _CHAT_COLUMNS or all({"role", "content"} <= one.keys() for one in written or [{}]):
            if not written:
                raise InputError(f"{row.place} has a chat in {name!r} that is not JSON. Save it as JSON Lines.")
            value = written
    if isinstance(value, dict):
        raise InputError(f"{row.place} has an object in {name!r}, where a text or a list of messages should be.")
    return [_message(row.place, one) for one in value] if isinstance(value, list) else _text(row.place, value)


def _written_list(text: str) -> Chat:
    """The objects that a cell spells out, in JSON or as pandas and `datasets` print them. Empty if it is neither."""
    for parse in (json.loads, lambda one: ast.literal_eval(_STRING_OR_GAP.sub(lambda part: part[1] or ",", one))):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            written = list(parse(text.strip()))
            return written if all(isinstance(one, dict) for one in written) else []
    return []


def _message(place: str, given: Any) -> dict[str, Any]:
    """A message as a chat template takes it."""
    message = dict(given) if isinstance(given, dict) else {}
    if "from" in message and "value" in message:
        message = {"role": message["from"], "content": message["value"]}
    content = message.get("content")
    # OpenAI's format may give a content as a list of parts.
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("text") for part in content):
        content = "\n".join(str(part["text"]) for part in content)
    if "role" not in message or not (isinstance(content, str) or message.get("tool_calls")):
        raise InputError(f'{place} has a list that is no chat: each message needs a "role", and a text as "content".')
    # Parquet gives each message the keys of all, and a template asks whether a key is there.
    known = {key: value for key, value in message.items() if value is not None}
    role = _ROLES.get(folded(str(message["role"])), message["role"])
    return known | {"role": role, "content": _text(place, content or "")}


def _text(place: str, value: Any) -> str:
    text = unicodedata.normalize("NFC", str(value).strip())
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = text[error.start]
        raise InputError(f"{place} has {half!a}, which is half of a character, as from an emoji cut in two.") from None
    return text
