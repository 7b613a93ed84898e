"""Reranking: a cross-encoder reads a query and a passage together, and scores their relevance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.errors import UserError
from snugfit.core.examples import Examples, Ragged
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.models.sentence_modules import SIGMOID, set_activation
from snugfit.tasks.supervised.search import Search
from snugfit.tasks.supervised.sequence import Batch, encode_texts
from snugfit.tasks.task import Prediction, Run, rounded, sigmoid, upcast

if TYPE_CHECKING:
    from torch import Tensor, nn

_ACTIVATIONS = {
    SIGMOID: sigmoid,
    "Identity": lambda logits: logits,
    "Tanh": np.tanh,
}


@dataclass(frozen=True)
class Rank(Search):
    """Binary cross-entropy, on rows of one passage each whose grades lie from 0 to 1.

    Attributes:
        activation: The name of the `torch.nn` module that turns a logit into a score.
    """

    activation: str = SIGMOID

    name = "rank"
    saved = ("activation",)

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        grades = np.array([row.label[0] for row in rows], np.float32)
        return encode_texts(rows, tokenizer, grade=Ragged.from_scalars(grades))

    def collate(self, examples: Examples) -> Batch:
        return Batch.of(examples, examples["grade"].values if "grade" in examples.columns else None)

    def counts(self, examples: Examples) -> dict[str, float]:
        return {"grade": len(examples)}

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits = self.outputs(model, batch)
        softplus = logits.logaddexp(logits.new_zeros(()))
        return {"grade": (softplus - logits * batch.targets).sum()}

    def outputs(self, model: nn.Module, batch: Batch) -> Tensor:
        return upcast(model(batch.inputs))[:, 0]

    def after_training(self, model: Any) -> Self:
        set_activation(model.hf_model.config)
        return self.replace(activation=SIGMOID)

    def activated(self, logits: NDArray[Any]) -> NDArray[Any]:
        return _ACTIVATIONS[self.activation](logits)  # type: ignore[operator]

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]:
        if many := next((row for row in rows if len(row.texts) > 2), None):
            raise UserError(f"Row {many.number} has several passages. Give each a row of its own.")
        logits = self.read(rows, tokenizer, run).astype(np.float64)
        return [{"score": rounded(score)} for score in self.activated(logits)]
