"""Finding the columns that hold a sentence's words and their tags, or a text and its spans."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from snugfit.core.errors import listed
from snugfit.data.schema.cells import structured
from snugfit.data.schema.columns import (
    LABEL_NAMES,
    Columns,
    Sample,
    choose_columns,
    named,
    plain_name,
)
from snugfit.data.schema.spans import SPANS, has_spans
from snugfit.data.schema.tags import OUTSIDE, are_entity_tags, parts

_WORD_NAMES = ({"tokens", "words", "form"}, {"token", "word", "text", "sentence"})
_TAG_NAMES = ({"nertags", "ner"}, {"tags", "labels", "label", "tag"}, {"upos", "postags"})
_SPAN_NAMES = ({"entities", "spans", "ents", "label", "labels"},)
_SAMPLE_ROWS = 200
_MOST_CANDIDATES = 32  # columns, since each is tried with every other


@dataclass(frozen=True)
class _Column:
    """A sampled column, with each cell split into items: a list's own, or a text's words."""

    name: str
    cells: list[list[str]]
    has_lists: bool

    @cached_property
    def items(self) -> Counter[str]:
        return Counter(chain.from_iterable(self.cells))

    @property
    def has_entities(self) -> bool:
        return are_entity_tags(self.items)

    @property
    def has_numbers(self) -> bool:
        return all(map(str.isdecimal, self.items))

    def lines_up_with(self, other: "_Column") -> bool:
        same = sum(len(a) == len(b) for a, b in zip(self.cells, other.cells, strict=True))
        return same > len(self.cells) / 2 and self.items.total() > len(self.cells)


def _column(sample: Sample, name: str) -> _Column:
    values = [structured(record.get(name)) for record in sample.records[:_SAMPLE_ROWS]]
    cells = [value.split() if isinstance(value, str) else value for value in values]
    cells = [list(map(str, cell)) if isinstance(cell, list) else [] for cell in cells]
    return _Column(name, cells, any(isinstance(value, list) for value in values))


def _items(cell: Any) -> list[Any]:
    """Return what could be a cell's words or tags: a list of plain values, or several words."""
    cell = structured(cell)
    if isinstance(cell, str):
        return words if len(words := cell.split()) > 1 else []
    is_flat = isinstance(cell, list) and not any(isinstance(x, list | tuple | dict) for x in cell)
    return cell if is_flat else []


def _candidates(sample: Sample) -> list[str]:
    """Return the columns that may hold words or tags, in their order; of many, the likeliest."""
    cells = {name: next(filter(_items, sample.values(name)), None) for name in sample.columns}
    found = [name for name, cell in cells.items() if cell is not None]
    known = set().union(*_WORD_NAMES, *_TAG_NAMES)

    def likeness(name: str) -> tuple[bool, bool, bool]:
        tags, is_list = list(map(str, _items(cells[name]))), type(structured(cells[name])) is list
        return plain_name(name) in known, are_entity_tags(tags), is_list

    best = set(sorted(found, key=likeness, reverse=True)[:_MOST_CANDIDATES])
    return [name for name in found if name in best]


def find_words(sample: Sample, wanted: Columns) -> Columns | None:
    """Find the column that holds lists of words, or return None if there is none."""
    columns = [_column(sample, name) for name in wanted.text or _candidates(sample)]
    lists = [column for column in _by_name(columns, _WORD_NAMES) or columns if column.has_lists]
    return Columns((_choose_words(lists).name,), is_cut=True) if lists else None


def find_spans(sample: Sample, given: Columns, wanted: Columns, expected: bool) -> Columns | None:
    """Find a column of texts and one of their entities' spans, or return None."""
    names = [wanted.label] if given.label and wanted.label else sample.columns
    found = [name for name in names if any(map(has_spans, filter(_is_nested, sample.values(name))))]
    if expected and not found:  # the first texts may have no entity
        found = [wanted.label] if wanted.label else named(list(names), _SPAN_NAMES)
        found = [name for name in found if all(structured(x) == [] for x in sample.values(name))]
    labels = named(list(names), LABEL_NAMES[:2])
    if not found or (labels and not expected and not set(labels) & set(found)):
        return None
    found = [wanted.label] if wanted.label in found else named(found, _SPAN_NAMES) or found
    if len(found) > 1:
        raise sample.error(f"the spans could be any of {listed(found)}", "--label")
    about = (sample.about[found[0]],) if found[0] in sample.about else wanted.text
    text = choose_columns(sample, Columns(given.text or about, found[0]), Columns(), True).text
    if len(text) > 1:
        raise sample.error(f"the spans could be of any of {listed(text)}", "--text")
    if any(isinstance(cell, list) for cell in sample.values(text[0])):
        return None
    return Columns(text, found[0], separator=SPANS)


def _is_nested(cell: Any) -> bool:
    return not isinstance(cell, str | int | float) or str(cell)[:1] in "[{"


def find_tags(sample: Sample, wanted: Columns, expected: bool) -> Columns | None:
    """Find a column of words and one with a tag for each word, or return None."""
    columns = {name: _column(sample, name) for name in (*_candidates(sample), *wanted.names)}

    def go_together(words: _Column, tags: _Column) -> bool:
        lists, likely = words.has_lists and tags.has_lists, expected or tags.has_entities
        # Lists that ought to line up and do not are refused later, by row.
        return (lists and likely) or ((lists or likely) and words.lines_up_with(tags))

    texts = [columns[name] for name in wanted.text or columns]
    partners = {
        name: [words for words in texts if words.name != name and go_together(words, columns[name])]
        for name in ([wanted.label] if wanted.label else columns)
    }
    if not any(partners.values()):
        return None
    tags = _choose_tags([columns[name] for name in partners if partners[name]])
    return Columns((_choose_words(partners[tags.name]).name,), tags.name)


def _by_name(columns: list[_Column], tiers: tuple[set[str], ...]) -> list[_Column]:
    names = named([column.name for column in columns], tiers)
    return [column for column in columns if column.name in names]


def _choose_words(columns: list[_Column]) -> _Column:
    def likeness(column: _Column) -> tuple[bool, bool, int]:
        return not column.has_entities, not column.has_numbers, len(column.items)

    return max(_by_name(columns, _WORD_NAMES) or columns, key=likeness)


def _choose_tags(columns: list[_Column]) -> _Column:
    """Return the likeliest tag column; on a tie, the last."""

    def likeness(column: _Column) -> tuple[int, ...]:
        if not column.has_entities:
            return 0, len(column.items) > 1, not column.has_numbers, -len(column.items)
        # CoNLL-2003 has noun phrases beside its entities, and GermEval a few nested ones.
        phrases = any(parts(tag)[1] == "NP" for tag in column.items)
        return 1, not phrases, column.items.total() - column.items[OUTSIDE]

    return max(reversed(_by_name(columns, _TAG_NAMES) or columns), key=likeness)
