"""The packed forward pass of T5, in its first form and the gated one of T5 1.1, mT5 and Flan."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from snugfit.core.packed import Packed, PackedPair
from snugfit.models.ops import sparse_relu
from snugfit.models.ops.attention import Attention, project
from snugfit.models.ops.primitives import dropout, embed, is_plain, linear, rms_norm, round_rows
from snugfit.models.ops.recompute import run_layer

MODEL_TYPES = ("t5", "mt5")
Memory = tuple[Tensor, Attention]  # the encoder's final states, and the cross-attention to them


def encode(model: Any, batch: Packed, rate: float = 0.0) -> Tensor:
    """Return the encoder's final states, as [tokens, width], and perhaps a few spare rows."""
    return _stack(model.encoder, batch, rate)


def decode(model: Any, batch: PackedPair, training: bool) -> Tensor:
    """Return the output layer's input for each of the decoder's tokens, as [tokens, width]."""
    rate = model.config.dropout_rate * training
    encoded = encode(model, batch.source, rate)
    memory = encoded, Attention(batch.cross_layout, encoded)
    states = _stack(model.decoder, batch.target, rate, memory)[: len(batch.target.tokens)]
    return states if (scale := output_scale(model.config)) == 1 else states * scale


def output_scale(config: Any) -> float:
    """Return the factor between the decoder's final states and the output layer's input."""
    is_tied_t5 = config.model_type == "t5" and config.tie_word_embeddings
    return config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", is_tied_t5) else 1.0


def _stack(stack: Any, batch: Packed, rate: float, source: Memory | None = None) -> Tensor:
    """Run the encoder or, given `source`, the decoder."""
    bias = partial(position_bias, stack)
    hidden = round_rows(dropout(embed(batch.tokens, stack.embed_tokens), rate))
    attention = Attention(batch.layout, hidden, bias, causal=source is not None)
    for block in stack.block:
        hidden = run_layer(_block, block, hidden, attention, source, rate)
    return dropout(norm(hidden, stack.final_layer_norm), rate)


def _block(
    block: Any, hidden: Tensor, attention: Attention, source: Memory | None, rate: float
) -> Tensor:
    own, *others, last = block.layer
    normed = norm(hidden, own.layer_norm)
    hidden = hidden + _attend(own.SelfAttention, normed, normed, attention, rate)
    if source is not None:
        normed = norm(hidden, others[0].layer_norm)
        hidden = hidden + _attend(others[0].EncDecAttention, normed, *source, rate)
    return hidden + feed_forward(last.DenseReluDense, norm(hidden, last.layer_norm), rate)


def norm(hidden: Tensor, layer: Any) -> Tensor:
    return rms_norm(hidden, layer.weight, layer.variance_epsilon)


def position_bias(stack: Any, distance: Tensor) -> Tensor:
    """Map key position minus query position, [...], to a stack's attention bias, [..., heads]."""
    layer = stack.block[0].layer[0].SelfAttention
    sizes = layer.relative_attention_num_buckets, layer.relative_attention_max_distance
    buckets = layer._relative_position_bucket(distance, not stack.is_decoder, *sizes)
    return layer.relative_attention_bias(buckets)


def _attend(
    layer: Any, hidden: Tensor, context: Tensor, attention: Attention, rate: float
) -> Tensor:
    query, key, value = project(hidden, context, (layer.q, layer.k, layer.v), layer.n_heads)
    return dropout(linear(attention(query, key, value, 1.0, rate).flatten(1), layer.o), rate)


def feed_forward(
    layer: Any, hidden: Tensor, rate: float, kept: dict[Any, Tensor] | None = None
) -> Tensor:
    """Apply a feed-forward layer. For `kept`, see `sparse_relu.feed_forward`."""
    if not hasattr(layer, "wi"):
        inner = layer.act(linear(hidden, layer.wi_0)) * linear(hidden, layer.wi_1)
    elif isinstance(layer.act, nn.ReLU) and is_plain(layer.wi):
        return dropout(sparse_relu.feed_forward(hidden, layer.wi, layer.wo, rate, kept), rate)
    else:
        inner = layer.act(linear(hidden, layer.wi))
    return dropout(linear(dropout(inner, rate), layer.wo), rate)
