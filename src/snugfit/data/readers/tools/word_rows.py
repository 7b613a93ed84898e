"""A table with a word on each row, as Kaggle's NER data sets are, read a sentence at a time."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from snugfit.data.files.file_table import Malformed, Record, Table
from snugfit.data.schema.cells import cell_text
from snugfit.data.schema.columns import is_prose, plain_name
from snugfit.data.schema.tags import are_entity_tags, parts

_WORD = re.compile(r"words?|tokens?|form")
_GROUP = re.compile(r"(sent(ence)?|doc(ument)?)(id|idx|index|no|nr|num|number)?")
_OTHER_TAGS = re.compile(r"[ux]?pos(tags?)?|tags?")


@dataclass(frozen=True)
class WordRows:
    """A record is a sentence, with a list in each column but the `groups`.

    Attributes:
        groups: A sentence ends where one of these columns has a new value. Without any, it ends
            at an empty row.
    """

    table: Table
    groups: tuple[str, ...]
    format = "a word on each row"

    @property
    def name(self) -> str:
        return self.table.name

    @property
    def columns(self) -> tuple[str, ...]:
        return self.table.columns

    def digest(self) -> str:
        return f"{self.table.digest()}/words"

    def place(self, number: int) -> str:
        return self.table.place(number)

    def records(self) -> Iterator[tuple[int, Record]]:
        for _, group in groupby(self._keyed(), lambda word: word[0]):
            _, numbers, rows = zip(*group, strict=True)
            bad = [
                (n, row) for n, row in zip(numbers, rows, strict=True) if isinstance(row, Malformed)
            ]
            cells = {name: [_cell(row, name) for row in rows] for name in self.columns}
            ids = {name: cells[name][0] for name in self.groups}
            yield bad[0] if bad else (numbers[0], cells | ids)

    def _keyed(self) -> Iterator[tuple[object, int, Record]]:
        """Yield each row after a key of its sentence. An id may stand on the first row alone."""
        ids = [""] * len(self.groups)
        for index, (number, row) in enumerate(self.table.records()):
            new = (_cell(row, name) for name in self.groups)
            ids = [cell or old for cell, old in zip(new, ids, strict=True)]
            yield ids or number - index, number, row


def _cell(row: Record, name: str) -> str:
    cell = row.get(name)
    return cell_text(cell).strip() if isinstance(cell, int | float) else str(cell or "").strip()


def names_words(header: str) -> bool:
    """Whether a line names a column of words, and one that says which sentence each is in."""
    names = list(map(plain_name, re.split(r"[,;|\t]", header)))
    return any(map(_WORD.fullmatch, names)) and any(map(_GROUP.fullmatch, names))


def recognise(table: Table, first: Sequence[tuple[int, Record]], task: str) -> WordRows | None:
    rows = [row for _, row in first]
    if task not in ("auto", "tag") or not all(
        isinstance(cell, str | int | float | None) for cell in rows[0].values()
    ):
        return None
    cells = {name: [_cell(row, name) for row in rows] for name in rows[0]}
    names = {name: plain_name(name) for name in cells}
    singles = [name for name in cells if _are_words(cells[name])]
    groups = [name for name in cells if _GROUP.fullmatch(names[name]) and _has_runs(cells[name])]
    if not any(_are_tags(cells[name]) for name in singles):
        has_words = any(_WORD.fullmatch(names[name]) for name in singles)
        has_tags = task == "tag" or any(_OTHER_TAGS.fullmatch(names[name]) for name in singles)
        return WordRows(table, tuple(groups)) if groups and has_words and has_tags else None
    words = [name for name in singles if not _are_tags(cells[name]) and not _are_ids(cells[name])]
    has_prose = any(is_prose(cells[name]) for name in cells if name not in groups)
    if has_prose or not any(cell.isalpha() for name in words for cell in cells[name]):
        return None
    groups = groups or [name for name in cells if _are_ids(cells[name])]
    has_gaps = first[-1][0] - first[0][0] >= len(first)
    return WordRows(table, tuple(groups)) if groups or has_gaps else None


def _are_words(cells: list[str]) -> bool:
    return sum(len(cell.split()) == 1 and cell[1:2] != '"' for cell in cells) > 0.8 * len(cells)


def _are_tags(cells: list[str]) -> bool:
    tags = [cell for cell in cells if parts(cell)[0]]
    return len(tags) >= 0.8 * len(cells) and are_entity_tags(tags) and any(t[2:] for t in tags)


def _runs(cells: list[str]) -> list[str]:
    return [cell for cell, _ in groupby(filter(None, cells))]


def _has_runs(cells: list[str]) -> bool:
    return 0 < len(_runs(cells)) <= len(cells) / 2


def _are_ids(cells: list[str]) -> bool:
    """Whether each value stands for one stretch of several rows, and never comes again."""
    runs = _runs(cells)
    has_digits = all(re.search(r"\d", cell) for cell in runs)
    return has_digits and 1 < len(set(runs)) == len(runs) <= len(cells) / 2
