"""The packed forward pass of the BERT family."""

from typing import Any

import torch
from torch import Tensor

from snugfit.core.packed import Packed
from snugfit.models.attention import Attention
from snugfit.models.families import Encoder, Layer
from snugfit.models.ops import dropout, linear, round_rows


def encode(encoder: Encoder, batch: Packed, training: bool) -> Tensor:
    """The final states of the tokens in `batch.reads`, as [outputs, width]."""
    hidden = _embed(encoder.embeddings, batch)
    hidden = dropout(hidden, encoder.embeddings.dropout.p * training)
    hidden = round_rows(hidden)
    if encoder.widen is not None:
        hidden = linear(hidden, encoder.widen)

    *layers, last = encoder.layers
    attention = Attention(batch.layout, encoder.bias)
    for layer in layers:
        hidden = _layer(layer, hidden, hidden, attention, encoder.heads, training)
    # Nothing reads the last layer's other outputs, so there they are only keys and values.
    attention = Attention(batch.read_layout, encoder.bias)
    read = round_rows(hidden.index_select(0, batch.reads))
    return _layer(last, read, hidden, attention, encoder.heads, training)[: len(batch.reads)]


def _embed(embeddings: Any, batch: Packed) -> Tensor:
    hidden = embeddings.word_embeddings(batch.tokens)
    if hasattr(embeddings, "token_type_embeddings"):
        table = embeddings.token_type_embeddings
        hidden = hidden + (table.weight[0] if batch.segments is None else table(batch.segments))
    positions = batch.positions
    if hasattr(embeddings, "padding_idx"):
        positions = _positions_after_padding(batch, embeddings.padding_idx)
    return embeddings.LayerNorm(hidden + embeddings.position_embeddings(positions))


def _positions_after_padding(batch: Packed, pad: int) -> Tensor:
    """RoBERTa's numbering, which passes over a "<pad>" that the text itself holds."""
    counted = (batch.tokens != pad).long()
    so_far = counted.cumsum(0)
    starts = torch.arange(len(counted), device=counted.device) - batch.positions
    return (so_far - (so_far - counted)[starts]) * counted + pad


def _layer(
    layer: Layer, hidden: Tensor, context: Tensor, attention: Attention, heads: int, training: bool
) -> Tensor:
    """Update `hidden`, [queries, width], by attending to `context`, [keys, width]."""
    query = linear(hidden, layer.query).unflatten(1, (heads, -1))
    key = linear(context, layer.key).unflatten(1, (heads, -1))
    value = linear(context, layer.value).unflatten(1, (heads, -1))
    seen = attention(query, key, value, query.shape[2] ** -0.5, layer.attention_dropout * training)

    update = dropout(linear(seen.flatten(1), layer.merge), layer.merge_dropout * training)
    hidden = layer.attention_norm(hidden + update)
    update = linear(layer.activation(linear(hidden, layer.up)), layer.down)
    return layer.output_norm(hidden + dropout(update, layer.down_dropout * training))
