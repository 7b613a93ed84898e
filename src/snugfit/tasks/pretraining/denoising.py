"""The pre-training task: masked LM, with or without a pair label, and span corruption."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, side_by_side
from snugfit.core.packed import Array, Packed, PackedPair, pack, pack_pair
from snugfit.tasks.pretraining.vocabulary import Vocabulary
from snugfit.tasks.task import MetricState

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """A micro-batch. The model gives a state per target and, with pair labels, per first token."""

    inputs: Packed | PackedPair
    targets: Array  # [targets]
    pairs: Array | None = None  # [sequences]
    target_states: Array | None = None  # [targets]. Which of the states they are.
    first_states: Array | None = None  # [sequences]


@dataclass(frozen=True)
class Denoising:
    """The task of predicting the "targets": at their "positions", or as a decoder's output."""

    vocabulary: Vocabulary
    decoder_start: int | None = None
    metric: str = "token_accuracy"

    def collate(self, examples: Examples) -> Batch:
        tokens, targets = examples["tokens"], examples["targets"]
        wanted = targets.values.astype(np.int64)
        if self.decoder_start is not None:
            return Batch(pack_pair(tokens, targets, self.decoder_start), wanted)
        segments, reads = examples.columns.get("segments"), examples["positions"]
        if "pair" not in examples.columns:
            return Batch(pack(tokens, segments, reads), wanted)
        reads = side_by_side((0,), reads)
        firsts = np.ascontiguousarray(reads.offsets[:-1])
        others = np.delete(np.arange(len(reads.values)), firsts)
        pairs = examples["pair"].values.astype(np.int64)
        return Batch(pack(tokens, segments, reads), wanted, pairs, others, firsts)

    def counts(self, examples: Examples) -> dict[str, float]:
        return {"token": len(examples["targets"].values), "pair": len(examples)}

    def losses(self, model: Any, batch: Any) -> dict[str, Tensor]:
        states = model(batch.inputs)
        if batch.pairs is None:
            return {"token": model.token_loss(states, batch.targets)}
        return {
            "token": model.token_loss(states[batch.target_states], batch.targets),
            "pair": model.pair_scores(states[batch.first_states], batch.pairs)[:, 0].sum(),
        }

    def outputs(self, model: Any, batch: Any) -> Tensor:
        """Score [targets + pairs, 2]: each one's loss, and 1 if it was the top prediction."""
        states = model(batch.inputs)
        if batch.pairs is None:
            return model.token_scores(states, batch.targets)
        scores = states.new_empty(len(states), 2).float()
        count = len(batch.targets)
        scores[:count] = model.token_scores(states[batch.target_states], batch.targets)
        scores[count:] = model.pair_scores(states[batch.first_states], batch.pairs)
        return scores

    def metric_state(self, outputs: NDArray[Any], examples: Examples) -> MetricState:
        """Sum the loss, the right predictions and the count, for each kind of target."""
        targets = examples["targets"].values
        tokens, pairs = np.split(np.c_[outputs, np.ones(len(outputs))], [len(targets)])
        text = tokens[~self.vocabulary.is_special[targets]]
        return {"token": tokens.sum(0), "text": text.sum(0), "pair": pairs.sum(0)}

    def metrics(self, state: MetricState) -> dict[str, float]:
        """Compute the training "loss", and "token" scores over the masked non-special tokens."""
        token, text, pair = (state[k][:2] / max(state[k][2], 1) for k in ("token", "text", "pair"))
        metrics = {"loss": token[0] + pair[0], "token_loss": text[0], "token_accuracy": text[1]}
        if state["pair"][2]:
            metrics["pair_accuracy"] = pair[1]
        return {name: float(value) for name, value in metrics.items()}
