"""The packed forward pass of ModernBERT: rotary positions, and a window in most layers."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from snugfit.core.packed import Packed
from snugfit.models.backbones.layers import ALL, Layers
from snugfit.models.ops.attention import Attention
from snugfit.models.ops.grouped_attention import groups_of
from snugfit.models.ops.primitives import activate, dropout, embed, linear, round_rows, with_rows
from snugfit.models.ops.recompute import run_layer


def encode(base: Any, batch: Packed, training: bool, part: Layers = ALL) -> Tensor:
    """Return the final states of the tokens in `batch.reads`, as [outputs, width]."""
    config, embeddings, hidden = base.config, base.embeddings, part.hidden
    if hidden is None:
        hidden = embeddings.norm(embed(batch.tokens, embeddings.tok_embeddings))
        hidden = dropout(hidden, embeddings.drop.p * training)
    hidden = round_rows(hidden)

    windows = {"full_attention": None, "sliding_attention": config.local_attention // 2}
    kinds = dict.fromkeys(config.layer_types)
    positions = with_rows(batch.positions, len(hidden))[None]
    angles = {kind: base.rotary_emb(hidden, positions, kind) for kind in kinds}
    attentions = {kind: Attention(batch.layout, hidden, window=windows[kind]) for kind in kinds}

    def apply(layer: Any, kind: str, hidden: Tensor) -> Tensor:
        projected = linear(layer.attn_norm(hidden), layer.attn.Wqkv)
        query, key, value = projected.unflatten(1, (3, config.num_attention_heads, -1)).unbind(1)
        query, key = _rotate(query, *angles[kind]), _rotate(key, *angles[kind])
        attention, rate = attentions[kind], config.attention_dropout * training
        is_last = layer is base.layers[-1]  # whose other outputs nothing reads
        # The CUDA kernels place a window only around queries that are also the keys.
        reads_first = is_last and (windows[kind] is None or hidden.is_cpu)
        if reads_first:
            hidden, query = (round_rows(x.index_select(0, batch.reads)) for x in (hidden, query))
            attention = Attention(batch.read_layout, key, window=windows[kind])
        attended = attention(query, key, value, query.shape[2] ** -0.5, rate)
        if is_last and not reads_first:
            hidden, attended = (x.index_select(0, batch.reads) for x in (hidden, attended))
        hidden = hidden + dropout(linear(attended.flatten(1), layer.attn.Wo), rate)

        inner, gate = linear(layer.mlp_norm(hidden), layer.mlp.Wi).chunk(2, 1)
        inner = dropout(activate(layer.mlp.act, inner) * gate, layer.mlp.drop.p * training)
        return hidden + linear(inner, layer.mlp.Wo)

    layers = list(zip(base.layers, config.layer_types, strict=True))
    for layer, kind in layers[part.start : part.stop]:
        hidden = run_layer(apply, layer, kind, hidden)
    if part.stop is not None:
        return hidden[: len(batch.tokens)]
    return base.final_norm(hidden[: len(batch.reads)])


def encode_mean(base: Any, batch: Packed, training: bool, part: Layers = ALL) -> Tensor:
    """Return the mean of each sequence's final states, as [sequences, width]."""
    if part.stop is not None:
        return encode(base, batch, training, part)
    every, padding = torch.arange(len(batch.tokens), device=batch.tokens.device), batch.layout.keys
    states = encode(base, replace(batch, reads=every, read_layout=batch.layout), training, part)
    slots = states.index_select(0, padding.sources) * padding.real[:, None]
    sums = torch.cat([group.sum(1) for group in groups_of(slots, padding)])
    return sums / batch.offsets.diff()[:, None]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to x, [tokens, heads, head width]. cos and sin are [1, tokens, head width]."""
    first, second = x.chunk(2, -1)
    turned = torch.cat([-second, first], -1)
    return torch.addcmul(x * cos[0, :, None], turned, sin[0, :, None]).to(x.dtype)
