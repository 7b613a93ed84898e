"""A data set as a task sees it: rows of text and label, from one table or many."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

from snugfit.core.cache import cached
from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, listed, quoted
from snugfit.core.files import fingerprint, read_manifest, write_json
from snugfit.core.samples import first_rows
from snugfit.data.files.file_table import Annotated, Malformed, Record, Table, sample_size
from snugfit.data.files.finding import Data
from snugfit.data.files.hints import Hints
from snugfit.data.readers import sheet
from snugfit.data.readers.delimited import Delimited
from snugfit.data.readers.tables import open_tables
from snugfit.data.readers.tools.export import NOT_AN_EXPORT, Export
from snugfit.data.schema import glue, superglue
from snugfit.data.schema.columns import Columns, Sample, known_names, plain_name
from snugfit.data.schema.label_kinds import has_decimal_commas
from snugfit.data.schema.rows import Row, missing_mark
from snugfit.data.schema.spans import SPANS
from snugfit.data.schema.task_columns import choose_task
from snugfit.data.schema.task_schemas import SCHEMAS, SEARCH_TASKS, Schema

_DEEPEST = 100
_UPLOADS = "/data/upload/", "/data/local-files/"
_TRANSLATION = "translation"
_CHUNK_ROWS = 4096
_CHUNK_CHARACTERS = 1 << 21


@dataclass(frozen=True)
class Source:
    """One or more tables, with the task and the columns that their rows are read for."""

    tables: tuple[tuple[Table, Columns], ...]
    task: str
    metric: str | None = None  # that of the benchmark which the data is laid out for
    skips: bool = False  # whether malformed rows are passed over
    marks_missing: bool = False  # whether a row that lacks a text gets the label MISSING
    # Fields of a `Row` to replace, by its place among `entries`, from 1.
    corrections: Mapping[int, dict[str, Any]] = field(default_factory=dict, hash=False)

    @property
    def schema(self) -> Schema:
        return SCHEMAS[self.task]

    @property
    def halves(self) -> list[str]:
        """The tables' names if they are MNLI's matched and mismatched sets, also scored apart."""
        found = [re.search(r"_((mis)?matched)\b[^/]*$", table.name) for table, _ in self.tables]
        names = [match[1] for match in found if match]
        return names if len(set(names)) == 2 and len(names) == len(found) else []

    @property
    def name(self) -> str:
        more = len(self.tables) - 1
        return self.tables[0][0].name + (f" and {counted(more, 'more file')}" if more else "")

    @property
    def columns(self) -> Columns:
        return self.tables[0][1]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content and the columns read, not of the files' names or dates."""
        return self._hash()

    def check_unchanged(self) -> None:
        """Raise if the data has changed. Call it before caching under the fingerprint."""
        if self._hash() != self.fingerprint:
            raise UserError(f"{self.name} changed while it was read. Run the command again.")

    def cached_json(
        self, entry: str, file: str, version: int, compute: Callable[[], dict[str, Any]]
    ) -> dict[str, Any]:
        """Return a summary of the rows from a cache entry's JSON file, computing it if need be."""

        def build(folder: Path) -> None:
            write_json(folder / file, {"format": version, **compute()})
            self.check_unchanged()

        return cached(entry, lambda folder: read_manifest(folder / file, version), build)

    def _hash(self) -> str:
        tables = [(table.digest(), astuple(columns)) for table, columns in self.tables]
        return fingerprint(self.task, tables, self.skips, *filter(None, [self.corrections]))

    def place(self, table: int, number: int) -> str:
        return self.tables[table][0].place(number)

    def rows(self) -> Iterator[Row]:
        return map(itemgetter(1), self.numbered())

    def cells(self, names: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Yield these cells of each of `rows`, keyed as the first table spells their columns."""
        spelt = [list(map(sample_of(table).require, names)) for table, _ in self.tables]
        return (
            {name: record.get(own) for name, own in zip(spelt[0], columns, strict=True)}
            for (table, _), columns in zip(self.tables, spelt, strict=True)
            for _, record in _records(table)
        )

    def entries(self) -> Iterator[tuple[int, int, Row | Malformed]]:
        """Yield (table index, row number, row), with a `Malformed` for each bad row."""
        return self._corrected() if self.corrections else self._entries()

    def numbered(self) -> Iterator[tuple[int, Row]]:
        """Yield `rows` with their places, which count from 1 through all the tables."""
        for place, (index, number, row) in enumerate(self.entries(), 1):
            if not isinstance(row, Malformed):
                yield place, row
            elif not self.skips:
                raise row.error(self.place(index, number), may_skip=bool(self.columns.label))

    def _corrected(self) -> Iterator[tuple[int, int, Row | Malformed]]:
        for place, (index, number, row) in enumerate(self._entries(), 1):
            if place in self.corrections and isinstance(row, Row):
                row = row._replace(**self.corrections[place])
            yield index, number, row

    def _entries(self) -> Iterator[tuple[int, int, Row | Malformed]]:
        read_row = self.schema.read_row
        for index, (table, columns) in enumerate(self.tables):
            read_label = self.schema.read_label if columns.label else lambda *_: None
            read_label = missing_mark if self.marks_missing else read_label
            for number, record in _records(table):
                row: Any = record
                try:
                    if isinstance(record, Annotated) and columns.label:
                        reason = record.reasons.get(columns.label)
                        label = None if reason else read_label(record, columns)
                        row = read_row(record, columns, label, index, number)
                        row = row._replace(notes=(reason,) if reason else row.notes + record.notes)
                    elif not isinstance(record, Malformed):
                        row = read_row(record, columns, read_label(record, columns), index, number)
                except KeyError as error:
                    lack = f"there is no {quoted(error.args[0])}, only {listed(record)}"
                    row = Malformed(f"{lack}. Give every row the same keys.", record)
                except ValueError as error:
                    row = Malformed(str(error), record)
                yield index, number, row


def _records(table: Table) -> Iterator[tuple[int, Record]]:
    """Yield records with nested cells flattened: SuperGLUE's, and the Hub's translations."""
    for number, record in table.records():
        if isinstance(texts := record.get(_TRANSLATION), dict):
            record = {key: cell for key, cell in record.items() if key != _TRANSLATION} | texts
        if "idx" not in record:
            yield number, record
            continue
        try:
            rows = superglue.flattened(record)
        except ValueError as error:
            rows = [Malformed(str(error), record)]
        for row in rows:
            yield number, row


def sample_of(table: Table, skips: bool = False, may_skip: bool = False) -> Sample:
    width = len(next((record for _, record in table.records()), ()))
    first = first_rows(_records(table), sample_size(width))
    records = [record for _, record in first if not isinstance(record, Malformed)]
    for number, record in first:
        if isinstance(record, Malformed) and not (skips and records):
            raise record.error(table.place(number), may_skip and not skips)
        if _is_too_deep(record):
            raise UserError(f"{table.place(number)}: this is nested too deeply to be a row.")
    if not records:
        raise UserError(f"{table.name} has no rows. Add rows to it, or leave it out.")
    as_read = next(filter(None, (record for _, record in table.records())), {})
    is_reshaped = records[0].keys() != as_read.keys()
    annotations = (table.annotated, table.about) if isinstance(table, Export) else ({}, {})
    columns = tuple(records[0]) if is_reshaped else table.columns
    return Sample(table.name, columns, records, *annotations)


def _is_too_deep(value: Any, room: int = _DEEPEST) -> bool:
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return room < 0 or any(_is_too_deep(x, room - 1) for x in inner if isinstance(x, dict | list))


def open_source(
    data: Data,
    given: Columns,
    earlier: Columns | None = None,
    *,
    task: str = "auto",
    hints: Hints | None = None,
    labelled: bool = True,
    kept: Sequence[str] = (),
) -> Source:
    """Open data, choose its task and columns (see `choose_task`) and log the choice.

    `kept` names further columns that the caller reads with `Source.cells`. The sheets of
    `suggest` have columns of their own, and come after the other tables.
    """
    earlier, hints = earlier or Columns(), hints or Hints()
    expected = (*given.names, *earlier.names) if labelled else given.text or earlier.text
    tables: list[tuple[Table, Columns]] = []
    lines, metric, names = not labelled and not given.text, None, tuple[str, ...]()
    opened = open_tables(data, hints, expected, lines, task)
    sheets = _sheets_among(opened, given, task)
    for table in (table for index, table in enumerate(opened) if index not in sheets):
        sample = sample_of(table, hints.skip_bad_rows, may_skip=labelled)
        copied = set(map(sample.require, kept))
        names = names or tuple(name for name in sample.columns if name not in copied)
        if labelled and not given.label and isinstance(table, Export):
            _refuse_unannotated(table)
        if _TRANSLATION in table.columns and _TRANSLATION not in sample.columns:
            task = "seq2seq" if task == "auto" else task
        if tables:  # later files must have the first one's columns, in any order
            given = tables[0][1]
            _check_alike(tables[0][0], table)
        task, columns = choose_task(sample, task, given, earlier, labelled)
        if columns.label and (SCHEMAS[task].label == "number" or task in SEARCH_TASKS):
            has_commas = has_decimal_commas(sample.values(columns.label))
            has_commas = hints.decimal == "comma" if hints.decimal else has_commas
            columns = replace(columns, separator="," * has_commas)
        if not given.text:
            _refuse_uploads(sample, columns)
        tables.append((table, columns))
        _warn_of_unnamed_cells(table, columns)
        if (known := glue.recognise(sample)) and (known.task, known.columns) == (task, columns):
            metric = known.metrics[0]
        if isinstance(table, Delimited) and not labelled:
            _warn_of_shifts(table, hints.header is None, expected)
            _warn_of_cut_sentences(table, sample, columns)
    for table in map(opened.__getitem__, sorted(sheets)):
        like = tables[0][1] if tables else earlier
        table, task, columns = _open_sheet(table, task, like, hints, labelled)
        tables.append((table, columns))
    source, first = Source(tuple(tables), task, metric, hints.skip_bad_rows), tables[0][0]
    used = set(source.columns.names)
    unused = [name for name in names if name not in used]
    log.info(
        f"Reading {source.name} ({first.format}): {source.columns}"
        + (f"; not using {listed(unused, 6)}" if unused else "")
    )
    return source


def _sheets_among(tables: Sequence[Table], given: Columns, task: str) -> set[int]:
    """Find the sheets, unless there is nothing else and the user asks for other columns."""
    found = {index for index, table in enumerate(tables) if sheet.is_sheet(table)}
    is_redirected = len(found) == len(tables) and set(given.names) - {*sheet.TEXTS, "label"}
    return found if task in ("auto", *sheet.TASKS) and not is_redirected else set()


def _open_sheet(
    table: Table, task: str, like: Columns, hints: Hints, labelled: bool
) -> tuple[Table, str, Columns]:
    texts = tuple(name for name in sheet.TEXTS if name in sheet.sheet_columns(table))
    if like.text and len(texts) != min(len(like.text), 2):
        raise UserError(
            f"{table.name} has {Columns(texts)}, where {counted(len(like.text), 'text')} in each "
            "row would be expected. Check that it is the right file."
        )
    if isinstance(table, Export):
        table = replace(table, task=task) if task == "multilabel" else table
        if labelled:
            _refuse_unannotated(table)
        sample = sample_of(table, hints.skip_bad_rows, may_skip=labelled)
        others = tuple(name for name in sample.columns if name not in ("row", "suggested", "score"))
        chosen = choose_task(replace(sample, columns=others), task, Columns(texts), like, labelled)
        return table, *chosen
    if not labelled:
        return sheet.Sheet(table, task), task, Columns(texts)
    if "label" not in sheet.sheet_columns(table):
        raise UserError(f'{table.name} has no column "label". Give the labels that heading.')
    task = sheet.task_of(table) if task == "auto" else task
    columns = Columns(texts, "label", separator=SPANS if task == "tag" else "")
    return sheet.Sheet(table, task), task, columns


def _refuse_unannotated(export: Export) -> None:
    if not export.layout.marks_labels or export.annotated:
        return
    problem = (
        "has annotations, but none of a kind that is read: choices, numbers, texts, or spans of "
        "plain text (not of HTML, dialogues or images).\nExport one of those"
        if export.has_annotations
        else "holds no accepted annotation of a text. Cancelled items and a model's predictions "
        "do not count.\nAnnotate it and export it again"
    )
    raise UserError(
        f"{export.name} ({export.format}) {problem} or, to use one of {listed(export.columns)} as "
        f"the label, pass --label. {NOT_AN_EXPORT}"
    )


def _refuse_uploads(sample: Sample, columns: Columns) -> None:
    """Refuse a Label Studio export of uploaded files, which holds their paths and no text."""
    texts = sample.values(columns.text[0])
    if texts and all(str(text).startswith(_UPLOADS) for text in texts):
        raise UserError(
            f"{sample.name}: the column {quoted(columns.text[0])} holds the paths of uploaded "
            f"files, such as {quoted(texts[0])}, not their texts.\nPut each file's text in place "
            "of its path or, to use the paths themselves, name the column with --text."
        )


def _warn_of_unnamed_cells(table: Table, columns: Columns) -> None:
    """Warn of cells beyond the last named column, often the end of a text that was split."""
    heading = getattr(table, "heading", None)
    beyond = heading.columns[heading.named :] if heading else ()
    used = set(columns.names)
    unnamed = [name for name in beyond if name not in used]
    records = table.records() if unnamed else ()
    cells = ((n, " ".join(row.get(name, "") for name in unnamed).strip()) for n, row in records)
    strays = ((number, text) for number, text in cells if text)
    if first := next(strays, None):
        log.warning(
            f"{table.name} has {counted(1 + sum(1 for _ in strays), 'row')} with a cell under no "
            f"column name, which is not read; the first is {quoted(first[1])}, in "
            f"{table.place(first[0])}. Check that no separator in a text has shifted the row."
        )


def _warn_of_shifts(table: Delimited, guessed: bool, expected: Collection[str]) -> None:
    """Warn of whatever could misalign predictions, which match rows only by their order."""
    known = known_names(expected)
    has_known_name = any(plain_name(name) in known for name in table.columns)
    if guessed and table.heading.header and not has_known_name:
        log.warning(f"Taking the first line of {table.name} as a header; if not, pass --no-header.")
    if empty := table.empty_rows():
        log.warning(
            f"{table.name} has {counted(empty, 'empty row')}, for which nothing is written."
        )


def _warn_of_cut_sentences(table: Delimited, sample: Sample, columns: Columns) -> None:
    """Warn if prose was taken for a table, as it is when all lines have equally many commas.

    The sign is a space after every separator.
    """
    later = [cell for name in sample.columns[1:] for cell in sample.values(name)]
    is_prose = later and all(cell.startswith(" ") for cell in later)
    if is_prose and not table.heading.header and len(columns.text) < len(sample.columns):
        log.warning(
            f"Each line of {table.name} is cut at {quoted(table.dialect.separator)}, and only "
            f"column {listed(columns.text)} is read. If a line is one text, name the file .txt."
        )


def _check_alike(first: Table, other: Table) -> None:
    numbered = [all(name.isdecimal() for name in table.columns) for table in (first, other)]
    if numbered[0] != numbered[1]:
        raise UserError(
            f"Only one of {first.name} and {other.name} seems to start with column names. "
            "Give all the files a header or none, and say which with --header or --no-header."
        )


def in_chunks(rows: Iterable[Row], share: float = 1) -> Iterator[list[Row]]:
    """Group rows, by count and length, into chunks that keep a tokenizer busy (times `share`)."""
    chunk: list[Row] = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += sum(map(len, row.texts))
        if len(chunk) >= _CHUNK_ROWS * share or characters >= _CHUNK_CHARACTERS * share:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk
