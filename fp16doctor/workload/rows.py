"""Reads the rows of a table, a workbook, a JSON file or a Parquet file, as far as they are asked for."""

import contextlib
import csv
import itertools
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fp16doctor.errors import InputError
from fp16doctor.records.quantities import counted
from fp16doctor.workload import json_records, text_file

_SEPARATORS = ",;\t|"
# The header is looked for among this many rows, and the separator and the quoting are judged from this many more.
_ROWS_ABOVE, _SAMPLE_ROWS = 20, 200
_SAMPLE_CHARACTERS = 2**18
# A tab-separated cell that goes on after its closing quote, which no writer that quotes would leave.
_QUOTED_IN_PART = re.compile(r'(^|\t)"[^"\t\n]+"[^"\t\n]', re.MULTILINE)
# A quoted cell with a backslash and an undoubled quote, which no writer that doubles its quotes would leave.
_ESCAPED_QUOTE = re.compile(rf'(^|[{_SEPARATORS}])"[^"]*\\"[^"\n{_SEPARATORS}]', re.MULTILINE)
_BACKSLASH = re.compile(r'(\\["\\])|\\')
_PLAIN_WORD = re.compile(r"[\w/-]*", re.ASCII)
# A row's filled cells, joined by tabs, as a spreadsheet sums up a table: the word, then numbers only.
_TOTALS = re.compile(r"(grand )?totals?:?(\t-?\d[\d.,]*)+", re.IGNORECASE)

# Stands for the cells of columns that share a name. That is an error only if the name is asked for.
REPEATED = object()


class Row(NamedTuple):
    """A row's cells by column name, and how a message points to it."""

    place: str
    cells: dict[str, Any]


def folded(name: str) -> str:
    """A column's name, without the differences that people do not mean."""
    return name.strip().casefold()


def _separated(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    lines = text_file.lines(path)
    top = list(itertools.islice(lines, _ROWS_ABOVE))
    csv.field_size_limit(2**31 - 1)
    # The separator is judged from the header, so each is tried here. A title may hold any of the others.
    tables = [
        [next(csv.reader([line], delimiter=one, skipinitialspace=True)) for line in top] for one in _SEPARATORS if top
    ]
    headers = [(not _names_a_column(table[at := _header_at(table, wanted)], wanted), at) for table in tables]
    above = min(headers)[1] if top else 0
    top = [*top[above:], *itertools.islice(lines, _SAMPLE_ROWS)]
    dialect, lines = _dialect(path, top), itertools.chain(top, lines)
    if "escapechar" in dialect:
        # `csv` drops every backslash, and some writers escape only quotes.
        lines = (_BACKSLASH.sub(lambda found: found[1] or r"\\", line) for line in lines)
    reader = csv.reader(lines, strict=True, **dialect)

    def numbered() -> Iterator[tuple[int, list[str]]]:
        start = above + 1
        try:
            for cells in reader:
                if reader.dialect.delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
                    raise csv.Error("a quoted text runs on through other rows")
                yield start, cells
                start = above + reader.line_num + 1
        except csv.Error as error:
            advice = "Close any quote that opens there, and write a quote inside a text as two."
            raise InputError(f"{path}:{start} cannot be read: {error}. {advice}") from None

    return _under_header(path, numbered(), wanted)


def _dialect(path: Path, lines: list[str]) -> dict[str, Any]:
    """The options for `csv.reader`, from a table's header and first rows."""
    # Importing it takes a quarter of a second, which every command would pay.
    import clevercsv

    header, sample = "".join(lines[:1]), "".join(lines)[:_SAMPLE_CHARACTERS]
    # Texts are full of commas and semicolons, so a separator counts only if the header has it.
    possible = [one for one in _SEPARATORS if one in header] or ["\t" if path.suffix.lower() == ".tsv" else ","]
    found = clevercsv.Detector().detect(sample, delimiters=possible)
    separator = found.delimiter if found and found.delimiter in possible else possible[0]
    options = {"delimiter": separator, "skipinitialspace": f"{separator} " in header}
    if _ESCAPED_QUOTE.search(sample):
        return options | {"escapechar": "\\"}
    # Many tab-separated sets, such as GLUE's, quote nothing, so a quote in them belongs to the text.
    is_unquoted = separator == "\t" and "\t" in header and '"' in sample and found and found.quotechar != '"'
    is_unquoted = is_unquoted or (separator == "\t" and _QUOTED_IN_PART.search(sample))
    return options | {"quoting": csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL}


def _workbook(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    """The rows of the first sheet that has a wanted column."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError):
        raise InputError(f"{path} is not an Excel workbook, or it has a password. Save it again as .xlsx.") from None

    def text(cell: Any) -> str:
        # Excel stores a carriage return as _x000D_.
        return "" if cell is None else str(cell).replace("_x000D_", "\r").replace("\r\n", "\n")

    def cells(sheet: Any, **part: int) -> Iterator[list[str]]:
        # Some programs store a wrong size, at which the reading would stop.
        sheet.reset_dimensions()
        return (list(map(text, row)) for row in sheet.iter_rows(values_only=True, **part))

    with contextlib.closing(book):
        tops = {sheet: list(cells(sheet, max_row=_ROWS_ABOVE)) for sheet in book.worksheets}
        sheet = max(tops, key=lambda one: any(_names_a_column(row, wanted) for row in tops[one]))
        header = _header_at(tops[sheet], wanted)
        width = max(map(len, tops[sheet]), default=0)
        rows = enumerate(cells(sheet, min_row=header + 1, max_col=width), start=header + 1)
        yield from _under_header(path, rows, wanted)


def _header_at(top: list[list[str]], wanted: Collection[str]) -> int:
    """The header's position: below any title or names of groups, and else the first row.

    A cell such as "text" may also be a value. It is a name if the row above is narrower, or all the rows above are
    once repeated cells count as one, or if it is in a second row of plain names with texts under it.
    """
    widths = [sum(map(bool, map(str.strip, row))) for row in top]
    # pandas repeats a group's name over each of its columns.
    groups = [len({cell.strip() for cell in row} - {""}) for row in top]
    first = next((at for at, width in enumerate(widths) if width), 0)
    for at, row in enumerate(top):
        if not _names_a_column(row, wanted) or any(cell.strip().isdecimal() for cell in row):
            continue
        if at == first or min(widths[at - 1], max(groups[:at])) < widths[at]:
            return at
        if at == first + 1 and all(map(_PLAIN_WORD.fullmatch, row)) and _heads_texts(top[at:], wanted):
            return at
    return first


def _names_a_column(row: list[str], wanted: Collection[str]) -> bool:
    return any(folded(cell) in wanted for cell in row)


def _heads_texts(table: list[list[str]], wanted: Collection[str]) -> bool:
    """Whether most cells under a wanted name are more than one plain word, as the values of a category are not."""
    cells = [cell for row in table[1:] for name, cell in zip(table[0], row, strict=False) if folded(name) in wanted]
    return 2 * sum(not _PLAIN_WORD.fullmatch(cell.strip()) for cell in cells) > len(cells)


def _under_header(path: Path, rows: Iterator[tuple[int, list[str]]], wanted: Collection[str]) -> Iterator[Row]:
    top, names = next(rows, (0, list[str]()))
    repeated = {name: REPEATED for name, count in Counter(names).items() if count > 1}
    rows = (row for row in rows if any(map(str.strip, row[1])))
    if not _names_a_column(names, wanted):
        below = list(itertools.islice(rows, _ROWS_ABOVE))
        if other := next((number for number, cells in below if _names_a_column(cells, wanted)), None):
            cause = f"{path}:{top} and {path}:{other} could each be the header"
            raise InputError(f"{cause}. Remove the rows above it, or name a column of the first with --source-column.")
        rows = itertools.chain(below, rows)
    while row := next(rows, None):
        number, cells = row
        if _TOTALS.fullmatch("\t".join(filter(None, map(str.strip, cells)))):
            if not (following := next(rows, None)):
                raise InputError(f"{path}:{number} looks like a row of totals. Remove it, or move it up if it is not.")
            rows = itertools.chain([following], rows)
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            counts = f"{counted(len(cells), 'field')}, and the header has {len(names)}"
            advice = "Put quotes around a text that holds the separator or a line break."
            raise InputError(f"{path}:{number} has {counts}. {advice}")
        yield Row(f"{path}:{number}", dict(zip(names, cells, strict=False)) | repeated)


def _json(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    for place, record in json_records.records(path, lambda name: folded(name) in wanted):
        if not isinstance(record, dict | str):
            raise InputError(f'{place} is neither a JSON object nor a text. Write each row as {{"text": ...}}.')
        yield Row(place, {"text": record} if isinstance(record, str) else record)


def _parquet(path: Path, wanted: Collection[str]) -> Iterator[Row]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path, buffer_size=2**20) as file:
            names = file.schema_arrow.names
            # Other columns may hold images or sound, so only their names are kept.
            batches = file.iter_batches(32, columns=[name for name in names if folded(name) in wanted] or names[:1])
            for number, record in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
                yield Row(f"{path}, row {number},", dict.fromkeys(names) | record)
    except ArrowException as error:
        raise InputError(f"Cannot read {path}: {error}") from None


# By suffix. Each takes the folded names of the columns that may be used.
READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Row]]] = {
    **dict.fromkeys((".csv", ".tsv"), _separated),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), _json),
    **dict.fromkeys((".xlsx", ".xlsm"), _workbook),
    **dict.fromkeys((".parquet", ".pq"), _parquet),
}
