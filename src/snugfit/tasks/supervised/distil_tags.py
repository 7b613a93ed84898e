"""Distilling a tagger. Tags pass by character offsets, so the two tokenizers may differ."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Indices, offsets_of, positions_in
from snugfit.core.packed import pack
from snugfit.data.dataset.survey import DatasetStats
from snugfit.data.schema.rows import Row
from snugfit.data.schema.tags import OUTSIDE, nearest, parts, tag_of
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.supervised.distil import Student, Teacher, as_logits, divergence, softened
from snugfit.tasks.supervised.tag import Batch, Tag, true_tags
from snugfit.tasks.supervised.tag_units import Offsets, Units, units_of
from snugfit.tasks.task import upcast

if TYPE_CHECKING:
    from torch import Tensor, nn

_ROLES = {(True, True): "S", (True, False): "B", (False, False): "I", (False, True): "E"}
_EDGES = {role: edges for edges, role in _ROLES.items()}  # whether it starts and ends an entity


@dataclass(frozen=True)
class DistilTags(Student, Tag):
    temperature: float = 2.0

    loss_name = "KL divergence from the teacher's tags"

    def following(self, teacher: Tag) -> Self:
        return self.replace(by_token=teacher.by_token)

    def fitted(self, found: DatasetStats, examples: Iterable[Examples]) -> Self:
        return self if self.by_token else Tag.fitted(self, found, examples)

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        every = units_of(rows, tokenizer, self.by_token)
        for index, (row, units) in enumerate(zip(rows, every, strict=True)):
            if self._splits_words(row):
                every[index] = units._replace(firsts=range(len(units.tokens)))
        return self._windows(every, tokenizer)

    def _splits_words(self, row: Row) -> bool:
        """Whether a row comes as words, though every token needs a tag."""
        return self.by_token and row.words is not None

    def soft_labels(self, rows: Sequence[Row], tokenizer: Tokenizer, teacher: Teacher) -> Any:
        found = []
        read = teacher.task.read(rows, teacher.tokenizer, teacher.run)
        for (row, theirs, logs), units in zip(
            read, units_of(rows, tokenizer, self.by_token), strict=True
        ):
            shares = self._moved(softened(logs, self.temperature), theirs, units.offsets)
            if row.label is not None:
                shares /= 2
                shares[np.arange(len(shares)), self._ids(true_tags(row, units.offsets))] += 0.5
            found.append(self._for_tokens(shares, units) if self._splits_words(row) else shares)
        return as_logits(np.concatenate(found), self.temperature)

    def _moved(self, shares: NDArray[Any], theirs: Offsets, ours: Offsets) -> NDArray[Any]:
        """Give each of our units the tags of the first of theirs that it touches, or the next."""
        if theirs == ours:
            return shares
        if not (theirs and ours):  # a text of which one tokenizer leaves nothing
            return np.eye(len(self.labels))[self._ids([OUTSIDE] * len(ours))]
        (starts, ends), (our_starts, our_ends) = np.array(theirs).T, np.array(ours).T
        sources = np.searchsorted(ends, our_starts, side="right").clip(max=len(ends) - 1)
        return self._split(
            shares[sources], our_starts <= starts[sources], our_ends >= ends[sources]
        )

    def _for_tokens(self, shares: NDArray[Any], units: Units) -> NDArray[Any]:
        sizes = np.diff([*units.firsts, len(units.tokens)])
        words, places = np.repeat(np.arange(len(sizes)), sizes), positions_in(offsets_of(sizes))
        return self._split(shares[words], places == 0, places == sizes[words] - 1)

    def _split(self, shares: NDArray[Any], is_first: Any, is_last: Any) -> NDArray[Any]:
        """Retag the pieces of longer units: of a word tagged B, only the first piece is a B."""
        retagged = np.zeros_like(shares)
        tags = self._retagging[is_first.astype(int), is_last.astype(int)]
        np.add.at(retagged, (np.arange(len(shares))[:, None], tags), shares)
        return retagged

    @cached_property
    def _retagging(self) -> Indices:
        """[is first, is last, tag]: what a tag becomes on such a piece."""
        table = np.tile(np.arange(len(self.labels)), (2, 2, 1))
        for is_first, is_last, id in product((0, 1), (0, 1), range(len(self.labels))):
            role, kind = parts(self.labels[id])
            if role in _EDGES:
                starts, ends = _EDGES[role]
                role = _ROLES[bool(starts and is_first), bool(ends and is_last)]
                table[is_first, is_last, id] = nearest(tag_of(role, kind), self.labels)
        return table

    def collate(self, examples: Examples) -> Batch:
        return Batch(pack(examples["tokens"], reads=examples["positions"]), self.stored(examples))

    def counts(self, examples: Examples) -> dict[str, float]:
        return {"tag": len(examples["positions"].values)}

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"tag": divergence(upcast(model(batch.inputs)), batch.tags, self.temperature)}
