"""`--corrections`: the edited sheet of a review, laid over the data as it is read."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted, did_you_mean, listed, quoted
from snugfit.data.dataset.labels import label_key
from snugfit.data.dataset.source import Source
from snugfit.data.dataset.typed_labels import (
    converted_error,
    is_convertible,
    number_in,
    unconverted,
)
from snugfit.data.files.file_table import Malformed, Record, Table
from snugfit.data.files.hints import Hints
from snugfit.data.readers.delimited import Delimited
from snugfit.data.readers.sheet import TEXTS, is_blank, sheet_columns, sheet_records, split_labels
from snugfit.data.readers.tables import open_tables
from snugfit.data.schema.cells import cell_text, words_of
from snugfit.data.schema.markup import marked_spans, marked_up
from snugfit.data.schema.rows import Row, spans_of, write_texts
from snugfit.data.schema.spans import Span
from snugfit.data.schema.tags import (
    OUTSIDE,
    Entity,
    are_entity_tags,
    entities,
    parts,
    tag_of,
    tags_of,
    type_of,
)

LONGEST_CELL = 32_000  # characters; Excel's limit is a little over
_FEWEST_USES = 3  # or else a label that the data lacks is taken for a slip
_ROW = re.compile(r"(\d{1,3}([,. ]\d{3})+|\d{1,15})(\.0)?", re.ASCII)
_DROPPED = {"label": None, "offsets": None, "notes": ("dropped",)}


class _Entry(NamedTuple):
    """One row of a sheet."""

    place: str
    cells: Record
    is_csv: bool


def label_cell(row: Row, task: str, marks_entities: bool) -> Any:
    """Return a row's label as a sheet shows it: a name, a list of names, or the marked-up text."""
    if task != "tag":
        return row.label if task == "classify" else list(row.label)
    if row.words is None:
        return marked_up(row.texts[0], spans_of(row))
    words = (Entity(tag, n, n + 1) for n, tag in enumerate(row.label) if tag != OUTSIDE)
    found, starts = entities(row.label) if marks_entities else words, _starts(row.words)
    return marked_up(row.texts[0], [Span(starts[a], starts[b] - 1, kind) for kind, a, b in found])


def corrected(source: Source, paths: Sequence[str], names: Mapping[str, str]) -> Source:
    """Return the source with the labels of these sheets. For a row in several, the last counts.

    Args:
        names: The name that sheets show for each spelling of a label in the data.
    """
    sheets = [_entries(table) for path in paths for table in _open(path, source)]
    labels, fields = _Labels(source.task, names), dict[int, dict[str, Any]]()
    wanted, number = {n for sheet in sheets for n in sheet}, 0
    for number, (table, line, row) in enumerate(source.entries(), 1):
        for entry in (sheet[number] for sheet in sheets if number in wanted and number in sheet):
            try:
                _check_text(entry.cells, row, f"row {number:,} ({source.place(table, line)})")
                assert isinstance(row, Row)
                fields[number] = labels.changed_fields(entry, row)
            except ValueError as error:
                raise UserError(f"{entry.place}: {error}") from None
    for place, row_number in ((x.place, n) for s in sheets for n, x in s.items() if n > number):
        raise UserError(
            f"{place}: there is no row {row_number:,}, since {source.name} has only {number:,}. "
            "Give the data that was reviewed, or review it again."
        )
    labels.check_new()
    changes = {number: each for number, each in fields.items() if each}
    dropped = sum(each is _DROPPED for each in changes.values())
    if changes:
        log.info(
            f"Corrections: {counted(len(changes) - dropped, 'label')} changed, "
            f"{counted(dropped, 'row')} dropped, {len(fields) - len(changes):,} unchanged"
        )
    else:
        log.warning(f'{", ".join(paths)} changes no label. Only its column "label" is applied.')
    return replace(source, corrections=changes)


def _open(path: str, source: Source) -> list[Table]:
    tables = open_tables(path, Hints(), ("row", "suggested"))
    for table in tables:
        if any(own.digest().startswith(table.digest()) for own, _ in source.tables):
            raise UserError(
                f"{table.name} is both in the data and given to --corrections. Move it away from "
                "the data, or name the data's files."
            )
        if not {"row", "label"} <= sheet_columns(table):
            raise UserError(
                f'{table.name} needs the columns "row" and "label", but has '
                f"{listed(table.columns)}. Give --corrections a file from `snugfit review --out`."
            )
        if "text" not in sheet_columns(table):
            log.warning(f"{table.name} has no texts, so its rows cannot be checked.")
    return tables


def _entries(table: Table) -> dict[int, _Entry]:
    found: dict[int, _Entry] = {}
    for line, record in sheet_records(table):
        place = table.place(line)
        if isinstance(record, Malformed):
            raise record.error(place)
        match = _ROW.fullmatch(str(record.get("row")).strip())
        if not (number := int(re.sub(r"\D", "", match[1])) if match else 0):
            raise UserError(
                f"{place}: {quoted(record.get('row'))} is not the number of a row. Put back the "
                "number that review wrote, or remove the line."
            )
        if "label" not in record:
            raise UserError(f'{place}: there is no "label". To drop the row, make it null.')
        if number in found and found[number].cells["label"] != record["label"]:
            raise UserError(
                f"{place}: row {number:,} also has another label, in {found[number].place}. "
                "Remove one of the two."
            )
        found[number] = _Entry(place, record, isinstance(table, Delimited))
    return found


def _check_text(cells: Record, row: Row | Malformed, name: str) -> None:
    advice = (
        "The data has changed since the review, or is given in another order; or the sheet's text "
        "was edited, or sorted apart from its row.\nReview the data again, or remove this line."
    )
    if isinstance(row, Malformed):
        raise ValueError(f"{name} cannot be read. {advice}")
    texts = write_texts(row)
    for column in filter(cells.__contains__, TEXTS):
        cell, text = cell_text(cells[column]), texts.get(column, "")
        if not _is_copy(cell, text):
            raise ValueError(f"{name} has the text {quoted(text)}, not {quoted(cell)}.\n{advice}")


def _is_copy(cell: str, text: str) -> bool:
    """Whether a cell is this text, as far as a spreadsheet keeps one."""
    is_long = len(text) > LONGEST_CELL
    cell, text = (
        re.sub(r"[\s\x00-\x1f\ufeff\ufffe\uffff]", "", unicodedata.normalize("NFC", each))
        for each in (cell, text)
    )
    if cell.count("?") > text.count("?"):  # as Excel saves what a code page lacks
        cell, text = (re.sub(r"[?\x80-\U0010ffff]+", "?", each) for each in (cell, text))
    if cell.casefold() == text.casefold() or (is_long and cell and text.startswith(cell)):
        return True
    if number_in(text) is not None:
        return f"{number_in(text):.3g}" == f"{number_in(cell) or 0:.3g}"
    return is_convertible(text) and is_convertible(cell)


def _starts(words: Sequence[str]) -> list[int]:
    return list(accumulate((len(word) + 1 for word in words), initial=0))


class _Labels:
    """Reads a sheet's labels into the data's own spellings, and notes those that the data lacks."""

    def __init__(self, task: str, names: Mapping[str, str]) -> None:
        self._task, self._names = task, names
        self._marks_entities = task == "tag" and are_entity_tags(set(names.values()))
        self._spellings = {self._key(spelling): spelling for spelling in names}
        self._spellings |= {self._key(name): spelling for spelling, name in names.items()}
        self._roles = {parts(name)[0] for name in names.values()}
        self._known = sorted(set(map(self._shown, names.values())))
        self._known_keys = set(map(label_key, self._known))
        self._new, self._places, self._place = Counter[str](), dict[str, str](), ""

    def _shown(self, label: str) -> str:
        return type_of(label) if self._marks_entities else label

    def _key(self, label: str) -> tuple[str, str]:
        return parts(label)[0] * self._marks_entities, label_key(self._shown(label))

    def changed_fields(self, entry: _Entry, row: Row) -> dict[str, Any]:
        """Return the fields of the row that the entry changes; none if it leaves the label."""
        self._place, cell = entry.place, entry.cells["label"]
        if is_blank(cell):
            return {} if row.label is None else _DROPPED
        if self._task == "tag":
            return self._changed_tags(cell, row)
        is_one = self._task == "classify"
        if is_one or (isinstance(cell, str) and self._key(cell) in self._spellings):
            typed = [cell_text(cell).strip()]
        else:
            typed = split_labels(cell)
        had = [] if row.label is None else [row.label] if is_one else row.label
        had, spelt = [self._names[label] for label in had], list(map(self._spelling, typed))
        named = [self._names.get(label, label) for label in spelt]
        if row.label is not None and set(map(label_key, named)) == set(map(label_key, had)):
            return {}
        # Both 1.1 and 1.10 may be labels, and then a spreadsheet turns one into the other.
        if entry.is_csv and len(had) == len(named) == 1 and is_convertible(had[0]):
            number = number_in(had[0])
            if number is not None and number == number_in(named[0]):
                raise converted_error(typed[0], had)
        return {"label": spelt[0] if is_one else tuple(dict.fromkeys(spelt)), "notes": ()}

    def _changed_tags(self, cell: Any, row: Row) -> dict[str, Any]:
        (text,), words = row.texts, row.words
        listed_tags = words_of(cell) or tuple(cell_text(cell).split())
        are_tags = all(self._key(tag) in self._spellings for tag in listed_tags)
        if words and len(listed_tags) == len(words) and are_tags:
            tags = tuple(map(self._spelling, listed_tags))
            return {} if tags == row.label else {"label": tags}
        if row.label is not None:
            named = row._replace(label=tuple(self._names[tag] for tag in row.label))
            if _is_copy(cell_text(cell), label_cell(named, "tag", self._marks_entities)):
                return {}
        spans = marked_spans(cell_text(cell), text)
        if words is None:
            tags = tuple(self._spelling(tag_of("B", span.type)) for span in spans)
            return {"label": tags, "offsets": tuple(span[:2] for span in spans), "notes": ()}
        return {"label": tuple(map(self._spelling, self._word_tags(spans, text, words)))}

    def _word_tags(self, spans: Sequence[Span], text: str, words: Sequence[str]) -> list[str]:
        """Tag the words in the scheme that the data has."""
        index = {start: place for place, start in enumerate(_starts(words))}
        for start, end, *_ in spans:
            if start not in index or end + 1 not in index:
                raise ValueError(f"{quoted(text[start:end])} is a part of a word. Mark whole ones.")
        found = [Entity(span.type, index[span.start], index[span.end + 1]) for span in spans]
        last, only = "E" if "E" in self._roles else "I", "S" if "S" in self._roles else "B"
        tags = tags_of(found, len(words), last, only)
        return tags if self._marks_entities else [parts(tag)[1] or OUTSIDE for tag in tags]

    def _spelling(self, label: str) -> str:
        if (spelling := self._spellings.get(self._key(label))) is not None:
            return spelling
        if original := unconverted(label, self._known):
            return self._spellings[self._key(original)]
        if label_key(name := self._shown(label)) not in self._known_keys:
            self._new[name] += not (self._marks_entities and parts(label)[0] in "IE")
            self._places.setdefault(name, self._place)
        return label

    def check_new(self) -> None:
        for label, count in self._new.items():
            if count < _FEWEST_USES:
                raise UserError(
                    f"{self._places[label]}: the label {quoted(label)} is not one of the data's: "
                    f"{listed(self._known)}.{did_you_mean(label, self._known)}\nFix it. A new "
                    f"label is added only if it is used at least {_FEWEST_USES} times."
                )
        if self._new:
            log.warning(f"The corrections add labels that the data lacks: {listed(self._new)}.")
