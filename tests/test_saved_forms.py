"""One small table, saved as people save it, gives the same rows or a message with the cause."""

import csv
import gzip
import io
import json
import re
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from snugfit import UserError, read_table
from snugfit.jobs.api.convert import convert
from snugfit.jobs.options import ConvertOptions

ROWS = [
    ("my card is late, and I can't pay", "card"),
    ("NA", "fee"),
    ("the café said “no” to it", "card"),
    ("007", "fee"),
    ("what is this fee; who set it?", "fee"),
]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]


def read(data, **options):
    return [row for chunk in convert(data, ConvertOptions(**options)) for row in chunk]


def table(rows=ROWS, header=("text", "label"), **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([header, *rows] if header else rows)
    return text.getvalue()


def zipped(**members):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return packed.getvalue()


def workbook(**sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


FORMS = {
    "cp1252.csv": table().encode("cp1252"),
    "unmarked-utf16.tsv": table(delimiter="\t").encode("utf-16-le"),
    "single.csv": table(quotechar="'"),
    "all-single.csv": table(quotechar="'", quoting=csv.QUOTE_ALL, delimiter=";"),
    "spaced.csv": "label, text\n" + "".join(f'{label}, "{text}"\n' for text, label in ROWS),
    "excels-hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Tickets, March\n\n" + table(delimiter=";"),
    "padded-title.csv": "Tickets,\n,\n" + table(header=("What they wrote", "Kind")),
    "ragged-ends.csv": "text,label,,\n"
    + table([(*r, *[""] * n) for n, r in enumerate(ROWS)], None),
    "one.zip": zipped(**{"a.csv": table(), "__MACOSX/._a.csv": "x"}),
    "array.json": json.dumps(RECORDS, indent=1),
    "cp1252.json": json.dumps({"data": RECORDS}, ensure_ascii=False).encode("cp1252"),
    "fasttext": "".join(f"__label__{label} {text}\n" for text, label in ROWS),
    "labelled.txt": "".join(f"{label} {text}\n" for text, label in ROWS),
    "book.xlsx": workbook(
        Notes=[["by us"]],
        Data=[["Tickets"], [], [None, "Text", "Label"], *((None, *r) for r in ROWS)],
    ),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_same_rows(name, save):
    assert read(save(FORMS[name], name)) == RECORDS


def test_arrow_files_and_class_folders(tmp_path):
    pd.DataFrame(RECORDS).to_feather(tmp_path / "frame")
    data = datasets.Dataset.from_list(RECORDS).class_encode_column("label")
    data.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "frame") == read(tmp_path / "saved") == RECORDS
    for number, (text, label) in enumerate(ROWS):
        (tmp_path / "all/train" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / f"all/train/{label}/{number}.txt").write_text(text + "\n", "cp1252")
    assert read(tmp_path / "all/train") == sorted(RECORDS, key=lambda row: row["label"])
    with pytest.raises(UserError, match="not a folder for each class"):
        read(tmp_path / "all")


def test_the_first_odd_byte_may_come_late(save, said):
    rows = [("plain words " * 9, "ab"[n % 2]) for n in range(2000)] + [("café", "a")]
    assert read(save(table(rows).encode("cp1252")))[-1]["text"] == "café"
    assert "Reading it as Windows-1252" in said()


def test_every_guess_has_a_flag(save):
    rows = [('"привет', "a"), ("мир", "b")]
    text = "x\ny\n" + "".join(f"{text}~{label}\n" for text, label in rows)
    flags = {"encoding": "cp1251", "separator": "~", "quote": "none", "skip_lines": 2}
    found = read(save(text.encode("cp1251")), header=False, text=("1",), label="2", **flags)
    assert [tuple(row.values()) for row in found] == rows
    assert read(save("a b c\nd e f\n", "few.txt"), layout="labelled-lines")[1]["label"] == "d"
    book = save(workbook(A=[("text", "label"), *ROWS[:3]], B=[("text", "label"), *ROWS]), "b.xlsx")
    with pytest.raises(UserError, match='Choose one of "A", "B" with --sheet'):
        read(book)
    assert read(book, sheet="B") == RECORDS


def test_a_workbooks_numbers_read_as_they_are_shown(save):
    book = workbook(A=[("text", "label"), (12, 1), (0.1 + 0.2, 1.0), ("a_x000D_b", True)])
    cells = [tuple(row.values()) for row in read_table(save(book, "b.xlsx"))]
    assert cells == [("12", "1"), ("0.3", "1"), ("a\rb", "TRUE")]


def test_a_merged_cell_counts_for_each_of_its_rows(save):
    rows = [("Tickets",), ("text", "label"), ("a b", "x"), ("c d",), ("e f",), ("g h", "y"), ("i",)]
    book, saved = openpyxl.load_workbook(io.BytesIO(workbook(A=rows))), io.BytesIO()
    for cells in ("A1:B1", "B3:B5"):
        book.active.merge_cells(cells)
    book.save(saved)
    found = [row["label"] for row in read_table(save(saved.getvalue(), "b.xlsx"))]
    assert found == ["x", "x", "x", "y", ""]


@pytest.mark.parametrize("day", ["2024-03-0{}", "0{}.03.2024", "3/{}/24", "2024-03-0{} 10:15:00"])
def test_dates_are_not_taken_for_the_label(day, save):
    rows = [(day.format(1 + n % 2), f"text number {n}", "ab"[n % 2]) for n in range(8)]
    assert {row["label"] for row in read(save(table(rows, ("When", "Said", "Kind"))))} == set("ab")


def test_an_accent_stored_apart_makes_no_new_label(save):
    rows = [("a b", "café"), ("c d", "café"), ("e f", "cafe\u0301"), ("g h", "tea")]
    assert [row["label"] for row in read(save(table(rows)))] == ["café"] * 3 + ["tea"]


def test_decimal_commas(save):
    def scores(*cells, **options):
        rows = table([("a b c", cell) for cell in cells], ("text", "score"), delimiter=";")
        return [row["label"] for row in read(save(rows), **options)]

    assert scores("3,800", "0,05", "-1", "2,2") == [3.8, 0.05, -1, 2.2]
    assert scores("3,5", "4,2", task="regress") == [3.5, 4.2]
    assert scores("3,800", "1,250", task="regress", decimal="comma") == [3.8, 1.25]
    with pytest.raises(UserError, match=r'line 2: "3,800" .* --decimal comma'):
        scores("3,800", "1,250", task="regress")


def test_a_file_of_classes_names_numbers_from_0_or_1(save):
    def labels(*numbers, names="low\nmid\nhigh"):
        rows = save(table([("a b c", number) for number in numbers]))
        return [row["label"] for row in read(rows, classes=str(save(names, "classes")))]

    assert labels(0, 2) == labels(1, "3.0", names='["low", "mid", "high"]') == ["low", "high"]
    for numbers, message in (((1, 2), "from 0 or from 1"), ((0, 3), "do not fit 3 names")):
        with pytest.raises(UserError, match=message):
            labels(*numbers)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("a.csv", table().splitlines(), ['"never closed,fee', "too,many,cells"]),
        ("a.jsonl", ["", *map(json.dumps, RECORDS)], ['{"text": "cut', '{"label": "fee"}']),
    ],
)
def test_bad_rows_stop_a_command_or_are_set_aside(name, good, bad, save, said):
    path = save("\n".join([*good[:1], bad[0], *good[1:3], bad[1], *good[3:]]), name)
    with pytest.raises(UserError, match=f"{name}, line 2"):
        read(path)
    assert read(path, skip_bad_rows=True) == RECORDS
    kept = Path(re.search(r"Skipped 2 bad rows of .* They are in (.*)", said())[1])
    entries = list(map(json.loads, kept.read_text().splitlines()))
    assert [entry["place"][-6:] for entry in entries] == ["line 2", "line 5"]
    assert entries[0]["row"].strip() == bad[0]


def test_stray_cells_are_counted(save, said):
    assert len(read(save("text,label,\na b,x,\nc d,y,note\ne f,x,more\n"))) == 3
    assert re.search("2 rows with a cell under no column name.*note.* line 3", said())


def test_what_is_far_past_real_use_is_refused(save, monkeypatch):
    monkeypatch.setattr("snugfit.data.files.text_file._MOST_UNPACKED", 1 << 20)
    monkeypatch.setattr("snugfit.data.files.text_file.LONGEST_LINE", 1 << 16)
    for packed in (gzip.compress(b"a,b\n" * 2**20), zipped(a="a,b\n" * 2**20)):
        with pytest.raises(UserError, match="over 500 times its size"):
            read(save(packed))
    with pytest.raises(UserError, match="line 2: it has over"):
        read(save("text,label\n" + "a" * 70_000))


CELL = st.lists(st.sampled_from([*"\"',;|\t\n é", "NA", "a b", "=1"]), max_size=5).map("".join)


@given(
    st.lists(CELL, min_size=2, max_size=6),
    st.sampled_from(",;|\t"),
    st.sampled_from(["", "Title\n\n"]),
    st.sampled_from(["utf-8", "cp1252", "utf-16"]),
)
def test_cells_come_back_under_a_title_and_in_any_encoding(
    tmp_path_factory, texts, mark, title, encoding
):
    rows = [(f"w{text}w", "x") for text in texts]
    path = tmp_path_factory.mktemp("table") / "data"
    path.write_bytes((title + table(rows, delimiter=mark)).encode(encoding))
    try:
        assert [tuple(row.values()) for row in read_table(path)] == rows
    except UserError:
        assert encoding == "cp1252" and any("ééé" in text for text in texts)  # noqa: PT018


@given(
    st.sampled_from(sorted(FORMS)),
    st.lists(
        st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=3) | CELL.map(str.encode)),
        min_size=1,
        max_size=3,
    ),
)
def test_a_damaged_file_is_read_or_explained(tmp_path_factory, name, edits):
    content = bytearray(FORMS[name] if isinstance(FORMS[name], bytes) else FORMS[name].encode())
    for share, size, new in edits:
        content[int(share * len(content)) : int(share * len(content)) + size] = new
    path = tmp_path_factory.mktemp("damaged") / name
    path.write_bytes(content)
    try:
        assert all(
            row.keys() & {"text", "tokens"} for row in read(path, skip_bad_rows=len(edits) == 2)
        )
    except UserError as error:
        assert name in str(error)  # noqa: PT017
