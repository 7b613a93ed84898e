"""The task protocols: what the engine needs of any task, and what a job needs of a labelled one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.data.dataset.survey import DatasetStats
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    from torch import Tensor, nn

# Named sums over rows. They merge by addition, so a score does not depend on how the rows
# were cut into batches.
MetricState: TypeAlias = dict[str, Any]
# Runs the model, and gives each example's part of `Task.outputs`, in order.
Run: TypeAlias = Callable[[Examples], Ragged]
Arrays: TypeAlias = dict[str, NDArray[Any]]
Prediction: TypeAlias = dict[str, Any]
CUT_WARNING = "Cut {rows} to {length:,} tokens."


def cut_message(rows: str, length: int, warning: str = CUT_WARNING) -> str:
    advice = "--max-length sets the limit, as far as the model allows."
    return f"{warning.format(rows=rows, length=length)} {advice}"


def merged(total: MetricState, more: MetricState) -> MetricState:
    return total | {name: total[name] + x if name in total else x for name, x in more.items()}


class Task(Protocol):
    """Losses and metrics. Only `losses` and `outputs` touch the device; neither waits for it."""

    @property
    def metric(self) -> str:
        """The metric that picks the best model."""

    def collate(self, examples: Examples) -> Any:
        """Build a micro-batch: numpy arrays in any nest of dataclasses. They arrive as tensors."""

    def counts(self, examples: Examples) -> dict[str, float]:
        """Count the targets of each loss term in these examples."""

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Compute each loss term as a sum. The engine divides by the global batch's count."""

    def outputs(self, model: nn.Module, batch: Any) -> Tensor:
        """Compute what scoring and decoding need, reduced as far as the device can."""

    def metrics(self, state: MetricState) -> dict[str, float]:
        """Compute the scores from their merged state. "loss" is among them."""


class SelfSupervised(Task, Protocol):
    """A task whose examples hold all that is needed to score them."""

    def metric_state(self, outputs: NDArray[Any], examples: Examples) -> MetricState: ...


class Contrastive(Task):
    """A task whose one loss compares vectors from all over the global batch.

    The engine then calls these methods and `outputs`, instead of `counts` and `losses`.

    Attributes:
        width: That of the vectors, of which `outputs` gives one for each text.
    """

    width: int

    def split(self, examples: Examples) -> tuple[Examples, Arrays]:
        """Return each text as an example, and labels that workers can concatenate."""
        raise NotImplementedError

    def targets(self, labels: Arrays) -> Any:
        """Build what `loss` needs from the labels of all workers, as `collate` builds a batch."""
        raise NotImplementedError

    def loss(self, vectors: Tensor, targets: Any) -> Tensor:
        """Compute the loss of the global batch from its vectors, [texts, width] in float32."""
        raise NotImplementedError

    def counts(self, examples: Examples) -> dict[str, float]:
        raise NotImplementedError

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        raise NotImplementedError


class Supervised(Task, Protocol):
    """A task on a user's rows. A row may make several examples, and is scored as a whole.

    Attributes:
        choices: The metrics that may pick the best model.
        saved: The fields that a trained model needs again. Options of these names set them.
        cut_warning: Says what became of rows that were over the length limit.
        check_rows: How many training rows to score at the end, if there are none to validate on.
    """

    name: ClassVar[str]
    choices: ClassVar[tuple[str, ...]]
    saved: ClassVar[tuple[str, ...]] = ()
    cut_warning: ClassVar[str] = CUT_WARNING
    check_rows: ClassVar[int] = 128

    @classmethod
    def create(cls, labels: tuple[str, ...], config: Any) -> Self:
        """Return the task with its default settings, for a model with this config."""
        return cls(labels)  # type: ignore[call-arg]

    @property
    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.saved}

    def replace(self, **fields: Any) -> Self:
        return replace(self, **fields)  # type: ignore[type-var]

    def with_settings(self, given: Mapping[str, Any]) -> Self:
        """Take those of its `settings` that are set in a run's manifest, or in `vars(options)`."""
        return self.replace(**{n: given[n] for n in self.saved if given.get(n) is not None})

    def with_overlap(self, overlap: int | None) -> Self:
        """Set how a task that can truncate reads long texts: in windows or, given None, cut."""
        return self

    def describe_cut(self, rows: str, length: int) -> str:
        """Say what became of the `rows` that were marked as "cut", and what to do about it."""
        return cut_message(rows, length, self.cut_warning)

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        """Tokenize labelled rows into examples to train on."""

    def micro_batches(self, model: Any, examples: Examples, tokens: int) -> list[Indices]:
        """Group examples for `outputs`. An empty list asks for groups of at most `tokens`."""
        return []

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]: ...

    def metric_state(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> MetricState:
        """Score the rows. A `RowScores` under "by_row" gives `evaluate` its interval."""

    def sizes(self, examples: Examples) -> Indices:
        """Return how many of the outputs belong to each example."""
        return np.ones(len(examples), np.int64)

    def fitted(self, found: DatasetStats, examples: Iterable[Examples]) -> Self:
        """Return the task with the settings that follow from the training data."""
        return self

    def initial_bias(self, counts: NDArray[Any], rows: int) -> list[float] | None:
        """Return the logits that a new head starts from, given how often each label occurs."""
        return None

    def before_training(self, model: Any, is_trained: bool) -> Self:
        """Adapt the loaded model, and return the task to train it with.

        `is_trained` says whether the model keeps a head that is already trained.
        """
        return self

    def after_training(self, model: Any) -> Self:
        """Undo what `before_training` did, and return the task that reads the saved model."""
        return self

    def tuned(self, state: MetricState) -> Self:
        """Return the task with the thresholds that score best on this metric state."""
        return self

    def by_label(self, state: MetricState) -> dict[str, Sequence[float]]:
        """Return how often each label is true, is predicted, and is both."""
        return {}

    def baseline(self, state: MetricState) -> tuple[str, float] | None:
        """Describe a way to answer without a model, and return its score on the main metric."""
        return None

    def collapse(self, state: MetricState) -> str | None:
        """Return a warning if the model has learnt nothing."""
        return None


def upcast(logits: Tensor) -> Tensor:
    """Cast 16-bit logits to float32, since a loss would be too coarse in half precision."""
    return logits.float() if logits.itemsize < 4 else logits


def log_softmax(logits: Any) -> Tensor:
    """Apply log-softmax over the last axis, to a tensor or to an export's numpy array."""
    if isinstance(logits, np.ndarray):
        logits = logits - logits.max(-1, keepdims=True)
        return logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    return upcast(logits).log_softmax(-1)


def sigmoid(logits: NDArray[Any]) -> NDArray[Any]:
    return np.exp(-np.logaddexp(0, -logits))


def amax(logits: Any) -> Tensor:
    """Take the maximum over the first axis, of a tensor or of a numpy array."""
    return logits.max(0) if isinstance(logits, np.ndarray) else logits.amax(0)


def rounded(score: float) -> float:
    """Round to the digits that float32 has."""
    return round(float(score), 7)
