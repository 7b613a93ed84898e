"""A classifier's log-probabilities together with its mean hidden state, from one pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snugfit.core.packed import Array
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.sequence import Batch
from snugfit.tasks.task import log_softmax

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class WithStates(Classify):
    """A task whose outputs are [rows, labels + width]: a row's usual ones, and then its state."""

    layer: int

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        both, count = model.with_states(batch.inputs, self.layer), len(self.labels)
        both[:, :count] = log_softmax(both[:, :count])
        return batch.pooled(both, self.pool)

    def pool(self, outputs: Array) -> Array:
        pooled, count = outputs.mean(0), len(self.labels)
        pooled[:count] = super().pool(outputs[:, :count])
        return pooled
