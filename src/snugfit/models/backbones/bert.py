"""The packed forward pass of the BERT family."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.core.packed import Packed
from snugfit.models.backbones.families import Encoder, Layer
from snugfit.models.backbones.layers import ALL, Layers
from snugfit.models.ops.attention import Attention, project
from snugfit.models.ops.primitives import (
    activate,
    add_and_norm,
    as_residual,
    dropout,
    embed,
    is_plain,
    linear,
    round_rows,
)
from snugfit.models.ops.recompute import run_layer

_SHORT_TEXT = 32  # tokens: alone, fewer are projected sooner than `_attend_few` copies its weights


def encode(encoder: Encoder, batch: Packed, training: bool, part: Layers = ALL) -> Tensor:
    """Return the final states of the tokens in `batch.reads`, as [outputs, width]."""
    if part.hidden is None:
        hidden = _embed(encoder.embeddings, batch)
        hidden = round_rows(dropout(hidden, encoder.embeddings.dropout.p * training))
        if encoder.projection is not None:
            hidden = linear(hidden, encoder.projection)
    else:
        hidden = round_rows(part.hidden)

    (*layers, last), heads = encoder.layers, encoder.heads
    hidden = as_residual(hidden)
    attend = partial(_attend, Attention(batch.layout, hidden, encoder.bias), heads)
    for layer in layers[part.start : part.stop]:
        hidden = run_layer(apply_layer, attend, layer, hidden, hidden, training)
    if part.stop is not None:
        return hidden[: len(batch.tokens)]
    # Nothing reads the last layer's other outputs, so there they are only keys and values.
    attention = Attention(batch.read_layout, hidden, encoder.bias)
    read = round_rows(hidden.index_select(0, batch.reads))
    few = hidden.is_cpu and len(batch.reads) <= len(batch.lengths) and is_plain(last.key)
    is_short = not training and len(batch.lengths) == 1 and len(hidden) < _SHORT_TEXT
    attend = partial(_attend_few if few and not is_short else _attend, attention, heads)
    # The last layer's backward pass comes at once, so checkpointing it would save no memory.
    states = apply_layer(attend, last, read, hidden, training)
    return states[: len(batch.reads)] if states.is_cpu else states.to(last.up.weight.dtype)


def _embed(embeddings: Any, batch: Packed) -> Tensor:
    hidden = embed(batch.tokens, embeddings.word_embeddings)
    if hasattr(embeddings, "token_type_embeddings"):
        table = embeddings.token_type_embeddings
        hidden = hidden + (table.weight[0] if batch.segments is None else table(batch.segments))
    positions = batch.positions
    if hasattr(embeddings, "padding_idx"):
        positions = _positions_after_padding(batch, embeddings.padding_idx)
    return embeddings.LayerNorm(hidden + embeddings.position_embeddings(positions))


def _positions_after_padding(batch: Packed, pad: int) -> Tensor:
    """Compute RoBERTa's position ids, which skip a "<pad>" that the text itself holds."""
    counted = (batch.tokens != pad).long()
    so_far = counted.cumsum(0)
    starts = torch.arange(len(counted), device=counted.device) - batch.positions
    return (so_far - (so_far - counted)[starts]) * counted + pad


def _attend(
    attention: Attention, heads: int, layer: Layer, hidden: Tensor, context: Tensor, training: bool
) -> Tensor:
    """Attend from `hidden`, [queries, width], to `context`, [keys, width]."""
    query, key, value = project(hidden, context, (layer.query, layer.key, layer.value), heads)
    rate = layer.attention_dropout if training else 0.0
    return attention(query, key, value, query.shape[2] ** -0.5, rate)


def _attend_few(
    attention: Attention, heads: int, layer: Layer, hidden: Tensor, context: Tensor, training: bool
) -> Tensor:
    """Attend like `_attend`, applying the key and value layers to the few queries, not all tokens.

    q . (K x) is (K' q) . x, and a weighted sum of V x is V times the weighted sum of x. A column
    of ones carries the biases.
    """
    keys, values = (
        torch.cat([part.weight, part.bias[:, None]], 1).unflatten(0, (heads, -1))
        for part in (layer.key, layer.value)
    )
    query = linear(hidden, layer.query).unflatten(1, (heads, -1))
    tokens = functional.pad(context, (0, 1), value=1.0)[:, None]
    probes = (query.transpose(0, 1) @ keys).transpose(0, 1)
    rate = layer.attention_dropout * training
    means = attention(probes, tokens, tokens, query.shape[2] ** -0.5, rate)
    return (means.transpose(0, 1) @ values.mT).transpose(0, 1)


def apply_layer(
    attend: Callable[..., Tensor], layer: Layer, hidden: Tensor, context: Tensor, training: bool
) -> Tensor:
    """Run a post-norm layer, whose queries are `hidden` and whose keys are `context`."""
    out_rate, down_rate = (layer.out_dropout, layer.down_dropout) if training else (0.0, 0.0)
    attended = attend(layer, hidden, context, training)
    update = linear(attended.flatten(1), layer.out_proj)
    hidden = add_and_norm(hidden, update, out_rate, layer.attention_norm)
    update = linear(activate(layer.activation, linear(hidden, layer.up)), layer.down)
    return add_and_norm(hidden, update, down_rate, layer.output_norm)
