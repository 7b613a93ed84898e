"""The CSV and TSV reader, which detects the separator and the quoting."""

import csv
import re
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from snugfit.data.files.file_table import FileTable, Malformed, Record, check_width, sample_size
from snugfit.data.files.hints import QUOTES, SEPARATORS, Hints
from snugfit.data.files.text_file import TextFile
from snugfit.data.readers.formula_guard import is_marked, unguard
from snugfit.data.readers.heading import Heading, title_rows

_SAMPLE_LINES = 1000
_LONGEST_CELL = 1 << 24  # also ends an unclosed quote before it takes in a whole large file
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*')


class Dialect(NamedTuple):
    separator: str
    quote: str  # or none
    is_spaced: bool = False  # whether a space may stand between a separator and a quote

    def reader(self, lines: Iterable[str], strict: bool = True) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        mode: Any = csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE
        marks: dict[str, Any] = {"delimiter": self.separator, "quotechar": self.quote or None}
        return csv.reader(
            lines, quoting=mode, skipinitialspace=self.is_spaced, strict=strict, **marks
        )

    def rows(self, lines: list[str]) -> list[list[str]]:
        return [cells for cells in self.reader(lines, strict=False) if _is_row(cells)]


@dataclass(frozen=True)
class Delimited(FileTable):
    dialect: Dialect
    heading: Heading

    @property
    def columns(self) -> tuple[str, ...]:
        return self.heading.columns

    @property
    def format(self) -> str:
        single = ", in single quotes" * (self.dialect.quote == "'")
        return f"{self._separator}-separated{single}{'' if self.heading.header else ', no header'}"

    @property
    def _separator(self) -> str:
        return SEPARATORS.get(self.dialect.separator, repr(self.dialect.separator))

    def digest(self) -> str:
        heading = self.heading
        return f"{self.file.digest()}/{tuple(self.dialect)}/{heading.start}/{heading.header}"

    def empty_rows(self) -> int:
        """Count the rows that `records` skips, except those at the very start or end."""
        lines = islice(self.file.lines(), self.heading.start - 1, None)
        first = last = kept = 0
        for number, cells in enumerate(self.dialect.reader(lines, strict=False), 1):
            if _is_row(cells):
                first, last, kept = first or number, number, kept + 1
        return last - first + 1 - kept

    def records(self) -> Iterator[tuple[int, Record]]:
        advice = (
            "Give each row the same columns, with double quotes around a text that holds a "
            f"{self._separator} or a line break."
        )
        if len(self.columns) == 1:
            advice += " If each line is one text, pass --layout lines."
        return self.heading.records(_rows(self.file, self.dialect, self.heading.start), advice)


class Guarded(Delimited):
    """A file in which snugfit put an apostrophe before cells that look like formulas."""

    def digest(self) -> str:
        return f"{super().digest()}/guarded"

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, record in super().records():
            cells = {name: unguard(cell) for name, cell in record.items()}
            yield number, record if isinstance(record, Malformed) else cells


def open_delimited(file: TextFile, hints: Hints, expected: Collection[str]) -> Delimited:
    """Detect a non-empty file's dialect and header. `expected` are likely column names."""
    start, separator = (hints.skip_lines or 0) + 1, hints.mark
    lines = sample_lines(file, start)
    kind = Guarded if lines and is_marked(lines[0]) else Delimited
    if lines and (stated := _EXCELS_HINT.fullmatch(lines[0])):
        start, separator, lines = start + 1, separator or stated[1], lines[1:]
    separator = separator or find_separator(lines, file.suffix, expected)[0]
    width = max(map(len, Dialect(separator, '"').rows(lines[:1])), default=1)
    check_width(file.name, width)
    if hints.quote is None:
        dialect = _find_quotes(file, lines, separator)
    else:
        dialect = Dialect(separator, QUOTES[hints.quote])
    rows = list(islice(_rows(file, dialect, start), sample_size(width)))
    if rows and isinstance(rows[0][1], Malformed):
        raise rows[0][1].error(f"{file.name}, line {rows[0][0]}")
    sample = [(number, cells) for number, cells in rows if not isinstance(cells, Malformed)]
    return kind(file, dialect, Heading.of(file.name, sample, hints, expected))


def sample_lines(file: TextFile, start: int = 1) -> list[str]:
    lines, size = [], 0
    for line in islice(file.lines(), start - 1, start - 1 + _SAMPLE_LINES):
        lines.append(line[: _LONGEST_CELL // 2])
        if (size := size + len(line)) > _LONGEST_CELL // 2:
            break
    return lines


def _is_row(cells: list[str]) -> bool:
    # A lone "" is how an empty text is written in a table of one column.
    return any(map(str.strip, cells)) or cells == [""]


def _rows(
    file: TextFile, dialect: Dialect, number: int
) -> Iterator[tuple[int, list[str] | Malformed]]:
    """Yield the non-empty rows from line `number` on, each after the line where it starts."""
    source, again, taken = islice(file.lines(), number - 1, None), deque[str](), list[str]()

    def lines() -> Iterator[str]:
        while line := again.popleft() if again else next(source, ""):
            taken.append(line)
            yield line

    while True:
        try:
            for cells in dialect.reader(lines()):
                if _is_row(cells):
                    yield number, cells
                number += len(taken)
                taken.clear()
            return
        except csv.Error as error:
            message = (
                f"a quoted cell does not end properly ({error}).\nClose it, and write any quote "
                'inside it twice (""). If quotes are plain text here, pass --quote none.'
            )
        # A stray quote must not take the rows after it along.
        yield number, Malformed(message, taken[0])
        again.extendleft(reversed(taken[1:]))
        number += 1
        taken.clear()


def find_separator(lines: list[str], suffix: str, expected: Collection[str]) -> tuple[str, float]:
    """Detect the separator, and return it with the share of lines that fit it.

    A line fits if it splits into as many cells as the table's first.
    """

    def fit(separator: str, quote: str) -> float:
        rows = Dialect(separator, quote, is_spaced=True).rows(lines)
        # A title counts against a separator, or a header cut by another would pass for one.
        count, rows = len(rows), rows[title_rows(rows, expected) :]
        if not rows or (width := len(rows[0])) == 1:
            return 0
        least = max(2, *(place for place, cell in enumerate(rows[0], 1) if cell.strip()), 0)
        return sum(len(row) >= least and not any(row[width:]) for row in rows) / count

    def best_fit(separator: str) -> float:
        quotes = {"" if separator == "\t" else '"', '"'}
        quotes.update(dialect.quote for dialect in _unusual(lines, separator))
        return max(fit(separator, quote) for quote in quotes)

    usual = "\t" if suffix == ".tsv" else ","
    fits = {separator: best_fit(separator) for separator in ["\t", usual, *SEPARATORS]}
    # Of equal fits the tab wins, since texts often hold commas and seldom tabs.
    best = max(fits, key=fits.__getitem__)
    return (best, fits[best]) if fits[best] else (usual, 0)


def _encloses(dialect: Dialect, line: str) -> bool:
    """Whether the line has a cell that is quoted in this way."""
    quote, mark = dialect.quote, re.escape(dialect.separator)
    before = f"{mark} " if dialect.is_spaced else f"(^|{mark})"
    cell = rf"{before}{quote}([^{quote}]|{quote}{quote})*{quote}({mark}|\s*$)"
    return bool(re.search(cell, line[:10_000]))


def _unusual(lines: list[str], separator: str) -> list[Dialect]:
    """Return the rarer quoting dialects that some line shows."""
    ways = [Dialect(separator, '"', True), Dialect(separator, "'"), Dialect(separator, "'", True)]
    return [way for way in ways if any(_encloses(way, line) for line in lines)]


def _find_quotes(file: TextFile, lines: list[str], separator: str) -> Dialect:
    """Detect the quoting: the usual, unless every row shows another or it evens the row widths."""
    usual = Dialect(separator, '"' if separator != "\t" or _tabs_are_quoted(file) else "")
    others = [way for way in _unusual(lines, separator) if usual.quote or way.quote == "'"]
    rows = [line for line in lines if line.strip()][1:]
    shown = [way for way in others if rows[1:] and all(_encloses(way, line) for line in rows)]

    def evenness(dialect: Dialect) -> float:
        widths = list(map(len, dialect.rows(lines)))
        return max(Counter(widths).values(), default=0) / max(len(widths), 1)

    return max([*shown, usual, *others], key=evenness)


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

    reader = Dialect("\t", '"').reader(lines())
    try:
        rows = sum(1 for _ in reader)
    except csv.Error:
        return False
    # If quoting joins lines that are each a whole row, two stray quotes happened to pair up.
    return rows == reader.line_num or len(widths) > 1 or widths == {0}
