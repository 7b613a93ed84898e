"""What the engine needs from a task, and what a job needs from one that has labelled rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.data.dataset.source import Row
from snugfit.data.dataset.survey import DatasetStats
from snugfit.data.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor, nn

# Named sums over rows. Tallies merge by addition, so a score does not depend on how the rows
# were cut into batches.
MetricState: TypeAlias = dict[str, Any]
# Runs the model, and gives each example's part of `Task.outputs`, in order.
Run: TypeAlias = Callable[[Examples], Ragged]
Prediction: TypeAlias = dict[str, Any]


def merged(total: MetricState, more: MetricState) -> MetricState:
    return total | {name: total[name] + x if name in total else x for name, x in more.items()}


class Task(Protocol):
    """Only `losses` and `outputs` touch the device, and neither may wait for it."""

    @property
    def metric(self) -> str:
        """The metric that picks the best model."""

    def collate(self, examples: Examples) -> Any:
        """One micro-batch: numpy arrays in any nest of dataclasses, which arrive as tensors."""

    def counts(self, examples: Examples) -> dict[str, float]:
        """For each loss term, how many targets these examples hold."""

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Each term, summed over its targets. The engine divides by the global batch's count."""

    def outputs(self, model: nn.Module, batch: Any) -> Tensor:
        """What scoring and decoding need, reduced as far as the device can."""

    def metrics(self, tally: MetricState) -> dict[str, float]:
        """Scores by name, "loss" among them."""


class SelfSupervised(Task, Protocol):
    """A task whose examples hold all that is needed to score them."""

    def tally(self, outputs: NDArray[Any], examples: Examples) -> MetricState: ...


class Supervised(Task, Protocol):
    """A task on a user's rows. A row may make several examples, and is scored as a whole.

    Attributes:
        choices: The metrics that may pick the best model.
        saved: The fields that a trained model needs again. Options of these names set them.
    """

    name: ClassVar[str]
    choices: ClassVar[tuple[str, ...]]
    saved: ClassVar[tuple[str, ...]] = ()

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        """Labelled rows as examples to train on."""

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]: ...

    def tally(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> MetricState: ...

    def sizes(self, examples: Examples) -> Indices:
        """How many of the outputs belong to each example."""
        return np.ones(len(examples), np.int64)

    def fitted(self, found: DatasetStats, examples: Iterable[Examples]) -> Self:
        """With the settings that follow from the training data."""
        return self

    def tuned(self, tally: MetricState) -> Self:
        """With the thresholds that score best on this tally."""
        return self

    def by_label(self, tally: MetricState) -> dict[str, Sequence[float]]:
        """How often each label is true, is predicted, and is both."""
        return {}

    def collapse(self, tally: MetricState) -> str | None:
        """Say so if the model has learnt nothing."""
        return None


def counts_by_name(names: Iterable[str], *counts: NDArray[Any]) -> dict[str, Sequence[float]]:
    return dict(zip(names, np.stack(counts, 1).tolist(), strict=True))


def widened(logits: Tensor) -> Tensor:
    """Out of half precision, in which a loss would be too coarse."""
    return logits.float() if logits.itemsize < 4 else logits


def log_softmax(logits: Any) -> Tensor:
    """An export's logits are a numpy array."""
    if isinstance(logits, np.ndarray):
        logits = logits - logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    return widened(logits).log_softmax(-1)


def rounded(score: float) -> float:
    """To the digits that float32 has."""
    return round(float(score), 7)
