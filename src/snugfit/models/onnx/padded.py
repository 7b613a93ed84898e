"""A trained model as a function of padded rows, which is the form that an export has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.models.backbones import deberta
from snugfit.models.backbones.families import FAMILIES, Encoder, Layer, apply_head
from snugfit.models.heads.classifier import Headed, PackedClassifier
from snugfit.models.heads.embedder import Embedder

# From a layer, its queries and its keys, [rows, heads, length, head width], to their scores.
_Score = Callable[[Layer, Tensor, Tensor], Tensor]


class Padded(nn.Module):
    """A module with the `transformers` model's inputs and outputs, padded on the right.

    The BERT family and DeBERTa get a plain graph that runtimes fuse well, and in which a
    classifier's last layer computes only the first token.

    Args:
        layer: For a classifier, a layer whose inputs follow the logits, [rows, length, width].
    """

    def __init__(self, model: Headed, layer: int | None = None) -> None:
        super().__init__()
        self._layer = layer
        self.model, config = model, model.hf_model.config
        self._rows: Tensor | None = None  # of DeBERTa's relative embeddings
        if model.is_packed and config.model_type == deberta.MODEL_TYPE:
            base, length = model.hf_model.base_model, config.max_position_embeddings
            self._rows = torch.tensor(deberta.relative_rows(base, length, base.device)[0])

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        model, hf_model = self.model, self.model.hf_model
        ids = {"input_ids": input_ids}
        if token_type_ids is not None:
            ids["token_type_ids"] = token_type_ids
        if not (model.is_packed and hf_model.config.model_type in FAMILIES):
            if self._layer is not None:
                output = hf_model(**ids, attention_mask=attention_mask, output_hidden_states=True)
                return output.logits, output.hidden_states[self._layer]
            output = hf_model(**ids, attention_mask=attention_mask)
            if isinstance(model, Embedder):
                return (model.project(model.pool(output.last_hidden_state, attention_mask)),)
            return tuple(value for name, value in output.items() if name.endswith("logits"))
        encoder = FAMILIES[hf_model.config.model_type].encoder(hf_model.base_model)
        encode = partial(_encode, encoder)
        if self._rows is not None:
            encode = partial(_encode_deberta, hf_model.base_model.encoder, self._rows, encoder)
        if isinstance(model, PackedClassifier):
            states = encode(ids, attention_mask, slice(1))
            logits = apply_head(model.head, states[-1][:, 0], training=False)
            return (logits,) if self._layer is None else (logits, states[self._layer])
        if isinstance(model, Embedder):
            reads = slice(1 if model.parts.pooling == ("cls",) else None)
            final = encode(ids, attention_mask, reads)[-1]
            return (model.project(model.pool(final, attention_mask[:, reads])),)
        final = encode(ids, attention_mask, slice(None))[-1]
        if hasattr(hf_model, "qa_outputs"):
            return hf_model.qa_outputs(final).unbind(-1)
        return (hf_model.classifier(final),)


def _encode(encoder: Encoder, ids: dict[str, Any], mask: Tensor, reads: slice) -> list[Tensor]:
    """Return each layer's inputs, then the final states at `reads`: [rows, positions, width]."""
    hidden = encoder.embeddings(**ids)
    if encoder.projection is not None:
        hidden = encoder.projection(hidden)
    bias = _padding_bias(mask, hidden)
    if encoder.bias is not None:
        positions = torch.arange(mask.shape[1])
        bias = bias + encoder.bias(positions - positions[:, None]).permute(2, 0, 1)
    *layers, last = encoder.layers
    states = [hidden]
    for layer in layers:
        states.append(hidden := _layer(layer, hidden, hidden, bias, encoder.heads, _scaled_dot))
    final = _layer(last, hidden[:, reads], hidden, bias[:, :, reads], encoder.heads, _scaled_dot)
    return [*states, final]


def _encode_deberta(
    stack: Any, rows: Tensor, encoder: Encoder, ids: dict[str, Any], mask: Tensor, reads: slice
) -> list[Tensor]:
    """Encode like `_encode`, given the stock encoder and its `relative_rows`."""
    hidden = embedded = encoder.embeddings(**ids, mask=mask)
    length, bias = mask.shape[1], _padding_bias(mask, hidden)
    distances = (torch.arange(1 - length, length) + len(rows) // 2).clamp(0, len(rows) - 1)
    relative, positions = stack.get_rel_embedding()[rows[distances]][None], torch.arange(length)
    places = positions - positions[:, None] + (length - 1)  # in `relative`, by query and key

    def score(places: Tensor, layer: Layer, query: Tensor, key: Tensor) -> Tensor:
        by_query = query @ _split_heads(layer.key(relative), encoder.heads).mT
        by_key = key @ _split_heads(layer.query(relative), encoder.heads).mT
        scores = query @ key.mT
        scores = scores + by_query.gather(3, places.expand_as(scores))
        scores = scores + by_key.gather(3, places.T.expand_as(scores.mT)).mT
        return scores * (3 * query.shape[3]) ** -0.5

    *layers, last = encoder.layers
    states = [hidden]
    for depth, layer in enumerate(layers):
        hidden = _layer(layer, hidden, hidden, bias, encoder.heads, partial(score, places))
        if depth == 0 and stack.conv is not None:
            hidden = stack.conv(embedded, hidden, mask)
        states.append(hidden)
    score_reads = partial(score, places[reads])
    return [*states, _layer(last, hidden[:, reads], hidden, bias, encoder.heads, score_reads)]


def _padding_bias(mask: Tensor, like: Tensor) -> Tensor:
    return (1 - mask[:, None, None].to(like.dtype)) * -3e4


def _split_heads(x: Tensor, heads: int) -> Tensor:
    return x.unflatten(2, (heads, -1)).transpose(1, 2)


def _scaled_dot(_layer: Layer, query: Tensor, key: Tensor) -> Tensor:
    return query @ key.mT * query.shape[3] ** -0.5


def _layer(
    layer: Layer, hidden: Tensor, context: Tensor, bias: Tensor, heads: int, score: _Score
) -> Tensor:
    query, key, value = (
        _split_heads(x, heads)
        for x in (layer.query(hidden), layer.key(context), layer.value(context))
    )
    weights = (score(layer, query, key) + bias).softmax(-1)
    attended = (weights @ value).transpose(1, 2).flatten(2)
    hidden = layer.attention_norm(hidden + layer.out_proj(attended))
    return layer.output_norm(hidden + layer.down(layer.activation(layer.up(hidden))))
