"""Extracting features or logits from a frozen model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from snugfit.core.examples import Examples
from snugfit.core.packed import Packed, pack
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.sequence import Batch, pack_for_first_token
from snugfit.tasks.task import upcast

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Probe(Classify):
    """A task whose output is `compute` at each row's masks or, without any, at its first token."""

    compute: Callable[[Packed], Tensor]
    labels: tuple[str, ...] = ()

    def collate(self, examples: Examples) -> Batch:
        if "slot" not in examples.columns:
            return Batch(pack_for_first_token(examples))
        return Batch(pack(examples["tokens"], examples.columns.get("segments"), examples["slot"]))

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        return upcast(self.compute(batch.inputs)).reshape(len(batch.inputs.lengths), -1)
