"""A source's labelled rows under a model's label names, and their validation split."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Self

from snugfit.core.files import fingerprint
from snugfit.data.dataset.source import Source
from snugfit.data.dataset.survey import DatasetStats, bucket
from snugfit.data.schema.rows import BY_TOKEN, Row
from snugfit.data.schema.task_schemas import Schema


@dataclass(frozen=True)
class Labelled:
    """The labelled rows of a source, or one side of a split of them.

    A split works on groups of rows. If a row has one class, those are the classes, and each
    gives up its share. Otherwise they are hash buckets, which go whole to one side.

    Attributes:
        names: The model's name for each spelling of a label.
        totals: Rows of each group in the source.
        held_out: How many of those are held out. They are spread evenly through the group's rows.
        is_held_out: Whether these are the held-out rows or the others.
    """

    source: Source
    found: DatasetStats
    labels: tuple[str, ...]
    names: dict[str, str]
    totals: Sequence[int]
    held_out: Sequence[int]
    is_held_out: bool = False

    @classmethod
    def of(
        cls, source: Source, found: DatasetStats, labels: tuple[str, ...], names: dict[str, str]
    ) -> Self:
        rows = cls(source, found, labels, names, found.buckets, ())
        totals = list(rows.label_counts.values()) if source.schema.label == "class" else rows.totals
        return replace(rows, totals=totals, held_out=[0] * len(totals))

    @property
    def counts(self) -> list[int]:
        """The number of rows in each group, on this side of the split."""
        pairs = zip(self.totals, self.held_out, strict=True)
        return [held_out if self.is_held_out else total - held_out for total, held_out in pairs]

    @property
    def label_counts(self) -> dict[str, int]:
        """Each label's count, over both sides of a split. Empty if labels have no names."""
        counts = dict.fromkeys(self.labels if self.found.counts else (), 0)
        for spelling, count in self.found.counts.items():
            counts[self.names[spelling]] = counts.get(self.names[spelling], 0) + count
        return counts

    @property
    def fingerprint(self) -> str:
        split = self.held_out, self.is_held_out
        return fingerprint(
            self.source.fingerprint, self.names, *split, self.found.is_tagged_by_token
        )

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[Row]:
        return (row for row, is_held in self.both_sides() if is_held == self.is_held_out)

    def both_sides(self) -> Iterator[tuple[Row, bool]]:
        """Yield every labelled row of the source, and whether it is held out."""
        schema, seen = self.source.schema, [0] * len(self.totals)
        classes = {label: index for index, label in enumerate(dict.fromkeys(self.labels))}
        for row in self.source.rows():
            if row.label is None:
                continue
            try:
                row = self._renamed(row, schema)
                group = classes[row.label] if schema.label == "class" else bucket(row, schema)
                seen[group] += 1
                quota = self.held_out[group]
                is_held = seen[group] * quota % self.totals[group] < quota
            except (KeyError, ZeroDivisionError):  # a row that the survey did not see
                self.source.check_unchanged()
                raise
            yield row, is_held

    def numbered(self) -> Iterator[tuple[int, Row]]:
        """Yield every labelled row of the source, after its place as `Source.numbered` has it."""
        schema = self.source.schema
        rows = self.source.numbered()
        return ((n, self._renamed(row, schema)) for n, row in rows if row.label is not None)

    def _renamed(self, row: Row, schema: Schema) -> Row:
        if schema.label == "class":
            name = self.names[row.label]
            return row if name == row.label else row._replace(label=name)
        if schema.has_label_names:
            row = row._replace(label=tuple(self.names[label] for label in row.label))
        if row.words and self.found.is_tagged_by_token:
            row = row._replace(notes=(BY_TOKEN,))
        return row

    def tagged_by_word(self, keeps_labels: bool) -> Self:
        """Undo the tagging of every token of segmented words, and drop the tags that it added."""
        if "segmented" not in self.found.notes:
            return self
        notes = {note: count for note, count in self.found.notes.items() if note != "segmented"}
        counts = {tag: count for tag, count in self.found.counts.items() if count}
        used = {self.names[tag] for tag in counts}
        labels = tuple(label for label in self.labels if keeps_labels or label in used)
        return replace(self, found=replace(self.found, notes=notes, counts=counts), labels=labels)

    def split(self, share: float) -> tuple[Self, Self]:
        """Split into training and validation rows, with `share` of them held out."""
        choose = held_out_counts if self.source.schema.label == "class" else _whole_groups
        held_out = choose(self.totals, share)
        return replace(self, held_out=held_out), replace(self, held_out=held_out, is_held_out=True)


def held_out_counts(counts: Sequence[int], share: float) -> list[int]:
    """Return how many rows of each class to hold out. Each keeps at least one for training."""
    wanted = max(1, round(sum(counts) * share)) if share else 0
    held_out = [int(count * share) for count in counts]
    by_remainder = sorted(range(len(counts)), key=lambda n: held_out[n] - counts[n] * share)
    able = [index for index in by_remainder if held_out[index] + 1 < counts[index]]
    for index in able[: wanted - sum(held_out)]:
        held_out[index] += 1
    return held_out


def _whole_groups(counts: Sequence[int], share: float) -> list[int]:
    """Hold out each group that still fits in the share or, if none does, one that nearly does."""
    total, held_out = sum(counts), []
    room = wanted = min(max(1, round(total * share)), total - 1) if share else 0
    for count in counts:
        held_out.append(count if count <= room else 0)
        room -= held_out[-1]
    least = min(filter(None, counts), default=0)
    if room == wanted and least <= min(2 * wanted, total - 1):
        held_out[counts.index(least)] = least
    return held_out


def with_all_references(rows: Iterable[Row]) -> Iterator[Row]:
    """Merge the rows that have the same input into one with all their references.

    They are sorted on disk, so they need not be neighbours.
    """
    with closing(sqlite3.connect("")) as scratch:
        scratch.execute("CREATE TABLE rows (texts, label)")
        cells = ((json.dumps(row.texts), json.dumps(row.label)) for row in rows)
        scratch.executemany("INSERT INTO rows VALUES (?, ?)", cells)
        ordered = scratch.execute("SELECT texts, label FROM rows ORDER BY texts, rowid")
        for number, (texts, group) in enumerate(groupby(ordered, lambda cells: cells[0]), 1):
            references = tuple(text for _, label in group for text in json.loads(label))
            yield Row(tuple(json.loads(texts)), references, 0, number)
