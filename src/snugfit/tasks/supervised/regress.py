"""Regression on a text, or a pair of texts."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.console import log
from snugfit.core.examples import Examples, Ragged
from snugfit.core.packed import Array
from snugfit.core.seeds import row_keys
from snugfit.data.dataset.survey import DatasetStats
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.metrics.row_scores import Answer, RowScores
from snugfit.tasks.supervised.sequence import Batch, Pooled
from snugfit.tasks.task import MetricState, Prediction, Run

if TYPE_CHECKING:
    from torch import Tensor, nn

_MOST_PAIRS = 1 << 20
_MOST_SPREADS = 1e4  # from zero to the mean; beyond, float32 rounds by a thousandth of the spread


@dataclass(frozen=True)
class Pairs:
    """True and predicted values, [rows, 2], kept for ranking; a random sample if there are many."""

    values: NDArray[Any]
    keys: NDArray[Any]  # random, but fixed for each row; the lowest are kept

    def __add__(self, other: Pairs) -> Pairs:
        values = np.concatenate([self.values, other.values])
        keys = np.concatenate([self.keys, other.keys])
        if len(keys) <= _MOST_PAIRS:
            return Pairs(values, keys)
        kept = np.argpartition(keys, _MOST_PAIRS)[:_MOST_PAIRS]
        return Pairs(values[kept], keys[kept])

    def correlations(self) -> dict[str, float]:
        """Compute Pearson's and Spearman's. A correlation with a constant is 0."""
        true, predicted = self.values.T
        both = ranks(true), ranks(predicted)
        return {"pearson": _correlation(true, predicted), "spearman": _correlation(*both)}


@dataclass(frozen=True)
class Regress(Pooled):
    """Regression. The model learns (value - mean) / spread, so one learning rate suits any unit.

    Attributes:
        offset, scale: Set for a saved model whose values float32 cannot hold, and which therefore
            still gives (value - offset) / scale.
    """

    labels: tuple[str, ...]
    mean: float = 0.0
    spread: float = 1.0
    metric: str = "loss"
    offset: float | None = None
    scale: float | None = None

    name = "regress"
    choices = ("loss", "pearson", "spearman")
    saved = ("offset", "scale", "overlap")
    pooling = "the mean of their values"

    def fitted(self, found: DatasetStats, examples: Iterable[Examples]) -> Self:
        return replace(self, mean=found.mean, spread=(found.squares / found.rows) ** 0.5 or 1.0)

    def before_training(self, model: Any, is_trained: bool) -> Self:
        if not model.has_bias:
            return replace(self, mean=0.0, spread=1.0)
        if is_trained:
            offset, scale = self.offset or 0.0, self.scale or 1.0
            model.output.weight.data.div_(self.spread / scale)
            model.output.bias.data.sub_((self.mean - offset) / scale).div_(self.spread / scale)
        return replace(self, offset=None, scale=None)

    def after_training(self, model: Any) -> Self:
        """Make the output layer give the values themselves, as a stock model's should."""
        in_values = replace(self, mean=0.0, spread=1.0)
        if abs(self.mean) > _MOST_SPREADS * self.spread or not 1e-30 < self.spread < 1e30:
            log.warning(
                f"float32 cannot tell values near {self.mean:.3g} apart that differ by "
                f"{self.spread:.3g}. snugfit gives the values, but any other library must compute "
                f"{self.mean!r} + {self.spread!r} * the model's output."
            )
            return replace(in_values, offset=self.mean, scale=self.spread)
        if model.has_bias:
            model.output.weight.data.mul_(self.spread)
            model.output.bias.data.mul_(self.spread).add_(self.mean)
        return in_values

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        values = Ragged.from_scalars(np.array([row.label for row in rows], np.float64))
        return self.examples(rows, tokenizer, value=values)

    def collate(self, examples: Examples) -> Batch:
        if "value" not in examples.columns:
            return Batch.of(examples)
        targets = (examples["value"].values - self.mean) / self.spread
        return Batch.of(examples, targets.astype(np.float32))

    def counts(self, examples: Examples) -> dict[str, float]:
        return {"value": len(examples)}

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"value": (self.outputs(model, batch) - batch.targets).square().sum()}

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return self.logits(model, batch)[:, 0]

    def pool(self, outputs: Array) -> Array:
        """Take the mean, since a maximum would grow with the length of a text."""
        return outputs.mean(0)

    def values(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> NDArray[Any]:
        scale, offset = self.scale or self.spread, self.offset or self.mean
        return self.read(rows, tokenizer, run) * scale + offset

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]:
        values, digits = self.values(rows, tokenizer, run), 15 if self.scale else 7
        return [{"score": float(f"{value:.{digits}g}")} for value in values]

    def metric_state(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> MetricState:
        true, predicted = np.array([row.label for row in rows]), self.values(rows, tokenizer, run)
        keys = row_keys(0, np.array([row.table << 40 | row.number for row in rows]))
        answers = list(map(Answer, rows, true.tolist(), predicted.tolist()))
        return {
            "rows": len(rows),
            "loss": np.square(predicted - true).sum(),
            "error": np.abs(predicted - true).sum(),
            "pairs": Pairs(np.c_[true, predicted], keys),
            "by_row": RowScores.of("loss", np.square(predicted - true), answers=answers),
        }

    def metrics(self, state: MetricState) -> dict[str, float]:
        """Compute the metrics. "loss" is the MSE."""
        return {
            "loss": float(state["loss"] / state["rows"]),
            "mae": float(state["error"] / state["rows"]),
            **state["pairs"].correlations(),
        }

    def baseline(self, state: MetricState) -> tuple[str, float]:
        return "always answering the mean", state["pairs"].values[:, 0].var()

    def collapse(self, state: MetricState) -> str | None:
        true = state["pairs"].values[:, 0]
        if len(true) > 10 and 0 < true.var() <= state["loss"] / state["rows"]:
            return "The model is no nearer to the values than their mean is."
        return None


def ranks(values: NDArray[Any]) -> NDArray[Any]:
    """Rank the values. Ties share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[places]


def _correlation(x: NDArray[Any], y: NDArray[Any]) -> float:
    return float(np.corrcoef(x, y)[0, 1]) if len(x) and np.ptp(x) > 0 and np.ptp(y) > 0 else 0.0
