"""An annotation tool's export as a plain table, with its annotators' labels merged.

A tool's reader says only what each record holds, as `Item`s. What follows from the whole file is
decided here: which records are about one text, and whether a column has one label or several.
"""

import json
import sqlite3
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, Literal, NamedTuple

from snugfit.core.errors import counted, quoted
from snugfit.core.files import fingerprint
from snugfit.core.samples import first_rows
from snugfit.data.files.file_table import Annotated, Malformed, Record, Table, check_width
from snugfit.data.schema.columns import Sample, is_prose, likely_texts
from snugfit.data.schema.spans import Span, Utf16, parse_spans, utf16_evidence

# "strings" are choices or texts, in an export that does not say which. "votes" are (label, whether
# it applies), and "accepted" spans were judged one by one, so they add up over annotations.
Kind = Literal["spans", "accepted", "choices", "texts", "strings", "numbers", "votes"]
_SPAN_KINDS = ("spans", "accepted")
_SAMPLE_VALUES = 1000
_SAMPLE_ROWS = 200
_MALFORMED = "malformed"
NOT_AN_EXPORT = "If it is an ordinary table, pass --layout table."


class Label(NamedTuple):
    kind: Kind
    values: list[Any]
    about: str | None = None  # the cell that the tool says was annotated


def span_label(cell: Any, kind: Kind = "spans") -> Label:
    return Label(kind, parse_spans(cell) or [])


class Item(NamedTuple):
    """One text to label, as one record of an export has it.

    Attributes:
        cells: All but the labels.
        annotations: Each annotator's labels, by column.
        key: The same for all records about one text, if there may be several. Records
            are merged only if their texts agree as well.
        reason: Why there is no annotation, as a key of `DatasetStats.notes`.
        notes: Further such keys, for an item that is kept.
    """

    cells: Record
    annotations: Sequence[Mapping[str, Label]] = ()
    key: Any = None
    reason: str = "unlabelled"
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class Layout:
    """How one tool's records are read.

    Attributes:
        marks_labels: Whether every label is told from the other cells.
        across_files: Whether several files may be annotations of the same texts.
        pads: Whether a text that nobody has labelled comes with an empty annotation.
        is_utf16: Whether offsets count UTF-16 units, unless the export's own spans show otherwise.
    """

    name: str
    items: Callable[[Record], Iterable[Item]]
    marks_labels: bool = True
    across_files: bool = False
    pads: bool = False
    is_utf16: bool = False


@dataclass
class _Column:
    """What a whole export has in one column of labels."""

    kind: Kind
    asked: set[str] = field(default_factory=set)  # the labels that were voted on
    has_several: bool = False
    sample: list[Any] = field(default_factory=list)
    about: Counter[str] = field(default_factory=Counter)  # the evidence for each annotated cell
    utf16: int = 0  # the sum of `utf16_evidence`

    def note(self, label: Label, cells: Record) -> None:
        self.kind = label.kind if self.kind == "strings" else self.kind
        self.asked.update(vote[0] for vote in label.values if label.kind == "votes")
        texts = {name: cell for name, cell in cells.items() if isinstance(cell, str)}
        self.about.update(texts.keys() & {label.about})
        if label.kind in _SPAN_KINDS:
            self.utf16 += utf16_evidence(texts.get("text", ""), label.values)
            # A span's quote counts for more, since a tool's name for a text may be another cell's.
            for start, end, _, quote in label.values:
                self.about.update({name: 2 for name in texts if texts[name][start:end] == quote})

    @cached_property
    def task(self) -> str:
        if self.kind in _SPAN_KINDS:
            return "tag"
        if self.kind == "texts" or (self.kind == "strings" and self._is_written):
            return "seq2seq"
        if self.has_several:
            return "multilabel"
        return "auto" if self.kind in ("numbers", "strings") else "classify"

    @property
    def _is_written(self) -> bool:
        is_varied = len(set(self.sample)) > 0.8 * len(self.sample)
        is_number = all(text.lstrip("-").replace(".", "").isdecimal() for text in self.sample)
        return is_varied and not is_number and (is_prose(self.sample) or len(self.sample) >= 10)


class _Read(NamedTuple):
    scratch: sqlite3.Connection  # on disk, since the records about one text may lie anywhere
    bases: list[int]  # what is added to the numbers of each table's records
    cells: dict[str, None]
    labels: dict[str, _Column]


@dataclass(frozen=True)
class Export:
    """A table with a row for each item. One that is left out has no label, and says why."""

    parts: Sequence[tuple[Table, Layout]]
    task: str

    @property
    def layout(self) -> Layout:
        return self.parts[0][1]

    @property
    def name(self) -> str:
        more = len(self.parts) - 1
        return self.parts[0][0].name + (f" and {counted(more, 'more file')}" if more else "")

    @property
    def format(self) -> str:
        return self.layout.name

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple({**self._read.cells, **dict.fromkeys(self._read.labels)})

    @property
    def annotated(self) -> dict[str, str]:
        """The task that each column of labels poses, leaving out those that nobody filled in."""
        labels = self._read.labels
        filled = {name: column.task for name, column in labels.items() if column.sample}
        return filled or {name: "tag" for name in labels if labels[name].kind in _SPAN_KINDS}

    @property
    def about(self) -> dict[str | None, str]:
        """The column of texts that each column of labels annotates, if one stands out."""
        tops = {name: column.about.most_common(2) for name, column in self._read.labels.items()}
        return {name: x[0][0] for name, x in tops.items() if x and (not x[1:] or x[0][1] > x[1][1])}

    @property
    def has_annotations(self) -> bool:
        """Whether any item has an accepted annotation, even one without a label that is read."""
        stored = self._read.scratch.execute("SELECT item FROM items")
        return any(Item(*json.loads(item)).annotations for (item,) in stored)

    def digest(self) -> str:
        digests = [table.digest() for table, _ in self.parts]
        return digests[0] if self._is_plain else fingerprint(digests, self.format)

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the rows are just the file's records, so that runs begun on those carry on."""
        none: tuple[int, Record] = 0, {}
        pairs = zip_longest(self.records(), self.parts[0][0].records(), fillvalue=none)
        return all(
            number == own_number
            and set(getattr(row, "reasons", {}).values()) <= {"unlabelled"}
            and all(_dumps(cell) == _dumps(own.get(name)) for name, cell in row.items())
            for (number, row), (own_number, own) in pairs
        )

    def place(self, number: int) -> str:
        index = bisect_left(self._read.bases, number) - 1
        return self.parts[index][0].place(number - self._read.bases[index])

    def records(self) -> Iterator[tuple[int, Record]]:
        scratch, _, _, labels = self._read
        for number, stored in scratch.execute("SELECT number, row FROM merged ORDER BY rowid"):
            cells, values, reasons, notes = json.loads(stored)
            if values is None:
                yield number, Malformed(**cells)
                continue
            shaped = {name: self._cell(labels[name], values.get(name)) for name in labels}
            partial = any(labels[name].kind == "accepted" for name in values)
            yield number, Annotated(cells | shaped, reasons, (*notes, *["partial"] * partial))

    def _cell(self, column: _Column, values: list[Any] | None) -> Any:
        if values is None:
            return None
        if column.kind in _SPAN_KINDS:
            keys = "start", "end", "label", "text"
            spans = [dict(zip(keys, span, strict=True)) for span in values]
            return Utf16(spans) if self.layout.is_utf16 and column.utf16 >= 0 else spans
        if column.has_several or self.task == "multilabel":
            return values if values or not self.layout.pads else None
        return values[0] if values else None

    @cached_property
    def _read(self) -> _Read:
        read = _Read(sqlite3.connect("", check_same_thread=False), [0], {}, {})
        weakref.finalize(self, read.scratch.close)
        read.scratch.execute("CREATE TABLE items (number, key, item)")
        read.scratch.executemany("INSERT INTO items VALUES (?, ?, ?)", self._items(read))
        read.scratch.execute("CREATE INDEX keys ON items (key)")
        read.scratch.execute("CREATE TABLE merged (number, row)")
        read.scratch.executemany("INSERT INTO merged VALUES (?, ?)", self._merged(read))
        return read

    def _items(self, read: _Read) -> Iterator[tuple[int, str | None, str]]:
        """Yield each item to store, and note its columns in `read`."""
        texts = _text_columns(*self.parts[0])
        for table, layout in self.parts:
            number = base = read.bases[-1]
            for own_number, record in table.records():
                number = base + own_number
                if isinstance(items := _items_of(record, layout), Malformed):
                    yield number, None, _dumps(Item(vars(items), reason=_MALFORMED))
                    continue
                for item, stored in items:
                    read.cells.update(dict.fromkeys(item.cells))
                    for name, label in chain.from_iterable(a.items() for a in item.annotations):
                        read.labels.setdefault(name, _Column(label.kind)).note(label, item.cells)
                    check_width(table.name, len(read.cells) + len(read.labels))
                    key = [item.key, *(item.cells.get(name) or "" for name in texts)]
                    yield number, None if item.key is None else _dumps(key), stored
            read.bases.append(number)

    def _merged(self, read: _Read) -> Iterator[tuple[int, str]]:
        """Yield each item's (cells, labels, reasons, notes). A text's first gets all its labels."""
        query = "SELECT number, key, item, rowid > (SELECT min(rowid) FROM items other WHERE "
        query += "other.key = items.key) FROM items ORDER BY rowid"
        for number, key, stored, is_repeat in read.scratch.execute(query):
            item = Item(*json.loads(stored))
            if item.reason == _MALFORMED:
                yield number, _dumps([item.cells, None, None, None])
            elif is_repeat:
                reasons = dict.fromkeys([*item.cells, *read.labels], "merged")
                yield number, _dumps([item.cells, {}, reasons, []])
            else:
                same = read.scratch.execute("SELECT item FROM items WHERE key = ?", [key])
                items = [Item(*json.loads(each)) for (each,) in same] or [item]
                yield number, _dumps([*_merge(items, read.labels, self.layout.pads), item.notes])


def _text_columns(table: Table, layout: Layout) -> list[str]:
    found = (_items_of(record, layout) for _, record in first_rows(table.records(), _SAMPLE_ROWS))
    cells = [items[0][0].cells for items in found if isinstance(items, list) and items]
    return likely_texts(Sample(table.name, tuple(dict.fromkeys(chain(*cells))), cells))


def _items_of(record: Record, layout: Layout) -> list[tuple[Item, str]] | Malformed:
    """Return a record's items, each with its JSON."""
    if isinstance(record, Malformed):
        return record
    try:
        return [(item, _dumps(item)) for item in layout.items(record)]
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        lack = f", since it has no {quoted(error.args[0])}" if type(error) is KeyError else ""
        problem = f"this is not laid out as {layout.name}{lack}. Fix it.\n{NOT_AN_EXPORT}"
        return Malformed(problem, quoted(record, 1000))
    except ValueError as error:
        return Malformed(str(error), record)


def _merge(items: Sequence[Item], labels: Mapping[str, _Column], pads: bool) -> list[Any]:
    """Merge all that is said of one text into its cells, its labels, and why any are missing."""
    cells, values, reasons = dict(items[0].cells), {}, {}
    for name, cell in chain.from_iterable(item.cells.items() for item in items[1:]):
        if cells.get(name) in (None, ""):
            cells[name] = cell
        elif cell not in (None, "", cells[name]):
            reasons[name] = "disputed"
    annotations = [annotation for item in items for annotation in item.annotations]
    for name, column in labels.items():
        said = [each[name][1] if name in each else [] for each in annotations]
        if pads or column.kind != "spans":
            said = list(filter(None, said)) or said  # to choose nothing is to abstain
        agreed = _agreed(said, column) if said else items[0].reason
        if isinstance(agreed, str):
            reasons[name] = agreed
        else:
            values[name] = agreed
            column.has_several |= len(agreed) > 1
            column.sample += agreed[: _SAMPLE_VALUES - len(column.sample)]
    return [cells, values, reasons]


def _agreed(said: list[list[Any]], column: _Column) -> list[Any] | str:
    """Return the values that the annotators agree on, or else the reason why there are none."""
    if column.kind == "votes":
        return _voted({tuple(vote) for votes in said for vote in votes}, column.asked)
    if column.kind in _SPAN_KINDS:
        each = [{Span(*span)[:3]: span for span in spans} for spans in said]
    else:
        each = [{value: value for value in values} for values in said]
    if column.kind not in ("texts", "accepted") and len(set(map(frozenset, each))) > 1:
        return "disputed"
    return list({key: value for values in each for key, value in values.items()}.values())


def _voted(votes: set[tuple[Any, ...]], asked: set[str]) -> list[str] | str:
    accepted, rejected = ({name for name, vote in votes if vote == x} for x in (True, False))
    if accepted & rejected:
        return "disputed"
    if len(asked) == 1 and rejected:  # a question of yes or no
        return [f"not {name}" for name in rejected]
    # That some labels are wrong does not say which is right.
    return sorted(accepted) if accepted or rejected == asked else "rejected"


def _dumps(value: Any) -> str:
    return json.dumps(value, default=lambda x: x.tolist() if hasattr(x, "tolist") else str(x))
