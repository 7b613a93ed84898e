"""Detecting the top of a table: title rows, a header or its absence, and the column names."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, listed, quoted
from snugfit.data.files.file_table import Malformed, Record, check_width
from snugfit.data.files.hints import Hints
from snugfit.data.schema.columns import known_names, plain_name

Cells = tuple[int, list[str]]  # a row that holds anything, after its number
_NUMBER = re.compile(r"[-+]?\d*[.,]?\d+")
_TITLE_ROWS = 10


@dataclass(frozen=True)
class Heading:
    """Where a table starts, whether it has a header, and what its columns are called.

    Attributes:
        start: The number of the table's first row, be that the header or data.
        named: How many cells a row must have: up to the last column with a name.
    """

    start: int
    header: bool
    columns: tuple[str, ...]
    named: int

    @classmethod
    def of(
        cls, name: str, sample: Sequence[Cells], hints: Hints, expected: Collection[str]
    ) -> Self:
        if not sample:
            raise UserError(f"{name} has only empty cells. Add rows to it, or leave it out.")
        is_open = hints.skip_lines is None and hints.header is not False
        above = title_rows([cells for _, cells in sample], expected) if is_open else 0
        (start, first), *rest = sample[above:]
        check_width(name, len(first))
        if above:
            title = quoted(" ".join(sample[0][1]).strip())
            log.info(f"{name}: passing over {title}, above the header. See --skip-lines.")
        header = hints.header
        if header is None:
            header = bool(above) or _is_header(first, [cells for _, cells in rest], expected)
        names = [cell.strip() for cell in first] if header else [""] * len(first)
        columns = tuple(each or str(number) for number, each in enumerate(names, 1))
        if twice := [each for each, count in Counter(columns).items() if count > 1]:
            raise UserError(
                f"{name}: more than one column is named {listed(twice)}. "
                "Rename one, or pass --no-header if the first line is data."
            )
        named = max((place for place, each in enumerate(names, 1) if each), default=len(names))
        return cls(start, header, columns, named)

    def records(
        self, rows: Iterable[tuple[int, list[str] | Malformed]], advice: str
    ) -> Iterator[tuple[int, Record]]:
        """Turn the rows from `start` on into records. `advice` is for a row of the wrong width."""
        rows, width = iter(rows), len(self.columns)
        heading = next(rows)[1] if self.header else None
        for number, cells in rows:
            if isinstance(cells, Malformed):
                yield number, cells
            elif len(cells) != width and (
                len(cells) < self.named or any(map(str.strip, cells[width:]))
            ):
                found = f"found {counted(len(cells), 'cell')} where the first line has {width}"
                yield number, Malformed(f"{found}: {listed(cells, 5)}.\n{advice}", cells)
            elif cells == heading and width > 1:
                message = (
                    "the header comes again here. Remove that line. To use several files, name "
                    "them all rather than joining them."
                )
                yield number, Malformed(message, cells)
            else:
                cells = cells if len(cells) >= width else cells + [""] * (width - len(cells))
                yield number, dict(zip(self.columns, cells))  # noqa: B905 (a keyword is slower)


def title_rows(rows: Sequence[list[str]], expected: Collection[str]) -> int:
    """Count the rows above the header. Return 0 unless there clearly is a header further down."""
    known, is_sparse = known_names(expected), True
    for index, cells in enumerate(rows[:_TITLE_ROWS]):
        filled = [cell for cell in cells if cell.strip()]
        names = {plain_name(cell) for cell in filled} & known
        if len(names) > 1 or (names and len(filled) > 1 and not index):
            return index
        rest = rows[index + 1 :]
        if len(filled) > 1 and is_sparse and index and _is_header(cells, rest, expected):
            is_brief = all(len(cell.split()) <= 5 for cell in filled)
            if is_brief and sum(len(row) == len(cells) for row in rest) > 0.9 * len(rest):
                return index
        is_sparse = is_sparse and len(filled) <= 1 and not names
    return 0


def _is_header(first: list[str], rest: Sequence[list[str]], expected: Collection[str]) -> bool:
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
