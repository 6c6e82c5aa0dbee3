"""The files that `--data` takes."""

import csv
import json
import math
from pathlib import Path

import numpy
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from fp16doctor import InputError
from fp16doctor.workload import json_records, text_file
from fp16doctor.workload.examples import Example, read_examples

TEXTS = [Example("one, two"), Example("Le café est très bon")]
CHAT = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "hello"}]


def read(name, content, *columns, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_examples(Path(name), *columns, **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "one, two\r\n\r\nLe café est très bon\r\n"),
        ("a.csv", 'text\r\n"one, two"\r\nLe café est très bon\r\n'),
        ("a.csv", 'id, text\r1, "one, two"\r2, Le café est très bon,\r'),
        ("a.CSV", "\nPrice, EUR; Text \n1,5;one, two\n\n2,5;Le café est très bon\n;\n"),
        ("a.csv", "sep=;\nid;text\n1;one, two\n2;Le café est très bon\n"),
        ("a.csv", 'My export,\nBy,me\n,\nid,text\n1,"one, two"\n2,Le café est très bon\n'),
        ("a.csv", '"Reviews, 2024",\nid,text\n1,"one, two"\n2,Le café est très bon\n'),
        ("a.csv", "Reviews, 2024;\nid;text\n1;one, two\n2;Le café est très bon\n"),
        ("a.csv", 'Reviews\ntext\n"one, two"\nLe café est très bon\n'),
        ("a.csv", 'Reviews,\n,text\n0,"one, two"\n1,Le café est très bon\n'),
        ("a.csv", 'Details,Values\ntext,id\n"one, two",1\nLe café est très bon,2\n'),
        ("a.csv", 'Export\nin,in\ntext,id\n"one, two",1\nLe café est très bon,2\n'),
        ("a.txt", 'id\tText\r\n1\t"one, two"\r\n2\tLe café est très bon\r\n'),
        ("a.jsonl.txt", '{"text": "one, two"}\r\n{"text": "Le café est très bon"}'),
        ("a.tsv", "text\tid\none, two\t1\nLe café est très bon\t2"),
        ("a.json", '{"text": "one, two"}\n{"text": ""}\n{"text": "Le café est tre\\u0300s bon"}'),
        ("a.json", '[\n {"text": "one, two"},\n {"text": "Le café est très bon"}\n]'),
        ("a.jsonl", '["one, two", "Le café est très bon"]'),
    ],
)
def test_text_files_as_people_save_them(name, content, encoding):
    assert read(name, content.encode(encoding)) == TEXTS


def test_utf_8_is_recognised_where_the_sample_ends_inside_a_character():
    assert read("a.txt", "会" * 100_000) == [Example("会" * 100_000)]


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ('"Jaws" is fine\t1\ndull\t0\n', ['"Jaws" is fine', "dull"]),
        ('Schr\\"odinger\t1\n', ['Schr\\"odinger']),
        ('"Up"\t1\n' * 5 + '"Jaws" is fine\t0\n', ['"Up"'] * 5 + ['"Jaws" is fine']),
        ('"two\n""quoted"" lines"\t0\n', ['two\n"quoted" lines']),
        ('"I liked it\t1\ndull\t0\nhe said wow"\t1\n', ['"I liked it', "dull", 'he said wow"']),
        ('"""Jaws"" is fine"\t1\n"two\nlines"\t0\n', ['"Jaws" is fine', "two\nlines"]),
    ],
)
def test_a_tab_separated_file_may_quote_its_texts_or_not(rows, texts):
    assert [example.source for example in read("a.tsv", f"text\tlabel\n{rows}")] == texts


def test_a_table_may_be_very_wide_and_a_cell_very_long():
    names, long = ",".join(f"c{at}" for at in range(50_000)), "word " * 30_000 + "end"
    assert read("a.csv", f"{names},text\n{'1,' * 50_000}{long}\n") == [Example(long)]


def test_a_workbook_is_read_from_the_sheet_that_has_the_column():
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for row in (["Reviews"], [], ["Text", "stars", "note"], ["good", 5], [], ["bad", 1, "late"]):
        sheet.append(row)
    book.save("a.xlsx")
    assert read_examples(Path("a.xlsx"), None, "stars") == [Example("good", "5"), Example("bad", "1")]


LAYOUTS = {
    "records with NaN": lambda rows: [row | {"score": math.nan, "top": -math.inf} for row in rows],
    "wrapped": lambda rows: {"tags": ["a"], "authors": [{"name": "me"}], "data": rows},
    "wrapped splits": lambda rows: {"train": rows[:1], "test": rows[1:]},
    "to_dict": lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
    "columns": lambda rows: {name: {9 - at: row[name] for at, row in enumerate(rows)} for name in rows[0]},
    "index": lambda rows: {f"id{at}": row for at, row in enumerate(rows)},
    "split": lambda rows: {"columns": [*rows[0]], "index": [0, 1], "data": [[*row.values()] for row in rows]},
    "table": lambda rows: {"schema": {"fields": [{"name": name} for name in rows[0]]}, "data": rows},
}


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "rows",
    [
        [{"id": 1, "Text": 'NaN, "NaN" \\'}, {"id": 2, "Text": "café"}],
        [{"messages": CHAT}, {"messages": CHAT[:1]}],
        [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}],
    ],
)
def test_json_as_pandas_and_datasets_lay_it_out(rows, layout, indent, monkeypatch):
    monkeypatch.setattr(json_records, "_PIECE_CHARACTERS", 5)
    clean = read("clean.jsonl", "\n".join(map(json.dumps, rows)))
    assert read("a.json", json.dumps(LAYOUTS[layout](rows), indent=indent)) == clean


def test_only_an_object_that_must_be_loaded_whole_has_a_size_limit(monkeypatch):
    monkeypatch.setattr(json_records, "_MOST_BYTES_LOADED", 10)
    assert read("a.json", '{"data": [{"text": "one, two"}]}') == TEXTS[:1]
    with pytest.raises(InputError, match=r"over 10 bytes.* one object a line"):
        read("a.json", '{"text": ["one, two"]}')


def test_a_workbook_may_have_names_of_groups_above_its_header():
    book = openpyxl.Workbook()
    for row in (["Details", "Values"], ["text", "id"], *([example.source, 1] for example in TEXTS)):
        book.active.append(row)
    book.save("a.xlsx")
    assert read_examples(Path("a.xlsx")) == TEXTS


def test_total_is_an_example_anywhere_but_in_the_last_row():
    assert read("a.csv", "text,id\nTotal,1\ntotal,2\nsum,3\n") == [Example("Total"), Example("total"), Example("sum")]


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("escaping", [{}, {"doublequote": False, "escapechar": "\\"}])
def test_a_quote_may_be_doubled_or_follow_a_backslash(separator, quoting, escaping):
    texts = [f'He said "no", {separator} twice', "C:\\new, old\\", r"Schr\"odinger \, x", "two\nlines"]
    with Path("a.csv").open("w", newline="") as file:
        writer = csv.writer(file, delimiter=separator, quoting=quoting, **escaping)
        writer.writerows([text, "id"] for text in ["text", *texts])
    assert read_examples(Path("a.csv")) == list(map(Example, texts))


@pytest.mark.parametrize(("cell", "text"), [(r"an \"a", r"an \"a"), (r'"say \"hi\" now"', 'say "hi" now')])
def test_a_backslash_that_escapes_nothing_is_kept(cell, text):
    assert read("a.csv", f"text,id\n{cell},1\nC:\\new,2\n") == [Example(text), Example("C:\\new")]


def test_a_line_break_that_excel_has_escaped_is_a_line_break():
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A2"] = "text", "two_x000D_\nlines_x1024_"
    book.save("a.xlsx")
    assert read_examples(Path("a.xlsx")) == [Example("two\nlines_x1024_")]


def test_parquet_gives_texts_and_chats():
    named = [CHAT[0] | {"name": "me"}, CHAT[1]]
    pyarrow.parquet.write_table(pyarrow.table({"Messages": [named], "title": ["hi"], "id": [7]}), "a.parquet")
    assert read_examples(Path("a.parquet")) == [Example(named)]
    assert read_examples(Path("a.parquet"), "title", "id") == [Example("hi", "7")]


@pytest.mark.parametrize(
    ("record", "example"),
    [
        ({"conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]}, Example(CHAT)),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]}, Example(CHAT[:1])),
        ({"messages": json.dumps(CHAT)}, Example(CHAT)),
        ({"messages": json.dumps(CHAT, indent=2)}, Example(CHAT)),
        ({"messages": str(CHAT)}, Example(CHAT)),
        ({"documents": [{"text": "a page"}], "messages": CHAT}, Example(CHAT)),
        ({"text": "one row", "output": [0, 1]}, Example("one row")),
        ({"messages": str(numpy.array(CHAT))}, Example(CHAT)),
        ({"messages": str([CHAT[0] | {"content": "it's {} {}"}])}, Example([CHAT[0] | {"content": "it's {} {}"}])),
        ({"messages": [CHAT[0] | {"role": "Human"}, CHAT[1] | {"role": " Assistant"}]}, Example(CHAT)),
        ({"prompt": str(CHAT[:1]), "completion": str(CHAT[1:])}, Example(CHAT[:1], CHAT[1:])),
        ({"prompt": "List.", "completion": '[{"role": "cook"}]'}, Example("List.", '[{"role": "cook"}]')),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, Example(CHAT[:1], CHAT[1:])),
        ({"instruction": "Add.", "input": "1, 2", "output": "3"}, Example("Add.\n\n1, 2", "3")),
        ({"instruction": "Greet.", "input": "", "output": "hi"}, Example("Greet.", "hi")),
    ],
)
def test_the_usual_layouts_need_no_column_named(record, example):
    assert read("a.jsonl", json.dumps(record)) == [example]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text\n"one, two"\n"open'),
        ("a.jsonl", '"one, two"\n{'),
        ("a.json", '["one, two",\n {'),
        ("a.json", '{"data": [{"text": "one, two"}, {'),
    ],
)
def test_what_follows_the_rows_asked_for_is_not_read(name, content):
    assert read(name, content, count=1) == TEXTS[:1]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", 'id,text\n1,"he said\n2,more\n', "a.csv:2 cannot be read"),
        ("a.csv", 'Title\nid,text\n1,"he said\n2,"she said\n', "a.csv:3 .* Close any quote"),
        ("a.tsv", "text\tid\n" + "a\t1\n" * 300 + '"b\t1\nc"\t2\n', "a.tsv:302 .* runs on through other rows"),
        ("a.csv", "text\none, two\n", "a.csv:2 has 2 fields"),
        ("a.csv", "id,text\n1,a\n2,\n", "a.csv:3 has an empty or null 'text'"),
        ("a.csv", "id,texts\n1,a\n", "Did you mean 'texts'"),
        ("a.csv", "prompt,response\na,b\n", "no column 'completion'.* --target-column"),
        ("a.csv", "kind,body\ntext,a\nimage,b\n", "a.csv:1 and a.csv:2 could each be the header"),
        ("a.csv", "ask,kind\nWho are you?,text\nRate us,star rating\n", "a.csv:1 and a.csv:2 could each be"),
        ("a.csv", "en,de,kind\nOK,OK,button\nRead,Lies,text\nSave,Sichern,menu\n", "a.csv:1 and a.csv:3 could"),
        ("a.csv", "review\nfine film\ntext\ndull film\n", "a.csv:1 and a.csv:3 could each be the header"),
        ("a.csv", "text,stars\ngood,5\nbad,1\nTotal,6\n,\n", "a.csv:4 looks like a row of totals"),
        ("a.csv", "text,text\na,b\n", "more than one column 'text'"),
        ("a.csv", "messages\n\"[{'role': 'us\"\n", "a chat in 'messages' that is not JSON"),
        ("a.txt", b"\x1f\x8b\x08\0\0", "null character"),
        ("a.csv.gz", b"\x1f\x8b\x08\0\0", "is packed"),
        ("a.txt", b"plain\n" * 50_000 + b"caf\xe9\n", "starts as utf-8 text"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}', "a.jsonl:2 has an empty or null"),
        ("a.jsonl", '{"text": NaN}', "a.jsonl:1 has an empty or null"),
        ("a.jsonl", '{"text": "cut \\ud83d"}', "half of a character"),
        ("a.jsonl", '{"messages": [{"role": "user"}]}', "each message needs"),
        ("a.json", '[{"text": "a"},]', "not valid JSON at item 2"),
        ("a.json", '{"data": [{"body": "a"}]}', "no column 'text'. It has 'body'"),
        ("a.json", '{"body": {"0": "a"}}', "no column 'text'. It has 'body'"),
        ("a.json", '{"data": [{"id": 1}, {"text": "a"}]}', "data item 1, has no column 'text'"),
        ("a.json", '{"data": [{"text": "a"}, {"te', "not valid JSON at data item 2"),
        ("a.json", '{"prompt": ["a"], "completion": ["b", "c"]}', "row 2, has an empty or null 'prompt'"),
        ("a.json", '{\n"text": ["a"]\n"id": [1]}', "a.json:3 is not valid JSON"),
        ("a.json", '{"tags": [{"text": "a"}], "data": [{"text": "b"}]}', "several lists: tags, data"),
        ("a.json", '[["a", 1]]', "Write each row as"),
        ("a.xlsx", "text\na\n", "not an Excel workbook"),
        ("a.xls", "", "Save a.xls as .xlsx"),
        ("a.parquet", "text\nsome rows\n", "Cannot read a.parquet"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_row_that_cannot_be_read_is_an_error_that_names_the_cause(name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)


def test_a_wrapped_list_may_be_on_a_line_past_the_limit(monkeypatch):
    start = '{"data": [{"text": "one, two"}'
    monkeypatch.setattr(text_file, "LONGEST_LINE", len(start))
    assert read("a.json", start + "]}") == TEXTS[:1]


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(text_file, "LONGEST_LINE", 10)
    with pytest.raises(InputError, match=r"a\.txt:2 is longer than the limit of 10 characters"):
        read("a.txt", "short\nfar too long a line\n")
