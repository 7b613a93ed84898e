"""Distilling an embedding model. Similarities pass, so the two widths may differ."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.core.examples import Examples, Indices
from snugfit.core.packed import Array
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.supervised.distil import Student, Teacher, divergence
from snugfit.tasks.supervised.embed import Embed, Targets
from snugfit.tasks.task import Arrays

if TYPE_CHECKING:
    from torch import Tensor

_NEVER = -1e4  # a text's similarity to itself, which says nothing


@dataclass(frozen=True)
class SoftTargets:
    vectors: Array  # the teacher's, [texts, its width]; their dot products are logits
    pairs: Targets | None  # of the rows that have a passage
    share: float  # of the rows, which those are


@dataclass(frozen=True)
class DistilVectors(Student, Embed):
    """Each text learns how the teacher ranks the batch's others. Pairs keep their usual loss too.

    Attributes:
        matches_vectors: Whether the vectors themselves are to be the teacher's, so that one model
            can search what the other has embedded.
    """

    matches_vectors: bool = False

    column = "vectors"
    loss_name = "KL divergence from the teacher's similarities within a batch"

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        graded = [row._replace(label=row.label or (0.0,)) for row in rows]
        return Embed.encode(self, graded, tokenizer)

    def soft_labels(self, rows: Sequence[Row], tokenizer: Tokenizer, teacher: Teacher) -> Any:
        task = teacher.task
        texts = [Row(text, None, 0, 0) for text in task.prompted_rows(rows)]
        vectors = task.read(texts, teacher.tokenizer, teacher.run)
        return task.scale**0.5 * task.comparable(vectors, task.width)

    def target_counts(self, examples: Examples) -> Indices:
        return examples["lengths"].lengths

    def split(self, examples: Examples) -> tuple[Examples, Arrays]:
        texts, labels = Embed.split(self, examples)
        # Flat, since a worker with no rows could not tell the width.
        return texts, labels | {"vectors": examples[self.column].values}

    def targets(self, labels: Arrays) -> Any:
        places = labels["places"]
        vectors = labels["vectors"].reshape(len(places), -1)
        is_paired = (places > 0) | np.append(places[1:] > 0, False)
        texts, rows = np.flatnonzero(is_paired), is_paired[places == 0]
        if not len(texts):
            return SoftTargets(vectors, None, 0.0)
        own = {"keys": labels["keys"][texts], "places": places[texts]}
        pairs = Embed.targets(self, own | {"grades": labels["grades"][rows]})
        pairs = Targets(texts[pairs.queries], texts[pairs.passages], pairs.excluded)
        return SoftTargets(vectors, pairs, float(rows.mean()))

    def loss(self, vectors: Tensor, targets: Any) -> Tensor:
        def logits(scaled: Tensor) -> Tensor:
            return (scaled @ scaled.T).fill_diagonal_(_NEVER)

        ours = [self.scale**0.5 * self.comparable(vectors, width) for width in self.widths]
        theirs = targets.vectors.to(vectors)
        total: Any = sum(divergence(logits(x), logits(theirs), 1) for x in ours) / len(ours)
        if self.matches_vectors:
            total = total + (ours[0] - theirs).square().sum()
        total = total / len(vectors)
        if targets.pairs:
            total = total + targets.share * Embed.loss(self, vectors, targets.pairs)
        return total
