"""Reading back a sheet that `review` or `suggest` wrote, after a person has worked on it.

A sheet is known by its columns, which outlast any spreadsheet program and Label Studio.
"""

import codecs
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from snugfit.data.files.file_table import Malformed, Record, Table
from snugfit.data.files.hints import Hints
from snugfit.data.files.text_file import TextFile
from snugfit.data.readers.delimited import Delimited
from snugfit.data.readers.formula_guard import unguard
from snugfit.data.readers.workbook import Workbook, is_workbook
from snugfit.data.schema.cells import cell_text, structured, words_of
from snugfit.data.schema.markup import marked_spans

TITLE = "snugfit"  # of the sheet in a workbook
TASKS = "classify", "multilabel", "tag"
TEXTS = "text", "text_pair"
_HEADER = re.compile(rb"\W*row\W+text\W+(text_pair\W+)?label\W+suggested\b", re.IGNORECASE)
_SAMPLE_ROWS = 1000
# A spreadsheet that took our UTF-8 for Windows-1252 leaves this before the first column's name.
_MISREAD_MARK = codecs.BOM_UTF8.decode("cp1252")
_BYTES = {ord(bytes([n]).decode("cp1252", "ignore") or chr(n)): n for n in range(0x80, 0xA0)}


def is_sheet(table: Table) -> bool:
    return {"row", "text", "suggested"} <= sheet_columns(table)


def sheet_columns(table: Table) -> set[str]:
    return set(map(_own_name, table.columns))


def _own_name(column: str) -> str:
    """Return a column's name as it was written, whatever its case has become."""
    name = column.removeprefix(_MISREAD_MARK).lower()
    return name if name in ("row", *TEXTS, "label", "suggested") else column


def hints_for(file: TextFile, hints: Hints) -> Hints:
    """Drop the hints if the file is a sheet, since they describe the user's files beside it."""
    own = Hints(skip_bad_rows=hints.skip_bad_rows)
    if hints == own:
        return hints
    if is_workbook(file):
        with file.opened() as stored, zipfile.ZipFile(stored) as archive:
            return own if f'name="{TITLE}"'.encode() in archive.read("xl/workbook.xml") else hints
    head = next(file.blocks(256), b"")
    if not _HEADER.match(head):
        return hints
    return own if head.startswith(codecs.BOM_UTF8) else replace(own, encoding=hints.encoding)


def joined_labels(labels: Sequence[str]) -> str:
    """Put several labels in a cell. None at all is [], since an empty cell means unlabelled."""
    is_plain = labels and not any(re.search(r"[|;,]|^\[", label) for label in labels)
    return "|".join(labels) if is_plain else json.dumps(list(labels), ensure_ascii=False)


def split_labels(cell: Any) -> list[str]:
    """Undo `joined_labels`. People also type commas or semicolons between labels."""
    if (labels := words_of(cell)) is None:
        text = cell_text(cell)
        labels = tuple(text.split(next((mark for mark in "|;," if mark in text), "|")))
    return list(dict.fromkeys(filter(None, map(str.strip, labels))))


def is_blank(cell: Any) -> bool:
    return cell is None or cell != cell or (isinstance(cell, str) and not cell.strip())


def sheet_records(table: Table) -> Iterator[tuple[int, Record]]:
    """Yield a sheet's records, without the apostrophes that kept its cells from being formulas."""
    is_misread = any(name.startswith(_MISREAD_MARK) for name in table.columns)
    for number, record in table.records():
        if type(table) in (Delimited, Workbook) and not isinstance(record, Malformed):
            record = {name: _reread(x) if is_misread else x for name, x in record.items()}
            record = {name: unguard(cell) for name, cell in record.items()}
        cells = {_own_name(name): cell for name, cell in record.items()}
        yield number, record if isinstance(record, Malformed) else cells


def _reread(cell: str) -> str:
    """Undo the misreading. A cell that was typed in afterwards is not UTF-8, and stays."""
    try:
        return cell.translate(_BYTES).encode("latin-1").decode()
    except UnicodeError:
        return cell


def task_of(table: Table) -> str:
    """Tell a sheet's task from the form of the model's suggestions."""
    marked = 0
    records = [row for _, row in islice(sheet_records(table), _SAMPLE_ROWS) if row.get("suggested")]
    for record in records:
        with suppress(ValueError):
            marked_spans(cell_text(record["suggested"]), cell_text(record.get("text")))
            marked += 1
    if marked > len(records) / 2:
        return "tag"
    cells = (row.get(name) for row in records for name in ("label", "suggested"))
    has_lists = any(isinstance(structured(cell), list) or "|" in str(cell) for cell in cells)
    return "multilabel" if has_lists else "classify"


@dataclass(frozen=True)
class Sheet:
    """A sheet as a table, with its labels in the form that `task` reads. A blank one is null."""

    table: Table
    task: str

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def format(self) -> str:
        return self.table.format

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(map(_own_name, self.table.columns))

    def digest(self) -> str:
        return f"{self.table.digest()}/sheet"

    def place(self, number: int) -> str:
        return self.table.place(number)

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, record in sheet_records(self.table):
            if not isinstance(record, Malformed):
                try:
                    record = {**record, "label": self._label(record)}
                except ValueError as error:
                    record = Malformed(str(error), record)
            yield number, record

    def _label(self, record: Record) -> Any:
        if is_blank(cell := record.get("label")):
            return None
        if self.task == "tag":
            spans = marked_spans(cell_text(cell), cell_text(record.get("text")))
            return [list(span[:3]) for span in spans]
        return split_labels(cell) if self.task == "multilabel" else cell
