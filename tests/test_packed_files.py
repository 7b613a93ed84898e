"""Small workbooks and Parquet files that stand for very large tables."""

import io
import zipfile

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

import snugfit
from snugfit import UserError, read_table
from snugfit.data.files.finding import list_files
from snugfit.data.raw.blocks import Reading, open_raw
from snugfit.data.readers import record_batches

MAIN = 'xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"'
STRINGS = "application/vnd.openxmlformats-officedocument.spreadsheetml.sharedStrings+xml"
HEAD = {"A": "text", "B": "label"}
LONG = "word " * 330_000


def workbook(rows, before="", after="", strings=""):
    """`rows` maps numbers to cells by letter: a text, a shared string's index, or None."""

    def cell(place, value):
        if isinstance(value, str):
            return f'<c r="{place}" t="inlineStr"><is><t>{value}</t></is></c>'
        return f'<c r="{place}"/>' if value is None else f'<c r="{place}" t="s"><v>{value}</v></c>'

    data = "".join(
        f'<row r="{n}">{"".join(cell(f"{at}{n}", x) for at, x in cells.items())}</row>'
        for n, cells in rows.items()
    )
    openpyxl.Workbook().save(empty := io.BytesIO())
    with zipfile.ZipFile(empty) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    sheet = f"<worksheet {MAIN}>{before}<sheetData>{data}</sheetData>{after}</worksheet>"
    parts["xl/worksheets/sheet1.xml"] = sheet
    parts["xl/sharedStrings.xml"] = f"<sst {MAIN}>{strings}</sst>"
    listed = f'<Override PartName="/xl/sharedStrings.xml" ContentType="{STRINGS}"/></Types>'
    parts["[Content_Types].xml"] = parts["[Content_Types].xml"].replace("</Types>", listed)
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(name, part)
    return saved.getvalue()


@pytest.mark.parametrize("dimension", ["A1", "A1:XFD2000000000"])
def test_far_rows_and_merged_ranges_cost_only_what_is_stored(dimension, save):
    rows = {1: HEAD, 2: {"A": "one", "B": "yes"}, 10**6: {"A": "two", "XFD": None}}
    rows[2_000_000_000] = {"A": "three", "B": "yes"}
    merged = '<mergeCells><mergeCell ref="B2:XFD1048576"/></mergeCells>'
    path = save(workbook(rows, f'<dimension ref="{dimension}"/>', merged), "a.xlsx")
    assert list(read_table(path)) == [{"text": x, "label": "yes"} for x in ("one", "two", "three")]


def test_a_far_column_brings_no_empty_ones_with_it(save):
    rows = {n: {"A": f"text {n}", "B": "yes", "XFD": "stray"} for n in range(2, 9)}
    first = next(read_table(save(workbook({1: HEAD} | rows), "a.xlsx")))
    assert first == {"text": "text 2", "label": "yes", "16384": "stray"}


def test_a_workbook_of_nearly_nothing_but_repeats_is_refused(save):
    rows = {1: HEAD} | {n: {"A": 0, "B": "yes"} for n in range(2, 400)}
    with pytest.raises(UserError, match=r"500 times its size.*save the sheet as CSV"):
        list(read_table(save(workbook(rows, strings=f"<si><t>{LONG}</t></si>"), "a.xlsx")))
    with pytest.raises(UserError, match="XML tags"):
        list(read_table(save(workbook(rows, strings="<si/>" * 600_000), "b.xlsx")))


def repeated(text, times):
    return pa.DictionaryArray.from_arrays(pa.array([0] * times, pa.int32()), [text])


def in_first_row(values, rows):
    return pa.ListArray.from_arrays([0] + [len(values)] * rows, values)


def saved(path, column, **options):
    options = {"compression": "zstd", "dictionary_pagesize_limit": 1 << 30} | options
    parquet.write_table(pa.table({"text": column}), path, write_statistics=False, **options)
    return path


def raw_rows(path):
    blocks = open_raw(list_files(str(path))[0][0], Reading(text=("text",))).blocks
    return [cells for block, _ in blocks for _, cells in block.content]


@pytest.mark.parametrize("read", [read_table, raw_rows])
@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_one_text_in_every_row_is_refused_before_it_is_decoded(
    read, store_schema, nested, tmp_path
):
    column = in_first_row(repeated(LONG, 4000), 4000) if nested else repeated(LONG, 4000)
    path = saved(tmp_path / "a.parquet", column, store_schema=store_schema)
    with pytest.raises(UserError, match=r"a\.parquet unpacks to over 500 times.*JSON lines"):
        next(iter(read(path)))


def test_other_ways_to_repeat_are_refused_too(tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.data.files.text_file._MOST_UNPACKED", 1 << 20)
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    paths = [
        saved(tmp_path / "list.parquet", in_first_row(pa.nulls(500_000, pa.bool_()), 1)),
        saved(tmp_path / "delta.parquet", [LONG[:10_000]] * 200, **delta),
    ]
    for column in (repeated(LONG[:10_000], 200), pa.nulls(10**7)):
        paths.append(tmp_path / f"{len(column)}.arrow")
        table, packed = pa.table({"text": column}), pa.ipc.IpcWriteOptions(compression="zstd")
        with pa.ipc.new_file(paths[-1], table.schema, options=packed) as writer:
            writer.write(table)
    for path in paths:
        with pytest.raises(UserError, match="unpacks to over"):
            list(read_table(path))


def test_too_large_a_row_and_too_many_columns_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(record_batches, "_BATCH_BYTES", 1 << 10)
    monkeypatch.setattr(record_batches, "_LARGEST_ROW", 1 << 20)
    path = saved(tmp_path / "a.parquet", ["a", "b", LONG, "c"])
    with pytest.raises(UserError, match="row 3: it holds over 1 MB"):
        list(read_table(path))
    monkeypatch.setattr(record_batches, "MOST_COLUMNS", 2)
    parquet.write_table(pa.table({name: ["a"] for name in "abc"}), path)
    with pytest.raises(UserError, match="has 3 columns, and at most 2"):
        snugfit.prepare(path, tmp_path / "store", vocab_size=50)


@pytest.mark.parametrize("dictionary_bytes", [200, 1 << 20])
def test_batches_are_small_and_hold_every_kind_of_cell(dictionary_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(record_batches, "_BATCH_BYTES", 100_000)
    texts = [f"{n} {'x' * (n % 7) ** 4}" if n % 9 else None for n in range(3000)]
    lists = [[text, "a"] if text else None for text in texts]
    columns = {
        "text": texts,
        "view": pa.array(texts, pa.string_view()),
        "kind": pa.array(texts).dictionary_encode(),
        "words": lists,
        "pair": pa.array([[n, n] for n in range(3000)], pa.list_(pa.int64(), 2)),
        "answers": [{"text": each, "start": [1]} for each in lists],
        "map": pa.array([[("k", text)] for text in texts], pa.map_(pa.string(), pa.string())),
    }
    table, path = pa.table(columns), tmp_path / "a.parquet"
    parquet.write_table(
        table, path, row_group_size=2500, dictionary_pagesize_limit=dictionary_bytes
    )
    with (file := list_files(str(path))[0][0]).opened() as stored:
        batches = [batch.to_pylist() for batch in record_batches.parquet_batches(file, stored)]
    assert [row for batch in batches for row in batch] == table.to_pylist()
    assert max(len(str(batch)) for batch in batches) < 120_000
