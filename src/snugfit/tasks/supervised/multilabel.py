"""Multi-label classification, with a threshold for each label."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Ragged
from snugfit.core.packed import Array
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.metrics.label_scores import counts_by_name, f1_scores, macro_f1
from snugfit.tasks.metrics.row_scores import Answer, RowScores
from snugfit.tasks.supervised.sequence import Batch, Pooled
from snugfit.tasks.task import MetricState, Prediction, Run, amax, rounded, sigmoid

if TYPE_CHECKING:
    from torch import Tensor, nn

# The thresholds that can be chosen. The metric state counts the rows at or above each, so it can
# be scored for any of them and does not grow with the rows.
_GRID = np.arange(1, 100) / 100
_FEWEST_ROWS = 20  # of a label, for a threshold of its own; the rarer ones share one


@dataclass(frozen=True)
class Multilabel(Pooled):
    labels: tuple[str, ...]
    thresholds: Sequence[float] = ()  # the least probability of each label; 0.5 until tuned
    metric: str = "macro_f1"

    name = "multilabel"
    choices = ("macro_f1", "f1", "loss")
    saved = ("thresholds", "overlap")
    pooling = "the maximum of each label's logits"

    def initial_bias(self, counts: NDArray[Any], rows: int) -> list[float]:
        """Return each label's prior log-odds, so that no steps go on learning that most are off."""
        return (np.log(counts + 1) - np.log(np.maximum(rows + 1 - counts, 1))).tolist()

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        return self.examples(rows, tokenizer, classes=self._classes(rows))

    def _classes(self, rows: Sequence[Row]) -> Ragged:
        ids = {label: index for index, label in enumerate(self.labels)}
        return Ragged.from_rows([[ids[label] for label in row.label] for row in rows], np.int32)

    def _flags(self, classes: Ragged) -> NDArray[np.float32]:
        flags = np.zeros((len(classes), len(self.labels)), np.float32)
        flags[np.repeat(np.arange(len(classes)), classes.lengths), classes.values] = 1
        return flags

    def collate(self, examples: Examples) -> Batch:
        flags = self._flags(examples["classes"]) if "classes" in examples.columns else None
        return Batch.of(examples, flags)

    def counts(self, examples: Examples) -> dict[str, float]:
        return {"labels": len(examples) * len(self.labels)}

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits = self.outputs(model, batch)
        return {"labels": (logits.logaddexp(logits.new_zeros(())) - logits * batch.targets).sum()}

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Compute logits, [rows, labels]."""
        return self.logits(model, batch)

    def pool(self, outputs: Array) -> Array:
        """Take the maximum: a text has a label if any part of it has."""
        return amax(outputs)

    @property
    def _limits(self) -> NDArray[Any]:
        return np.array(self.thresholds or [0.5] * len(self.labels))

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]:
        limits = self._limits
        return [
            {
                "labels": [self.labels[i] for i in np.argsort(-row) if row[i] >= limits[i]],
                "scores": dict(zip(self.labels, map(rounded, row), strict=True)),
            }
            for row in sigmoid(self.read(rows, tokenizer, run))
        ]

    def metric_state(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> MetricState:
        logits, flags = self.read(rows, tokenizer, run), self._flags(self._classes(rows))
        passed = np.searchsorted(_GRID, sigmoid(logits), side="right")  # thresholds, by each score
        cells = (passed * len(self.labels) + np.arange(len(self.labels))).ravel()

        def at_or_above(weights: NDArray[Any] | None) -> NDArray[Any]:
            counts = np.bincount(cells, weights, (len(_GRID) + 1) * len(self.labels))
            return counts.reshape(-1, len(self.labels))[::-1].cumsum(0)[::-1][1:]

        return {
            "rows": len(rows),
            "loss": (np.logaddexp(logits, 0) - logits * flags).mean(1).sum(),
            "true": flags.sum(0, dtype=np.float64),
            "predicted": at_or_above(None),  # [thresholds, labels]
            "right": at_or_above(flags.ravel()),
            "by_row": self._by_row(rows, flags, sigmoid(logits) >= self._limits),
        }

    def _by_row(self, rows: Sequence[Row], flags: NDArray[Any], chosen: NDArray[Any]) -> RowScores:
        answers = [
            Answer(row, sorted(row.label), sorted(compress(self.labels, own)))
            for row, own in zip(rows, chosen, strict=True)
        ]
        return RowScores.of("macro_f1", 2 * flags * chosen, flags + chosen, answers, self.labels)

    def tuned(self, state: MetricState) -> Self:
        f1 = f1_scores(state["right"], state["true"], state["predicted"])
        shared = _best(f1.mean(1))
        own = (state["true"] >= _FEWEST_ROWS).tolist()
        thresholds = [_best(scores) if own[n] else shared for n, scores in enumerate(f1.T)]
        return replace(self, thresholds=thresholds)

    def _at_thresholds(self, counts: NDArray[Any]) -> NDArray[Any]:
        nearest = np.abs(_GRID[:, None] - self._limits).argmin(0)
        return counts[nearest, np.arange(len(self.labels))]

    def metrics(self, state: MetricState) -> dict[str, float]:
        """Compute the loss, micro "f1", and macro F1 over labels that occur or are predicted."""
        right, predicted = (self._at_thresholds(state[key]) for key in ("right", "predicted"))
        true = state["true"]
        return {
            "loss": float(state["loss"] / state["rows"]),
            "macro_f1": macro_f1(right, true, predicted),
            "f1": float(f1_scores(right.sum(), true.sum(), predicted.sum())),
        }

    def by_label(self, state: MetricState) -> dict[str, Sequence[float]]:
        counts = (self._at_thresholds(state[key]) for key in ("predicted", "right"))
        return counts_by_name(self.labels, state["true"], *counts)

    def baseline(self, state: MetricState) -> tuple[str, float]:
        true = state["true"]
        return "giving each row every label", macro_f1(true, true, state["rows"] * (true > 0))

    def collapse(self, state: MetricState) -> str | None:
        predicted = self._at_thresholds(state["predicted"])
        true, rows = state["true"], state["rows"]
        if np.isin(predicted, (0, rows)).all() and not np.isin(true, (0, rows)).all():
            return "The model has collapsed: it predicts the same labels for every row."
        return None


def _best(scores: NDArray[Any]) -> float:
    """Return the threshold with the best score; on a tie, the middle one."""
    tied = np.flatnonzero(scores == scores.max())
    return float(_GRID[tied[len(tied) // 2]])
