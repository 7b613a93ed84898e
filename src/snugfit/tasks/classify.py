"""One label for each text, or pair of texts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from snugfit.core.errors import quoted
from snugfit.core.examples import Examples, Ragged
from snugfit.core.packed import Array, Packed, pack
from snugfit.data.source import Row
from snugfit.data.tokenizer import Tokenizer
from snugfit.tasks.task import Tally

if TYPE_CHECKING:
    from torch import Tensor, nn


class Prediction(TypedDict):
    label: str
    score: float


@dataclass(frozen=True)
class Batch:
    inputs: Packed
    classes: Array | None  # [sequences]
    weights: Array | None  # [sequences]


def encode(rows: Sequence[Row], tokenizer: Tokenizer, ids: dict[str, int]) -> Examples:
    classes = np.array([ids[row.label] for row in rows], np.int32)
    texts = tokenizer.encode([row.texts for row in rows])
    return Examples(texts.columns | {"class": Ragged.from_scalars(classes)})


def balanced_weights(counts: Sequence[int]) -> NDArray[np.float32]:
    """Weights that give each class that occurs the same total."""
    present = np.count_nonzero(counts)
    return (sum(counts) / (present * np.maximum(counts, 1))).astype(np.float32)


@dataclass(frozen=True)
class Classify:
    labels: tuple[str, ...]
    class_weights: NDArray[np.float32] | None = None  # for training; scores are never weighted

    @property
    def metric(self) -> str:
        return "accuracy" if self.class_weights is None else "macro_f1"

    def weights(self, examples: Examples) -> NDArray[np.float32]:
        if self.class_weights is None:
            return np.ones(len(examples), np.float32)
        return self.class_weights[examples["class"].values]

    def collate(self, examples: Examples) -> Batch:
        first_tokens = Ragged.from_scalars(np.zeros(len(examples), np.int64))
        inputs = pack(examples["tokens"], examples.columns.get("segments"), reads=first_tokens)
        if "class" not in examples.columns:
            return Batch(inputs, None, None)
        return Batch(inputs, examples["class"].values.astype(np.int64), self.weights(examples))

    def counts(self, examples: Examples) -> dict[str, float]:
        # Rows, not their weights: dividing by those would undo the weighting in every batch that
        # happens to hold no rare row.
        return {"class": len(examples)}

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        chosen = self.outputs(model, batch).gather(1, batch.classes[:, None])[:, 0]
        return {"class": -(chosen * batch.weights).sum()}

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        """Log-probabilities, [sequences, labels]."""
        logits = model(batch.inputs)
        return (logits.float() if logits.element_size() < 4 else logits).log_softmax(-1)

    def decode(self, outputs: NDArray[Any]) -> list[Prediction]:
        best, scores = outputs.argmax(1).tolist(), np.exp(outputs.max(1)).tolist()
        return [
            Prediction(label=self.labels[index], score=round(score, 7))
            for index, score in zip(best, scores, strict=True)
        ]

    def tally(self, outputs: NDArray[Any], examples: Examples) -> Tally:
        true, predicted, size = examples["class"].values, outputs.argmax(1), len(self.labels)
        return {
            "loss": -outputs[np.arange(len(true)), true].sum(dtype=np.float64),
            "true": np.bincount(true, minlength=size),
            "predicted": np.bincount(predicted, minlength=size),
            "right": np.bincount(true[true == predicted], minlength=size),
        }

    def metrics(self, tally: Tally) -> dict[str, float]:
        """As scikit-learn defines them. With two classes, "f1" is that of the second."""
        true, predicted, right = (
            tally[key].astype(float) for key in ("true", "predicted", "right")
        )
        rows = true.sum()
        f1 = 2 * right / np.maximum(true + predicted, 1)
        spread = np.sqrt((rows**2 - predicted @ predicted) * (rows**2 - true @ true))
        metrics = {
            "loss": tally["loss"] / rows,
            "accuracy": right.sum() / rows,
            "macro_f1": f1[true + predicted > 0].mean(),
            "matthews": (rows * right.sum() - true @ predicted) / spread if spread else 0,
        }
        if len(self.labels) == 2:
            metrics["f1"] = f1[1]
        return {name: float(value) for name, value in metrics.items()}

    def collapse(self, tally: Tally) -> str | None:
        """Say so if the model has learnt nothing about rows that hold several classes."""
        true, predicted = tally["true"], tally["predicted"]
        if np.count_nonzero(true) < 2:
            return None
        if np.count_nonzero(predicted) == 1:
            label = quoted(self.labels[predicted.argmax()])
            return f"The model has collapsed to one class: it predicts {label} for every row."
        if self.class_weights is None and tally["right"].sum() <= true.max():
            label = quoted(self.labels[true.argmax()])
            return f"The model is no more accurate than always answering {label}."
        return None
