"""The packed forward pass of DeBERTa-v2 and v3: BERT's layers, with disentangled attention."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.core.packed import Packed
from snugfit.models.backbones.bert import apply_layer
from snugfit.models.backbones.families import Encoder, Layer, activation_named
from snugfit.models.backbones.layers import ALL, Layers
from snugfit.models.ops.attention import project
from snugfit.models.ops.disentangled import Disentangled, longest_in
from snugfit.models.ops.primitives import (
    as_residual,
    dropout,
    embed,
    linears,
    round_rows,
    with_rows,
)
from snugfit.models.ops.recompute import run_layer

MODEL_TYPE = "deberta-v2"  # v3's too


def is_covered(config: Any) -> bool:
    """Return whether a config has the attention and the layers of Microsoft's published models."""
    has_convolution = getattr(config, "conv_kernel_size", 0) > 0
    return (
        config.relative_attention
        and getattr(config, "share_att_key", False)
        and {"c2p", "p2c"} <= set(config.pos_att_type or ())
        and not (config.position_biased_input or config.type_vocab_size)
        and getattr(config, "embedding_size", config.hidden_size) == config.hidden_size
        and getattr(config, "conv_groups", 1) == 1
        and config.num_hidden_layers > has_convolution
    )


def encode(
    base: Any, encoder: Encoder, batch: Packed, training: bool, part: Layers = ALL
) -> Tensor:
    """Return the final states of the tokens in `batch.reads`, as [outputs, width]."""
    embeddings, inputs = encoder.embeddings, part.hidden
    if inputs is None:
        inputs = embeddings.LayerNorm(embed(batch.tokens, embeddings.word_embeddings))
        inputs = dropout(inputs, embeddings.dropout.p * training)
    inputs = round_rows(inputs)
    longest = max(longest_in(batch.layout), longest_in(batch.read_layout))
    relative, rows = _relative_embeddings(base, longest)
    relative_rate = base.encoder.layer[0].attention.self.pos_dropout.p * training

    def attend(
        attention: Disentangled, layer: Layer, hidden: Tensor, context: Tensor, training: bool
    ) -> Tensor:
        q, k, v = project(hidden, context, (layer.query, layer.key, layer.value), encoder.heads)
        projected = linears(dropout(relative, relative_rate), layer.query, layer.key)
        tables = [x.index_select(0, rows).unflatten(1, (encoder.heads, -1)) for x in projected]
        return attention(q, k, v, tables, layer.attention_dropout * training)

    *layers, last = encoder.layers
    hidden, attend_all = as_residual(inputs), partial(attend, Disentangled(batch.layout))
    for depth, layer in enumerate(layers[part.start : part.stop], part.start):
        hidden = run_layer(apply_layer, attend_all, layer, hidden, hidden, training)
        if depth == 0 and base.encoder.conv is not None:
            hidden = _add_convolution(base.encoder.conv, hidden, inputs, batch, training)
    if part.stop is not None:
        return hidden[: len(batch.tokens)]
    # Nothing reads the last layer's other outputs, so there they are only keys and values.
    read = round_rows(hidden.index_select(0, batch.reads))
    attend_reads = partial(attend, Disentangled(batch.read_layout))
    states = apply_layer(attend_reads, last, read, hidden, training)
    return states[: len(batch.reads)] if states.is_cpu else states.to(last.up.weight.dtype)


def relative_rows(base: Any, length: int, device: torch.device) -> tuple[list[int], Tensor]:
    """Return the relative embedding's row for each key position minus query position.

    They are [2 length - 1], from 1 - length on, and never rise: as a list, and on the device.
    """
    stack = base.encoder
    span = stack.rel_embeddings.num_embeddings // 2
    return _rows(span, stack.position_buckets > 0, stack.max_relative_positions, length, device)


@cache  # so that only a first pass waits for the copy, and CUDA graphs find it where it was
def _rows(
    span: int, has_buckets: bool, furthest: int, length: int, device: torch.device
) -> tuple[list[int], Tensor]:
    from transformers.models.deberta_v2.modeling_deberta_v2 import make_log_bucket_position

    offsets = torch.arange(length - 1, -length, -1)
    buckets = make_log_bucket_position(offsets, span, furthest).long() if has_buckets else offsets
    rows = (buckets + span).clamp(0, 2 * span - 1)
    return rows.tolist(), rows.to(device)


def _relative_embeddings(base: Any, longest: int) -> tuple[Tensor, Tensor]:
    """Return the embeddings that sequences up to `longest` use, and `relative_rows` into those."""
    table, length = base.encoder.get_rel_embedding(), base.config.max_position_embeddings
    length = max(length, longest)
    on_host, rows = relative_rows(base, length, table.device)
    used = slice(length - longest, length + longest - 1)
    last, first = on_host[used.start], on_host[used.stop - 1]
    return round_rows(table[first : last + 1]), rows[used] - first


def _add_convolution(
    layer: Any, hidden: Tensor, embedded: Tensor, batch: Packed, training: bool
) -> Tensor:
    """Add a convolution of the embeddings, in which no window reaches another sequence."""
    positions, (reach,) = with_rows(batch.positions, len(hidden)), layer.conv.padding
    windows = [
        embedded.roll(-step, 0) * (positions.roll(-step) == positions + step)[:, None]
        for step in range(-reach, reach + 1)
    ]
    weight, bias = layer.conv.weight.flatten(1), layer.conv.bias
    update = functional.linear(torch.stack(windows, 2).flatten(1), weight, bias)
    update = activation_named(layer.conv_act)(dropout(update, layer.dropout.p * training))
    return as_residual(layer.LayerNorm(hidden + update))
