"""Finding the columns that hold a sentence's words and their tags."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from snugfit.data.schema.cells import structured
from snugfit.data.schema.columns import Columns, Sample, named
from snugfit.data.schema.tags import OUTSIDE, are_entity_tags, parts

_WORD_NAMES = ({"tokens", "words", "form"}, {"token", "word", "text", "sentence"})
_TAG_NAMES = ({"nertags", "ner"}, {"tags", "labels", "label", "tag"}, {"upos", "postags"})
_SAMPLE_ROWS = 200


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


def find_words(sample: Sample, wanted: Columns) -> Columns | None:
    """Find the column that holds lists of words, or return None if there is none."""
    lists = [c for name in wanted.text or sample.columns if (c := _column(sample, name)).has_lists]
    return Columns((_choose_words(lists).name,), is_cut=True) if lists else None


def find_tags(sample: Sample, wanted: Columns, expected: bool) -> Columns | None:
    """Find a column of words and one with a tag for each word, or return None."""
    columns = {name: _column(sample, name) for name in sample.columns}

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
