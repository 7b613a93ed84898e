"""Labels as the ids that a review predicts, and those ids as a sheet shows them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from snugfit.data.dataset.corrections import label_cell
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.schema.markup import marked_up
from snugfit.data.schema.rows import Row
from snugfit.data.schema.spans import Span
from snugfit.data.schema.tags import OUTSIDE, are_entity_tags, entities, type_of
from snugfit.tasks.supervised.tag import true_tags
from snugfit.tasks.supervised.tag_units import word_spans


@dataclass(frozen=True)
class Targets:
    """The labels of a row's items: of the row itself or, in tagged data, of each of its words.

    Attributes:
        names: The label of each id. A word in an entity has only its type, without B- or I-.
    """

    task: str
    names: tuple[str, ...]
    marks_entities: bool

    @classmethod
    def of_rows(cls, rows: Labelled) -> Self:
        marks_entities = rows.source.task == "tag" and are_entity_tags(rows.labels)
        names = (OUTSIDE, *map(type_of, rows.labels)) if marks_entities else rows.labels
        return cls(rows.source.task, tuple(dict.fromkeys(names)), marks_entities)

    @property
    def is_tags(self) -> bool:
        return self.task == "tag"

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self.names)}

    def of(self, row: Row) -> list[list[int]]:
        """Return the ids of each item."""
        if not self.is_tags:
            return [[self._ids[x] for x in ([row.label] if self.task == "classify" else row.label)]]
        tags = true_tags(row, word_spans(row))
        return [[self._ids[type_of(tag) if self.marks_entities else tag]] for tag in tags]

    def cell(self, row: Row) -> Any:
        return label_cell(row, self.task, self.marks_entities)

    def suggested_cell(self, row: Row, ids: list[list[int]]) -> Any:
        if not self.is_tags:
            names = [self.names[each] for each in ids[0]]
            return names[0] if self.task == "classify" else names
        offsets, spans = word_spans(row), list[Span]()
        firsts = {x.start for x in entities(true_tags(row, offsets))}
        given, last = self.of(row), None
        for place, ((start, end), (label,)) in enumerate(zip(offsets, ids, strict=True)):
            # Two neighbours of one type stay apart only if they were labelled so.
            is_apart = place in firsts and given[place - 1] == given[place] == [label]
            if (name := self.names[label]) != OUTSIDE:
                if self.marks_entities and label == last and not is_apart:
                    start = spans.pop().start
                spans.append(Span(start, end, name))
            last = label
        return marked_up(row.texts[0], spans)

    def identity(self, row: Row) -> str:
        """Return what two nearly equal texts should agree in: for tags, the entities' types."""
        if self.task == "classify":
            return str(row.label)
        if self.marks_entities:
            return str(sorted(each.type for each in entities(row.label)))
        return str(sorted(row.label))
