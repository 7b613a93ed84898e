"""A data set as a task sees it: rows of text and label, from one table or many."""

import json
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, listed, quoted
from snugfit.core.files import fingerprint
from snugfit.data.columns import Columns, Sample, choose_columns, known_names, plain_name
from snugfit.data.delimited import Delimited
from snugfit.data.tables import Data, Table, open_tables

_SAMPLE_ROWS = 1000
_CHUNK_ROWS = 4096
_CHUNK_CHARACTERS = 1 << 21


class Row(NamedTuple):
    texts: tuple[str, ...]
    label: str  # empty if the row has none
    table: int
    number: int


@dataclass(frozen=True)
class Source:
    tables: tuple[tuple[Table, Columns], ...]

    @property
    def name(self) -> str:
        more = len(self.tables) - 1
        return self.tables[0][0].name + (f" and {counted(more, 'more file')}" if more else "")

    @property
    def columns(self) -> Columns:
        return self.tables[0][1]

    @cached_property
    def fingerprint(self) -> str:
        """Follows the content and the columns read, not the files' names or dates."""
        return self._hash()

    def check_unchanged(self) -> None:
        """Call before caching anything under the fingerprint."""
        if self._hash() != self.fingerprint:
            raise UserError(f"{self.name} changed while it was read. Run the command again.")

    def _hash(self) -> str:
        return fingerprint([(table.digest(), c.text, c.label) for table, c in self.tables])

    def place(self, table: int, number: int) -> str:
        return self.tables[table][0].place(number)

    def rows(self) -> Iterator[Row]:
        for index, (table, columns) in enumerate(self.tables):
            for number, record in table.records():
                try:
                    texts = tuple([cell_text(record[column]) for column in columns.text])
                    label = "" if columns.label is None else cell_text(record.get(columns.label))
                except KeyError as error:
                    raise UserError(
                        f"{table.place(number)}: there is no {quoted(error.args[0])}, only "
                        f"{listed(record)}. Give every row the same keys."
                    ) from None
                except ValueError as error:
                    raise UserError(f"{table.place(number)}: {error}") from None
                yield Row(texts, label.strip(), index, number)


def cell_text(value: Any) -> str:
    """A cell as text. JSON and Python data may also hold numbers, booleans and nothing."""
    if isinstance(value, str):
        try:
            value.isascii() or value.encode()
        except UnicodeEncodeError:
            raise ValueError("the text holds half of a surrogate pair. Remove it.") from None
        return value
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise ValueError(
        f"expected one text or label, found the {type(value).__name__} {quoted(value)}. "
        "Choose other columns with --text and --label."
    )


def open_source(
    data: Data,
    given: Columns,
    earlier: Columns | None = None,
    *,
    header: bool | None = None,
    labelled: bool = True,
) -> Source:
    """Open data, settle its columns (see `choose_columns`) and say which they are."""
    earlier = earlier or Columns()
    expected = given.text or earlier.text
    if labelled:
        expected = (*given.names, *earlier.names)
    tables: list[tuple[Table, Columns]] = []
    for table in open_tables(data, header, expected, lines=not labelled and not given.text):
        records = [record for _, record in islice(table.records(), _SAMPLE_ROWS)]
        if not records:
            raise UserError(f"{table.name} has no rows. Add rows to it, or leave it out.")
        sample = Sample(table.name, table.columns, records)
        if tables:  # later files must have the first one's columns, in any order
            given = tables[0][1]
            _check_alike(tables[0][0], table)
        tables.append((table, choose_columns(sample, given, earlier, labelled)))
        if isinstance(table, Delimited) and not labelled:
            _warn_of_shifts(table, header is None, expected)
    source, first = Source(tuple(tables)), tables[0][0]
    unused = [name for name in first.columns if name not in source.columns.names]
    log.info(
        f"Reading {source.name} ({first.format}): {source.columns}"
        + (f"; not using {listed(unused, 6)}" if unused else "")
    )
    return source


def _warn_of_shifts(table: Delimited, guessed: bool, expected: Collection[str]) -> None:
    """Predictions are matched to rows by their order alone, so say what could upset that."""
    known = known_names(expected)
    if guessed and table.header and not any(plain_name(name) in known for name in table.columns):
        log.warning(f"Taking the first line of {table.name} as a header; if not, pass --no-header.")
    if empty := table.empty_rows():
        log.warning(
            f"{table.name} has {counted(empty, 'empty row')}, for which nothing is written."
        )


def _check_alike(first: Table, other: Table) -> None:
    numbered = [all(name.isdecimal() for name in table.columns) for table in (first, other)]
    if numbered[0] != numbered[1]:
        raise UserError(
            f"Only one of {first.name} and {other.name} seems to start with column names. "
            "Give all the files a header or none, and say which with --header or --no-header."
        )


def in_chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    """Enough rows at a time to keep a tokenizer busy, however long the texts are."""
    chunk: list[Row] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += sum(map(len, row.texts))
        if len(chunk) == _CHUNK_ROWS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
