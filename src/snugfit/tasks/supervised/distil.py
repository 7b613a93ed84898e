"""Knowledge distillation into an ordinary classifier."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from snugfit.core.examples import Examples
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.sequence import Batch, pack_for_first_token
from snugfit.tasks.task import upcast

if TYPE_CHECKING:
    from torch import Tensor, nn


@dataclass(frozen=True)
class Distil(Classify):
    """A classifier that learns a teacher's "logits", one for each label, by KL divergence."""

    temperature: float = 2.0

    def collate(self, examples: Examples) -> Batch:
        logits = examples["logits"].values.astype(np.float32).reshape(len(examples), -1)
        return Batch(pack_for_first_token(examples), logits)

    def losses(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        logits = upcast(model(batch.inputs))
        student = (logits / self.temperature).log_softmax(1)
        teacher = (batch.targets.to(logits) / self.temperature).log_softmax(1)
        return {"class": self.temperature**2 * (teacher.exp() * (teacher - student)).sum()}
