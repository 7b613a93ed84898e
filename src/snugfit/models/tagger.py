"""Token classifiers and question answerers: a stock model, run on packed batches."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.core.packed import Packed
from snugfit.models import bert, modernbert, stock
from snugfit.models.classifier import Headed
from snugfit.models.families import FAMILIES
from snugfit.models.ops import dropout


class Tagger(Headed):
    """Maps a batch to logits at the positions that it reads, [reads, labels].

    A question answerer has two labels: the start of the answer, and its end.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        kind, base = model.config.model_type, model.base_model
        self._states: Callable[[Packed, bool], Tensor]
        if kind == "modernbert":
            self._states = lambda *args: model.head(modernbert.encode(base, *args))
        elif kind in FAMILIES and not getattr(model.config, "is_decoder", False):
            self._states = partial(bert.encode, FAMILIES[kind].encoder(base))
        else:
            self.is_packed, self._pads = False, stock.ignores_padding(model)
        drops = [child for child in model.children() if isinstance(child, nn.Dropout)]
        self._dropout = drops[0].p if drops else 0.0

    def forward(self, batch: Packed) -> Tensor:
        if self.is_packed:
            output = getattr(self.stock, "qa_outputs", None) or self.stock.classifier
            states = self._states(batch, self.training)
            return output(dropout(states, self._dropout * self.training))
        pad = self.stock.config.pad_token_id
        calls = stock.padded_inputs(batch, pad) if self._pads else stock.unpadded_inputs(batch)
        logits = torch.cat([stock.logits_of(self.stock(**call)).flatten(0, 1) for call in calls])
        return logits[batch.layout.keys.slots[batch.reads] if self._pads else batch.reads]
