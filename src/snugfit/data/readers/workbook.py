"""One sheet of an xlsx workbook as a table. Its cells become the text that they hold."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

from snugfit.core.errors import UserError, did_you_mean, first_line, listed, quoted
from snugfit.data.files.file_table import FileTable, Record
from snugfit.data.files.hints import Hints
from snugfit.data.files.text_file import TextFile
from snugfit.data.readers.heading import Cells, Heading

_SAMPLE_ROWS = 1000
_MERGED = re.compile(rb'[<:]mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')


def is_workbook(file: TextFile) -> bool:
    with file.opened() as stored:
        if stored.read(4) != b"PK\3\4":
            return False
        with zipfile.ZipFile(stored) as archive:
            file.check_expansion(sum(member.file_size for member in archive.infolist()))
            return "xl/workbook.xml" in archive.namelist()


@dataclass(frozen=True)
class Workbook(FileTable):
    sheet: str
    heading: Heading
    unit = "row"

    @property
    def columns(self) -> tuple[str, ...]:
        return self.heading.columns

    @property
    def format(self) -> str:
        return f"sheet {quoted(self.sheet)}{'' if self.heading.header else ', no header'}"

    def digest(self) -> str:
        return f"{self.file.digest(as_stored=True)}/{self.format}/{self.heading.start}"

    def records(self) -> Iterator[tuple[int, Record]]:
        with _opened(self.file) as book:
            rows = _rows(book[self.sheet], self.heading.start, len(self.columns))
            yield from self.heading.records(rows, "Clear the cells to the right of the table.")


def open_workbook(file: TextFile, hints: Hints, expected: Collection[str]) -> Workbook:
    start = (hints.skip_lines or 0) + 1
    with _opened(file) as book:
        sheets = [each for each in book.worksheets if hints.sheet or each.sheet_state == "visible"]
        samples = {s.title: list(islice(_rows(s, start, 0), _SAMPLE_ROWS)) for s in sheets}
    sheet = _choose_sheet(file, {name: len(rows) for name, rows in samples.items()}, hints.sheet)
    width = max((len(cells) for _, cells in samples[sheet]), default=0)
    sample = [(number, cells + [""] * (width - len(cells))) for number, cells in samples[sheet]]
    return Workbook(file, sheet, Heading.of(file.name, sample, hints, expected))


def _choose_sheet(file: TextFile, sizes: dict[str, int], wanted: str | None) -> str:
    """Return the wanted sheet, or else one so much longer that the rest must be notes."""
    longest, *others = sorted(sizes, key=sizes.__getitem__, reverse=True) or [""]
    if wanted in sizes:
        return wanted
    if wanted is None and sizes and all(3 * sizes[other] <= sizes[longest] for other in others):
        return longest
    problem = (
        f"no sheet {quoted(wanted)}.{did_you_mean(wanted, sizes)}" if wanted else "no one table."
    )
    raise UserError(f"{file.name} has {problem}\nChoose one of {listed(sizes)} with --sheet.")


@contextmanager
def _opened(file: TextFile) -> Iterator[Any]:
    import openpyxl

    with file.opened() as stored:
        try:
            with warnings.catch_warnings(action="ignore"):  # of styles, which are not read
                book = openpyxl.load_workbook(stored, read_only=True, data_only=True)
            with closing(book):
                yield book
        except UserError:
            raise
        except Exception as error:  # a damaged workbook can fail in any of its parsers
            raise UserError(
                f"Cannot read {file.name}: {first_line(error)}.\nSave it again, or as CSV."
            ) from error


def _rows(sheet: Any, start: int, width: int) -> Iterator[Cells]:
    """Yield the non-empty rows, padded to `width` cells. A merged cell repeats in all its rows."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # which some programs state wrongly
    merged, above = _merged(sheet), dict[int, tuple[int, str]]()
    for number, values in enumerate(sheet.iter_rows(min_row=start, values_only=True), start):
        cells = [unescape(value) if isinstance(value, str) else _text(value) for value in values]
        while cells and not cells[-1]:
            cells.pop()
        if not any(map(str.strip, cells)):
            continue
        for column, (last, text) in above.items():
            if number <= last:
                cells += [""] * (column + 1 - len(cells))
                cells[column] = cells[column] or text
        for column, last in merged.get(number, ()):
            if any(cells[column : column + 1]):
                above[column] = last, cells[column]
        yield number, cells + [""] * (width - len(cells))


def _merged(sheet: Any) -> dict[int, set[tuple[int, int]]]:
    """Map a row to the (column, last row) of each merged cell that starts there.

    openpyxl does not give these for a streamed sheet.
    """
    from openpyxl.utils import column_index_from_string

    found: dict[int, set[tuple[int, int]]] = {}
    with sheet._get_source() as xml:
        text = b""
        while block := xml.read(1 << 16):
            text = text[-64:] + block
            for letters, first, last in _MERGED.findall(text) if b"mergeCell" in text else ():
                column = column_index_from_string(letters.decode()) - 1
                found.setdefault(int(first), set()).add((column, int(last)))
    return found


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that a spreadsheet shows
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)
