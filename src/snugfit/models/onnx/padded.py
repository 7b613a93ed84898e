"""A trained model as a function of padded rows, which is the form that an export has."""

from typing import Any

import torch
from torch import Tensor, nn

from snugfit.models.backbones.families import FAMILIES, Encoder, Layer, apply_head
from snugfit.models.heads.classifier import Headed, PackedClassifier


class Padded(nn.Module):
    """A module with the `transformers` model's inputs and outputs, padded on the right.

    The BERT family gets a plain graph that runtimes fuse well, and in which a classifier's last
    layer computes only the first token.
    """

    def __init__(self, model: Headed) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        model, hf_model = self.model, self.model.hf_model
        ids = {"input_ids": input_ids}
        if token_type_ids is not None:
            ids["token_type_ids"] = token_type_ids
        if not (model.is_packed and hf_model.config.model_type in FAMILIES):
            output = hf_model(**ids, attention_mask=attention_mask)
            return tuple(value for name, value in output.items() if name.endswith("logits"))
        encoder = FAMILIES[hf_model.config.model_type].encoder(hf_model.base_model)
        if isinstance(model, PackedClassifier):
            first = _encode(encoder, ids, attention_mask, slice(1))[:, 0]
            return (apply_head(model.head, first, training=False),)
        states = _encode(encoder, ids, attention_mask, slice(None))
        if hasattr(hf_model, "qa_outputs"):
            return hf_model.qa_outputs(states).unbind(-1)
        return (hf_model.classifier(states),)


def _encode(encoder: Encoder, ids: dict[str, Any], mask: Tensor, reads: slice) -> Tensor:
    """Return the final states at `reads`, as [rows, those positions, width]."""
    hidden = encoder.embeddings(**ids)
    if encoder.projection is not None:
        hidden = encoder.projection(hidden)
    bias = (1 - mask[:, None, None].to(hidden.dtype)) * -3e4
    if encoder.bias is not None:
        positions = torch.arange(mask.shape[1])
        bias = bias + encoder.bias(positions - positions[:, None]).permute(2, 0, 1)
    *layers, last = encoder.layers
    for layer in layers:
        hidden = _layer(layer, hidden, hidden, bias, encoder.heads)
    return _layer(last, hidden[:, reads], hidden, bias[:, :, reads], encoder.heads)


def _layer(layer: Layer, hidden: Tensor, context: Tensor, bias: Tensor, heads: int) -> Tensor:
    query, key, value = (
        x.unflatten(2, (heads, -1)).transpose(1, 2)
        for x in (layer.query(hidden), layer.key(context), layer.value(context))
    )
    weights = (query @ key.mT * query.shape[3] ** -0.5 + bias).softmax(-1)
    attended = (weights @ value).transpose(1, 2).flatten(2)
    hidden = layer.attention_norm(hidden + layer.out_proj(attended))
    return layer.output_norm(hidden + layer.down(layer.activation(layer.up(hidden))))
