"""One sheet of an xlsx workbook as a table. Its cells become the text that they hold."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from snugfit.core.errors import UserError, did_you_mean, first_line, listed, quoted
from snugfit.data.files.file_table import FileTable, Record
from snugfit.data.files.hints import Hints
from snugfit.data.files.text_file import TextFile
from snugfit.data.readers.heading import Cells, Heading

_Filled = tuple[int, dict[int, str]]  # a row's number, and its texts by column, from 0

_SAMPLE_ROWS = 1000
_NEAR_COLUMNS = 256  # beyond these, a column that is empty in the sample is not part of the table
# Parsing costs by the tag, of which a stored byte holds one or two. A file may pass one of these
# limits, but not both.
_MOST_TAGS, _MOST_TAGS_A_BYTE = 1 << 19, 20
_CELL_BYTES = 8  # what an empty cell takes in a row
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
    places: tuple[int, ...]  # of the table's columns in the sheet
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
            filled = _rows(self.file, book[self.sheet], self.heading.start, len(self.places))
            rows = _laid_out(filled, self.places)
            yield from self.heading.records(rows, "Clear the cells to the right of the table.")


def open_workbook(file: TextFile, hints: Hints, expected: Collection[str]) -> Workbook:
    _check_tags(file)
    start = (hints.skip_lines or 0) + 1
    with _opened(file) as book:
        sheets = [each for each in book.worksheets if hints.sheet or each.sheet_state == "visible"]
        samples = {s.title: list(islice(_rows(file, s, start), _SAMPLE_ROWS)) for s in sheets}
    sheet = _choose_sheet(file, {name: len(rows) for name, rows in samples.items()}, hints.sheet)
    used = {column for _, texts in samples[sheet] for column in texts}
    near = max((column + 1 for column in used if column < _NEAR_COLUMNS), default=0)
    places = tuple(sorted(used.union(range(near))))
    heading = Heading.of(file.name, list(_laid_out(samples[sheet], places)), hints, expected)
    # A column without a name goes by its number in the sheet.
    names = (str(places[n] + 1) if x == str(n + 1) else x for n, x in enumerate(heading.columns))
    return Workbook(file, sheet, replace(heading, columns=tuple(names)), places)


def _check_tags(file: TextFile) -> None:
    """Refuse a workbook whose XML would take far longer to parse than its size suggests."""
    tags, most = 0, max(_MOST_TAGS, _MOST_TAGS_A_BYTE * file.size)
    with file.opened() as stored, zipfile.ZipFile(stored) as archive:
        for member in (each for each in archive.infolist() if not each.flag_bits & 1):
            with archive.open(member) as part:
                for block in iter(partial(part.read, 1 << 20), b""):
                    if (tags := tags + block.count(b"<")) > most:
                        raise UserError(
                            f"{file.name} unpacks to over {_MOST_TAGS_A_BYTE} XML tags for each of "
                            "its bytes, as no ordinary workbook does. Save the sheet as CSV."
                        )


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
                book = openpyxl.load_workbook(stored, read_only=True, keep_links=False)
            with closing(book):
                yield book
        except UserError:
            raise
        except Exception as error:  # a damaged workbook can fail in any of its parsers
            raise UserError(
                f"Cannot read {file.name}: {first_line(error)}.\nSave it again, or as CSV."
            ) from error


def _rows(file: TextFile, sheet: Any, start: int, width: int = 0) -> Iterator[_Filled]:
    """Yield the non-empty rows of a table `width` wide. A merged cell repeats in all its rows."""
    merged, above, size = _merged(sheet), dict[int, tuple[int, str]](), 0
    for number, texts in _stored_rows(sheet):
        if number < start or all(map(str.isspace, texts.values())):
            continue
        above = {column: cell for column, cell in above.items() if number <= cell[0]}
        texts = {column: text for column, (_, text) in above.items()} | texts
        above |= {at: (last, texts[at]) for at, last in merged.get(number, ()) if at in texts}
        # Any number of cells can share one stored text.
        size += sum(map(len, texts.values())) + _CELL_BYTES * max(len(texts), width)
        try:
            file.check_expansion(size)
        except UserError as error:
            raise UserError(f"{error} To do so, save the sheet as CSV.") from None
        yield number, texts


def _stored_rows(sheet: Any) -> Iterator[_Filled]:
    """Yield only what the file holds, where `iter_rows` would fill in every gap."""
    from openpyxl.utils.escape import unescape
    from openpyxl.worksheet._reader import WorkSheetParser

    book = sheet.parent
    dates = book.epoch, book._date_formats, book._timedelta_formats
    with sheet._get_source() as xml:
        parser = WorkSheetParser(xml, sheet._shared_strings, True, *dates)  # values, not formulas
        for number, cells in parser.parse():
            parser.row_dimensions.clear()
            texts = ((cell["column"] - 1, _text(cell["value"])) for cell in cells)
            yield number, {column: unescape(text) for column, text in texts if text}


def _laid_out(rows: Iterable[_Filled], places: Sequence[int]) -> Iterator[Cells]:
    """Give each row a cell for each of `places`, and after those any others that it has."""
    for number, texts in rows:
        rest = dict(texts)
        yield number, [*[rest.pop(place, "") for place in places], *rest.values()]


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
