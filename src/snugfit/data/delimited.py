"""CSV and TSV: the separator, the quoting and the header are decided from the data."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from snugfit.core.errors import UserError, counted, listed
from snugfit.data.columns import known_names, plain_name
from snugfit.data.text_file import TextFile

_SAMPLE_LINES = 1000
_SEPARATORS = {"\t": "tab", ",": "comma", ";": "semicolon", "|": "pipe"}
_LONGEST_CELL = 1 << 24  # also ends an unclosed quote before it takes in a whole large file
_NUMBER = re.compile(r"[-+]?\d*\.?\d+")


@dataclass(frozen=True)
class Delimited:
    file: TextFile
    separator: str
    quoting: bool
    header: bool
    columns: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.file.name

    @property
    def format(self) -> str:
        return f"{_SEPARATORS[self.separator]}-separated{'' if self.header else ', no header'}"

    def digest(self) -> str:
        return f"{self.file.digest()}/{self.format}/{self.quoting}"

    def place(self, number: int) -> str:
        return f"{self.name}, line {number}"

    def empty_rows(self) -> int:
        """How many rows `records` passes over, not counting any at the very start or end."""
        rows = _reader(self.file.lines(), self.separator, self.quoting, strict=False)
        first = last = kept = 0
        for number, cells in enumerate(rows, 1):
            if _is_row(cells):
                first, last, kept = first or number, number, kept + 1
        return last - first + 1 - kept

    def records(self) -> Iterator[tuple[int, dict[str, str]]]:
        rows = _rows(self.file, self.separator, self.quoting)
        heading = next(rows)[1] if self.header else None
        for number, cells in rows:
            if len(cells) != len(self.columns):
                raise UserError(
                    f"{self.place(number)}: found {counted(len(cells), 'cell')} where the first "
                    f"line has {len(self.columns)}: {listed(cells, 5)}.\nGive each row the same "
                    f"columns, with double quotes around a text that holds a "
                    f"{_SEPARATORS[self.separator]} or a line break."
                )
            if cells == heading and len(cells) > 1:
                raise UserError(
                    f"{self.place(number)}: the header comes again here. Remove that line. "
                    "To use several files, name them all rather than joining them."
                )
            yield number, dict(zip(self.columns, cells, strict=True))


def open_delimited(file: TextFile, header: bool | None, expected: Collection[str]) -> Delimited:
    """Work out how a file that is not empty was written. `expected` are likely column names."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    separator = _find_separator(list(islice(file.lines(), _SAMPLE_LINES)), file.suffix)
    quoting = separator != "\t" or _tabs_are_quoted(file)
    sample = [cells for _, cells in islice(_rows(file, separator, quoting), _SAMPLE_LINES)]
    if not sample:
        raise UserError(f"{file.name} has only empty cells. Add rows to it, or leave it out.")
    if header is None:
        _refuse_late_header(file, separator, quoting, known_names(expected))
        header = _is_header(sample[0], sample[1:], expected)
    names = sample[0] if header else [""] * len(sample[0])
    columns = tuple(name.strip() or str(number) for number, name in enumerate(names, 1))
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise UserError(
            f"{file.name}: more than one column is named {listed(twice)}. "
            "Rename one, or pass --no-header if the first line is data."
        )
    return Delimited(file, separator, quoting, header, columns)


def _reader(lines: Iterable[str], separator: str, quoting: bool, strict: bool) -> Any:
    mode: Any = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    return csv.reader(lines, delimiter=separator, quoting=mode, strict=strict)


def _is_row(cells: list[str]) -> bool:
    # A lone "" is how an empty text is written in a table of one column.
    return any(map(str.strip, cells)) or cells == [""]


def _rows(file: TextFile, separator: str, quoting: bool) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold anything, each with the number of the line where it starts."""
    reader = _reader(file.lines(), separator, quoting, strict=True)
    number = 1
    try:
        for cells in reader:
            if _is_row(cells):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file.name}, line {number}: a quoted cell does not end properly ({error}).\n"
            'Close it with a double quote, and write any quote inside it twice ("").'
        ) from error


def _find_separator(lines: list[str], suffix: str) -> str:
    """The separator that cuts most lines into as many cells as the first."""

    def fit(separator: str) -> float:
        rows = _reader(filter(str.strip, lines), separator, quoting=separator != "\t", strict=False)
        widths = [len(cells) for cells in rows]
        return widths.count(widths[0]) / len(widths) if widths and widths[0] > 1 else 0

    usual = "\t" if suffix == ".tsv" else ","
    # Of equal fits the tab wins, since texts often hold commas and seldom tabs.
    best = max(["\t", usual, *_SEPARATORS], key=fit)
    return best if fit(best) > 0.5 or fit(usual) < fit(best) else usual


def _tabs_are_quoted(file: TextFile) -> bool:
    """Whether `"` quotes cells, as spreadsheets have it, or is plain text, as in GLUE.

    The first quote may come anywhere, so this reads on until it has seen enough of them.
    """
    widths: set[int] = set()

    def lines() -> Iterable[str]:
        quotes = 0
        for line in file.lines():
            if line.strip():
                widths.add(line.count("\t"))
            yield line
            quotes += line.count('"')
            if quotes >= 2 * _SAMPLE_LINES and quotes % 2 == 0:
                return

    reader = _reader(lines(), "\t", quoting=True, strict=True)
    try:
        rows = sum(1 for _ in reader)
    except csv.Error:
        return False
    # If quoting joins lines that are each a whole row, two stray quotes happened to pair up.
    return rows == reader.line_num or len(widths) > 1 or widths == {0}


def _refuse_late_header(file: TextFile, separator: str, quoting: bool, known: set[str]) -> None:
    """Under a title, the real header would otherwise be read as a row, and its names as a class."""
    for index, (number, cells) in enumerate(islice(_rows(file, separator, quoting), 10)):
        if len({plain_name(cell) for cell in cells} & known) >= min(len(cells), 2):
            if index and len(cells) > 1:
                raise UserError(
                    f"{file.name}, line {number}: {listed(cells, 4)} looks like the header. Remove "
                    "the lines above it or, if it is data, pass --header or --no-header."
                )
            return


def _is_header(first: list[str], rest: list[list[str]], expected: Collection[str]) -> bool:
    rest = [row for row in rest if len(row) == len(first) and row != first]
    columns = [Counter(row[index] for row in rest) for index in range(len(first))]
    names = known_names(expected)
    known = [plain_name(cell) in names for cell in first]
    if all(known):
        return True
    if any(cell and cell in column for cell, column in zip(first, columns, strict=True)):
        return False
    if any(known):
        return True
    if any(_NUMBER.fullmatch(cell) for cell in first):
        return False
    # A column whose values all come again is a label, and the first cell is not one of them.
    if any(len(column) > 1 and min(column.values()) > 1 for column in columns):
        return True
    return all(len(cell.split()) <= 3 and len(cell) <= 40 for cell in first)
