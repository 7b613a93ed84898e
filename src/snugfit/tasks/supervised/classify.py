"""Single-label classification of a text, or a pair of texts."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snugfit.core.errors import quoted
from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.core.packed import Array
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.metrics import calibration, off_topic
from snugfit.tasks.metrics.label_scores import counts_by_name, f1_scores, macro_f1
from snugfit.tasks.metrics.row_scores import Answer, RowScores
from snugfit.tasks.supervised.sequence import Batch, Pooled
from snugfit.tasks.task import MetricState, Prediction, Run, amax, log_softmax, rounded

if TYPE_CHECKING:
    from torch import Tensor, nn


def balanced_weights(counts: Sequence[int]) -> NDArray[np.float32]:
    """Return class weights that give each class that occurs the same total."""
    present = np.count_nonzero(counts)
    return (sum(counts) / (present * np.maximum(counts, 1))).astype(np.float32)


@dataclass(frozen=True)
class Classify(Pooled):
    labels: tuple[str, ...]
    class_weights: ArrayLike | None = None  # for training; scores are never weighted
    metric: str = "accuracy"
    # Classes that the model knows and the data lacks. The loss leaves them out of the softmax, or
    # every step would teach the model never to predict them.
    absent: tuple[int, ...] = field(default=(), kw_only=True)

    name = "classify"
    choices = ("accuracy", "macro_f1", "f1", "matthews", "loss")
    pooling = "the average of the mean and the maximum of their logits, each window's centred on 0"

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        classes = Ragged.from_scalars(self._classes(rows).astype(np.int32))
        return self.examples(rows, tokenizer, **{"class": classes})

    def _classes(self, rows: Sequence[Row]) -> Indices:
        ids = {label: index for index, label in enumerate(self.labels)}
        return np.array([ids[row.label] for row in rows], np.int64)

    def weights(self, examples: Examples) -> NDArray[np.float32]:
        if self.class_weights is None:
            return np.ones(len(examples), np.float32)
        return np.asarray(self.class_weights, np.float32)[examples["class"].values]

    def head_targets(self, examples: Examples) -> NDArray[Any]:
        """Return what the warm start fits: each example's class, or its probability of each."""
        return examples["class"].values.astype(np.int64)

    def collate(self, examples: Examples) -> Batch:
        if "class" not in examples.columns:
            return Batch.of(examples)
        return Batch.of(examples, examples["class"].values.astype(np.int64), self.weights(examples))

    def counts(self, examples: Examples) -> dict[str, float]:
        # Rows, not their weights: dividing by those would undo the weighting in every batch that
        # happens to hold no rare row.
        return {"class": len(examples)}

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logs = self.outputs(model, batch)
        chosen = logs.gather(1, batch.targets[:, None])[:, 0]
        if self.absent:
            present = sorted(set(range(len(self.labels))) - set(self.absent))
            chosen = chosen - logs[:, present].logsumexp(1)
        return {"class": -(chosen * batch.weights).sum()}

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Compute log-probabilities, [rows, labels]."""
        return log_softmax(self.logits(model, batch))

    def pool(self, outputs: Array) -> Array:
        """Pool logits or log-probabilities, which are the same once centred, into the latter.

        The maximum finds evidence that one window holds, and the mean adds up evidence that is
        spread out. Each alone loses several points of accuracy on the other kind of text.
        """
        centred = outputs - outputs.mean(1)[:, None]
        return log_softmax((centred.mean(0) + amax(centred)) / 2)

    def log_probabilities(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> Any:
        return self.read(rows, tokenizer, run)

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]:
        outputs = self.log_probabilities(rows, tokenizer, run)
        best, scores = outputs.argmax(1).tolist(), np.exp(outputs.max(1)).tolist()
        return [
            {"label": self.labels[index], "score": rounded(score)}
            for index, score in zip(best, scores, strict=True)
        ]

    def metric_state(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> MetricState:
        outputs = self.log_probabilities(rows, tokenizer, run)
        true, predicted, size = self._classes(rows), outputs.argmax(1), len(self.labels)
        answers = [Answer(x, x.label, self.labels[n]) for x, n in zip(rows, predicted, strict=True)]
        return {
            "loss": 0 - outputs[np.arange(len(true)), true].sum(),
            "true": np.bincount(true, minlength=size),
            "predicted": np.bincount(predicted, minlength=size),
            "right": np.bincount(true[true == predicted], minlength=size),
            "confusion": Counter(zip(true.tolist(), predicted.tolist(), strict=True)),
            **calibration.metric_state(outputs, true),
            "logits": off_topic.logit_tally(outputs),
            "mistakes": calibration.Mistakes.of(rows, outputs, true),
            "by_row": RowScores.of("accuracy", true == predicted, answers=answers, is_count=True),
        }

    def by_label(self, state: MetricState) -> dict[str, Sequence[float]]:
        return counts_by_name(self.labels, state["true"], state["predicted"], state["right"])

    def metrics(self, state: MetricState) -> dict[str, float]:
        """Compute the metrics as scikit-learn does. With two classes, "f1" is the second's."""
        true, predicted, right = (state[k].astype(float) for k in ("true", "predicted", "right"))
        rows = true.sum()
        spread = np.sqrt((rows**2 - predicted @ predicted) * (rows**2 - true @ true))
        metrics = {
            "loss": state["loss"] / rows,
            "accuracy": right.sum() / rows,
            "macro_f1": macro_f1(right, true, predicted),
            "matthews": (rows * right.sum() - true @ predicted) / spread if spread else 0,
        }
        if len(self.labels) == 2:
            metrics["f1"] = f1_scores(right, true, predicted)[1]
        return {name: float(value) for name, value in metrics.items()}

    def baseline(self, state: MetricState) -> tuple[str, float]:
        true = state["true"]
        return f"always answering {quoted(self.labels[true.argmax()])}", true.max() / true.sum()

    def collapse(self, state: MetricState) -> str | None:
        true, predicted = state["true"], state["predicted"]
        if np.count_nonzero(true) < 2:
            return None
        if np.count_nonzero(predicted) == 1:
            label = quoted(self.labels[predicted.argmax()])
            return f"The model has collapsed to one class: it predicts {label} for every row."
        if self.class_weights is None and state["right"].sum() <= true.max():
            label = quoted(self.labels[true.argmax()])
            return f"The model is no more accurate than always answering {label}."
        return None
