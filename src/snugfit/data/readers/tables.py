"""Opening any supported data as tables, which have named columns and read rows on demand."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from snugfit.core.errors import UserError
from snugfit.data.files.downloads import local_copy
from snugfit.data.files.encodings import find_encoding
from snugfit.data.files.file_table import Table, valid_records
from snugfit.data.files.finding import (
    TABLE_SUFFIXES,
    YAML_SUFFIXES,
    Data,
    as_paths,
    find_files,
    has_nlu,
    in_class_folders,
)
from snugfit.data.files.hints import Hints
from snugfit.data.files.text_file import TextFile
from snugfit.data.readers import conll, plain_tables
from snugfit.data.readers.delimited import find_separator, open_delimited, sample_lines
from snugfit.data.readers.in_memory import InMemory, python_rows
from snugfit.data.readers.json_tables import JsonArray, JsonLines, array_in
from snugfit.data.readers.parquet import Arrow, Parquet
from snugfit.data.readers.sheet import hints_for
from snugfit.data.readers.squad import Squad, is_squad
from snugfit.data.readers.tools.brat import open_brat
from snugfit.data.readers.tools.detect import as_exports
from snugfit.data.readers.tools.word_rows import names_words
from snugfit.data.readers.workbook import is_workbook, open_workbook
from snugfit.data.schema.columns import known_names, plain_name

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


def open_tables(
    data: Data,
    hints: Hints | None = None,
    expected: Collection[str] = (),
    lines: bool = False,
    task: str = "auto",
) -> list[Table]:
    """Open data as tables, in a fixed order: one for each file, or for a tool's whole export.

    Args:
        expected: Column names that the caller is looking for, which help to spot a header.
        lines: Read a file that does not look like a table as one text a line.
        task: What the rows are for, which says how likely a word on each line is.
    """
    hints = hints or Hints()
    tables = _open_plain(data, hints, expected, lines, task)
    return tables if hints.layout == "table" else as_exports(tables, task)


def _open_plain(
    data: Data, hints: Hints, expected: Collection[str], lines: bool, task: str
) -> list[Table]:
    patterns = as_paths(data)
    if patterns is None:
        return [InMemory(lambda: python_rows(data))]
    tables = list[Table]()
    for pattern in patterns:
        if hints.layout != "table" and (brat := open_brat(pattern, hints.encoding)):
            tables.append(brat)
        elif texts := in_class_folders(pattern):
            tables.append(plain_tables.open_class_folders(pattern, texts, hints.encoding))
        else:
            files = find_files(pattern)
            # Rasa keeps its stories and rules beside the examples.
            wanted = [
                f for f in files if f.suffix not in YAML_SUFFIXES or not files[1:] or has_nlu(f)
            ]
            tables += [_open_file(f, hints, expected, lines, task) for f in wanted or files]
    return tables


def _open_file(
    file: TextFile, hints: Hints, expected: Collection[str], lines: bool, task: str
) -> Table:
    file = local_copy(file)  # it is opened dozens of times
    hints = hints_for(file, hints)
    if is_workbook(file):
        return open_workbook(file, hints, expected)
    start = next(file.blocks(8), b"")
    if start.startswith((b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")):
        return Parquet(file) if start.startswith(b"PAR1") else Arrow(file)
    file = replace(file, encoding=hints.encoding or find_encoding(file))
    head = next(file.chunks(1 << 16), (b"", 0))[0]
    is_rasa = file.suffix in YAML_SUFFIXES or re.search(rb"^nlu:\s+- ", head, re.MULTILINE)
    if is_rasa and not hints.layout:
        from snugfit.data.readers.tools.rasa import Rasa

        return Rasa(file)
    if is_squad(head):
        return Squad(file)
    # JSON is a table too, unless the file's name or a separator says that it has cells.
    is_table = hints.layout == "table" and not (hints.separator or file.suffix in (".csv", ".tsv"))
    if (is_table or not hints.layout) and (path := array_in(head, file.suffix)):
        return JsonArray(file, path)
    if is_table and re.match(rb'\s*\{\s*"', head):
        return JsonLines(file)
    if not any(map(str.strip, file.lines())):
        raise UserError(f"{file.name} is empty. Add rows to it, or leave it out.")
    layout = hints.layout or ("table" if hints.separator or hints.skip_lines else None)
    if layout == "table":
        return open_delimited(file, hints, expected)
    if layout == "lines":
        is_name = plain_name(next(file.lines())) in known_names(expected) - {""}
        return plain_tables.TextLines(file, is_name if hints.header is None else hints.header)
    if layout:
        return plain_tables.LabelledLines(file)
    return _open_lines(file, hints, expected, lines, task)


def _open_lines(
    file: TextFile, hints: Hints, expected: Collection[str], lines: bool, task: str
) -> Table:
    """Open a text file whose format has to be detected from its lines."""
    first = next(filter(None, map(str.strip, file.lines())))
    if file.suffix in _JSON_SUFFIXES or re.match(r'\{\s*"', first):
        return JsonLines(file)
    sample, is_table = sample_lines(file), file.suffix in TABLE_SUFFIXES
    if file.suffix != ".csv" and (fasttext := plain_tables.open_fasttext(file, sample)):
        return fasttext
    may_be_words = task in ("auto", "tag") and file.suffix != ".csv" and hints.header is None
    may_be_words = may_be_words and not (names_words(first) and all(map(str.strip, sample[:-1])))
    if may_be_words and (tagged := conll.open_conll(file, expected=task == "tag" and not lines)):
        return tagged
    has_header = _names_columns(first, expected) if hints.header is None else hints.header
    if not is_table and not has_header:
        if lines:
            return plain_tables.TextLines(file)
        is_uneven = find_separator(sample, file.suffix, expected)[1] < 0.9
        if is_uneven and "\t" not in first and plain_tables.begin_with_labels(sample):
            return plain_tables.LabelledLines(file)
    return open_delimited(file, hints, expected)


def _names_columns(line: str, expected: Collection[str]) -> bool:
    cells = re.split(r"[,;|\t]", line)
    known = known_names(expected)
    return any(plain_name(c) in known for c in cells) and all(len(c.split()) <= 3 for c in cells)


def read_table(path: Data, header: bool | None = None) -> Iterator[dict[str, Any]]:
    """Yield each row of a file as a dict, its cells unchanged: for CoNLL, a sentence's lists.

    `header` says whether the first line holds column names; None decides from the data.
    Columns without a name are called "1", "2" and so on.
    """
    for table in _open_plain(path, Hints(header), (), False, "auto"):
        for _, record in valid_records(table):
            yield dict(record)
