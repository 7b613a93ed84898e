"""Knowledge distillation (Hinton et al. 2015): tasks that train on a teacher's soft labels.

Each is a subclass of an ordinary task, and predicts and is scored as that one is.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Indices
from snugfit.data.dataset.survey import DatasetStats
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.multilabel import Multilabel
from snugfit.tasks.supervised.rank import Rank
from snugfit.tasks.supervised.regress import Regress
from snugfit.tasks.supervised.sequence import Batch, encode_texts
from snugfit.tasks.task import Run, Supervised, log_softmax, sigmoid

if TYPE_CHECKING:
    from torch import Tensor, nn

_TINY = 1e-12  # the least probability, so that its logarithm is finite


class Teacher(NamedTuple):
    task: Any
    tokenizer: Tokenizer
    run: Run


class Student(Supervised):
    """A task whose examples carry no labels, but gain a column of soft labels before training.

    Attributes:
        column: The name of that column.
        loss_name: For the log.
    """

    column: ClassVar[str] = "logits"
    loss_name: ClassVar[str]

    def soft_labels(self, rows: Sequence[Row], tokenizer: Tokenizer, teacher: Teacher) -> Any:
        """Run the teacher, and return [targets, width] for the examples that `encode` makes.

        A row that has a label gets the mean of that label and the teacher's output.
        """
        raise NotImplementedError

    def target_counts(self, examples: Examples) -> Indices:
        """Return how many of the soft labels belong to each example."""
        return self.sizes(examples)

    def stored(self, examples: Examples) -> NDArray[np.float32] | None:
        """Return the examples' soft labels, or None if they are to be scored and have none."""
        if self.column not in examples.columns:
            return None
        values = examples[self.column].values.astype(np.float32)
        return values.reshape(self.target_counts(examples).sum(), -1)

    def fitted(self, found: DatasetStats, examples: Iterable[Examples]) -> Self:
        return self

    def following(self, teacher: Any) -> Self:
        """Take the settings that must fit those of the teacher, a `Supervised` task."""
        return self


@dataclass(frozen=True)
class Distil(Student, Classify):
    temperature: float = 2.0

    loss_name = "KL divergence from the teacher's classes"

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        return self.examples(rows, tokenizer)

    def soft_labels(self, rows: Sequence[Row], tokenizer: Tokenizer, teacher: Teacher) -> Any:
        logs = teacher.task.log_probabilities(rows, teacher.tokenizer, teacher.run)
        shares, (places, labelled) = softened(logs, self.temperature), with_labels(rows)
        shares[places] /= 2
        shares[places, self._classes(labelled)] += 0.5
        return as_logits(shares, self.temperature)

    def collate(self, examples: Examples) -> Batch:
        return Batch.of(examples, self.stored(examples))

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"class": divergence(self.logits(model, batch), batch.targets, self.temperature)}

    def head_targets(self, examples: Examples) -> NDArray[Any]:
        return softened(self.stored(examples), self.temperature)


@dataclass(frozen=True)
class DistilLabels(Student, Multilabel):
    loss_name = "binary cross-entropy with the teacher's probabilities"

    def following(self, teacher: Multilabel) -> Self:
        return self.replace(thresholds=teacher.thresholds)

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        return self.examples(rows, tokenizer)

    def soft_labels(self, rows: Sequence[Row], tokenizer: Tokenizer, teacher: Teacher) -> Any:
        logits = teacher.task.read(rows, teacher.tokenizer, teacher.run)
        places, labelled = with_labels(rows)
        logits[places] = _halfway(logits[places], self._flags(self._classes(labelled)))
        return logits

    def collate(self, examples: Examples) -> Batch:
        logits = self.stored(examples)
        return Batch.of(examples, None if logits is None else sigmoid(logits))


@dataclass(frozen=True)
class DistilValues(Student, Regress):
    """Its soft labels are in units of `spread`, so that float32 holds them."""

    loss_name = "mean squared error from the teacher's values"

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        return self.examples(rows, tokenizer)

    def soft_labels(self, rows: Sequence[Row], tokenizer: Tokenizer, teacher: Teacher) -> Any:
        values = teacher.task.values(rows, teacher.tokenizer, teacher.run)
        places, labelled = with_labels(rows)
        values[places] = (values[places] + [row.label for row in labelled]) / 2
        return (values[:, None] - self.mean) / self.spread

    def collate(self, examples: Examples) -> Batch:
        values = self.stored(examples)
        return Batch.of(examples, None if values is None else values[:, 0])


@dataclass(frozen=True)
class DistilRank(Student, Rank):
    """A reranker's logits reach 10 either way, where only a high temperature tells them apart."""

    temperature: float = 4.0

    loss_name = "binary cross-entropy with the teacher's scores"

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        return encode_texts(rows, tokenizer)

    def soft_labels(self, rows: Sequence[Row], tokenizer: Tokenizer, teacher: Teacher) -> Any:
        logits = teacher.task.read(rows, teacher.tokenizer, teacher.run) / self.temperature
        places, labelled = with_labels(rows)
        logits[places] = _halfway(logits[places], np.array([row.label[0] for row in labelled]))
        return self.temperature * logits[:, None]

    def collate(self, examples: Examples) -> Batch:
        logits = self.stored(examples)
        return Batch.of(examples, None if logits is None else logits[:, 0])

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits = self.outputs(model, batch) / self.temperature
        shares = (batch.targets / self.temperature).sigmoid()
        entropy = logits.logaddexp(logits.new_zeros(())) - logits * shares
        return {"grade": self.temperature**2 * entropy.sum()}


def with_labels(rows: Sequence[Row]) -> tuple[list[int], list[Row]]:
    """Return the places of the rows that have a label, and those rows."""
    places = [place for place, row in enumerate(rows) if row.label is not None]
    return places, [rows[place] for place in places]


def softened(logits: Any, temperature: float) -> NDArray[Any]:
    return np.exp(log_softmax(logits / temperature))


def as_logits(shares: NDArray[Any], temperature: float) -> NDArray[Any]:
    """Undo `softened`."""
    return temperature * np.log(shares.clip(_TINY))


def divergence(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Sum the KL divergences of rows of logits. The factor keeps the gradient's size."""
    ours, theirs = (log_softmax(x.to(student) / temperature) for x in (student, teacher))
    return temperature**2 * (theirs.exp() * (theirs - ours)).sum()


def _halfway(logits: NDArray[Any], labels: NDArray[Any]) -> NDArray[Any]:
    """Return the logits of the mean of two probabilities."""
    on, off = sigmoid(logits) + labels, sigmoid(-logits) + (1 - labels)
    return as_logits(on, 1) - as_logits(off, 1)
