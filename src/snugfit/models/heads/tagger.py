"""Token classifiers and extractive QA models: a `transformers` model, run on packed batches."""

from typing import Any

import torch
from torch import Tensor, nn

from snugfit.core.packed import Packed
from snugfit.models.backbones import stock, t5
from snugfit.models.backbones.backbone import backbone_of, is_packed
from snugfit.models.heads.classifier import Headed
from snugfit.models.ops.primitives import dropout


class Tagger(Headed):
    """A map from a batch to logits at the positions that it reads, [reads, labels].

    A question answerer has two labels: the start of the answer, and its end.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        if is_packed(model.config) and model.config.model_type not in t5.MODEL_TYPES:
            self.backbone = backbone_of(model)
        else:
            self.is_packed, self._pads = False, stock.ignores_padding(model)
        drops = [child for child in model.children() if isinstance(child, nn.Dropout)]
        self._dropout = drops[0].p if drops else 0.0

    def forward(self, batch: Packed) -> Tensor:
        if self.is_packed:
            output = getattr(self.hf_model, "qa_outputs", None) or self.hf_model.classifier
            states = self.backbone(batch, self.training)
            if self.hf_model.config.model_type == "modernbert":
                states = self.hf_model.head(states)
            return output(dropout(states, self._dropout * self.training))
        config = self.hf_model.config
        calls = stock.padded_inputs(batch, config) if self._pads else stock.unpadded_inputs(batch)
        groups = [stock.logits_of(self.hf_model(**call)) for call in calls]
        if self._pads:
            return stock.unpad(groups, batch.layout.keys)[batch.reads]
        return torch.cat([group.flatten(0, 1) for group in groups])[batch.reads]
