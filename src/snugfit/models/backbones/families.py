"""A common view of the BERT family's layers and heads, which each member names differently.

Every module here belongs to the `transformers` model, which is what gets saved.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from snugfit.models.ops.primitives import dropout, linear

Activation = Callable[[Tensor], Tensor]

_PROJECTIONS = ("query", "key", "value"), ("q", "k", "v"), ("query_proj", "key_proj", "value_proj")


@dataclass(frozen=True)
class Layer:
    """A post-norm transformer layer. The floats are dropout rates."""

    query: nn.Linear
    key: nn.Linear
    value: nn.Linear
    attention_dropout: float
    out_proj: nn.Linear
    out_dropout: float
    attention_norm: nn.LayerNorm
    up: nn.Linear
    activation: Activation
    down: nn.Linear
    down_dropout: float
    output_norm: nn.LayerNorm


@dataclass(frozen=True)
class Encoder:
    """The modules between token ids and final states.

    Attributes:
        embeddings: Has word_embeddings, position_embeddings, LayerNorm, dropout and maybe
            token_type_embeddings. With a padding_idx, positions count from just after it.
        projection: From the embeddings' width to the layers', where the two differ.
        bias: See `Attention`.
    """

    embeddings: Any
    layers: list[Layer]
    heads: int
    projection: nn.Linear | None = None
    bias: Callable[[Tensor], Tensor] | None = None


@dataclass(frozen=True)
class Head:
    """The classification head on a sequence's first state, in the order that it runs."""

    input_dropout: float
    dense: nn.Linear
    activation: Activation
    dropout: float
    output: nn.Linear


def activation_named(name: str) -> Activation:
    from transformers.activations import ACT2FN

    return ACT2FN[name]


def _bert_layer(layer: Any, attention: Any, out_proj: nn.Linear, after: Any) -> Layer:
    """View a BERT, MPNet or DeBERTa layer. Only the names of the attention's parts differ."""
    names = next(names for names in _PROJECTIONS if hasattr(attention, names[0]))
    query, key, value = (getattr(attention, name) for name in names)
    return Layer(
        query=query,
        key=key,
        value=value,
        attention_dropout=attention.dropout.p,
        out_proj=out_proj,
        out_dropout=after.dropout.p,
        attention_norm=after.LayerNorm,
        up=layer.intermediate.dense,
        activation=layer.intermediate.intermediate_act_fn,
        down=layer.output.dense,
        down_dropout=layer.output.dropout.p,
        output_norm=layer.output.LayerNorm,
    )


def _bert(base: Any) -> Encoder:
    layers = [
        _bert_layer(x, x.attention.self, x.attention.output.dense, x.attention.output)
        for x in base.encoder.layer
    ]
    projection = getattr(base, "embeddings_project", None)  # ELECTRA
    return Encoder(base.embeddings, layers, base.config.num_attention_heads, projection)


def _mpnet(base: Any) -> Encoder:
    encoder = base.encoder
    layers = [
        _bert_layer(x, x.attention.attn, x.attention.attn.o, x.attention) for x in encoder.layer
    ]

    def bias(distance: Tensor) -> Tensor:
        return encoder.relative_attention_bias(encoder.relative_position_bucket(distance))

    return Encoder(base.embeddings, layers, base.config.num_attention_heads, bias=bias)


def _distilbert(base: Any) -> Encoder:
    layers = [
        Layer(
            query=x.attention.q_lin,
            key=x.attention.k_lin,
            value=x.attention.v_lin,
            attention_dropout=x.attention.dropout.p,
            out_proj=x.attention.out_lin,
            out_dropout=0.0,
            attention_norm=x.sa_layer_norm,
            up=x.ffn.lin1,
            activation=x.ffn.activation,
            down=x.ffn.lin2,
            down_dropout=x.ffn.dropout.p,
            output_norm=x.output_layer_norm,
        )
        for x in base.transformer.layer
    ]
    return Encoder(base.embeddings, layers, base.config.n_heads)


def _albert(base: Any) -> Encoder:
    config, groups = base.config, base.encoder.albert_layer_groups
    uses = config.num_hidden_layers / config.num_hidden_groups
    layers = [
        Layer(
            query=x.attention.query,
            key=x.attention.key,
            value=x.attention.value,
            attention_dropout=x.attention.attention_dropout.p,
            out_proj=x.attention.dense,
            out_dropout=x.attention.output_dropout.p,
            attention_norm=x.attention.LayerNorm,
            up=x.ffn,
            activation=x.activation,
            down=x.ffn_output,
            down_dropout=0.0,
            output_norm=x.full_layer_layer_norm,
        )
        for depth in range(config.num_hidden_layers)
        for x in groups[int(depth / uses)].albert_layers
    ]
    projection = base.encoder.embedding_hidden_mapping_in
    return Encoder(base.embeddings, layers, config.num_attention_heads, projection)


def _pooler_head(model: Any) -> Head:
    pooler = model.base_model.pooler
    dense = getattr(pooler, "dense", pooler)  # ALBERT's is a bare Linear
    return Head(0.0, dense, torch.tanh, model.dropout.p, model.classifier)


def _distilbert_head(model: Any) -> Head:
    return Head(0.0, model.pre_classifier, torch.relu, model.dropout.p, model.classifier)


def _deberta_head(model: Any) -> Head:
    pooler, activation = model.pooler, activation_named(model.config.pooler_hidden_act)
    return Head(pooler.dropout.p, pooler.dense, activation, model.dropout.p, model.classifier)


def _two_layer_head(model: Any, activation: Activation = torch.tanh) -> Head:
    head = model.classifier
    return Head(head.dropout.p, head.dense, activation, head.dropout.p, head.out_proj)


def apply_head(head: Head, states: Tensor, training: bool) -> Tensor:
    hidden = head.activation(head.dense(dropout(states, head.input_dropout * training)))
    return head.output(dropout(hidden, head.dropout * training))


def _token_head(dense: nn.Linear, activation: Activation, norm: nn.LayerNorm) -> Activation:
    return lambda states: norm(activation(linear(states, dense)))


def _bert_tokens(model: Any) -> Activation:
    head = model.cls.predictions.transform
    return _token_head(head.dense, head.transform_act_fn, head.LayerNorm)


def _roberta_tokens(model: Any) -> Activation:
    return _token_head(model.lm_head.dense, gelu, model.lm_head.layer_norm)


def _albert_tokens(model: Any) -> Activation:
    head = model.predictions
    return _token_head(head.dense, head.activation, head.LayerNorm)


def _distilbert_tokens(model: Any) -> Activation:
    return _token_head(model.vocab_transform, model.activation, model.vocab_layer_norm)


def _electra_tokens(model: Any) -> Activation:
    head = model.generator_predictions
    return _token_head(head.dense, gelu, head.LayerNorm)


class Family(NamedTuple):
    encoder: Callable[[Any], Encoder]  # of the base model
    head: Callable[[Any], Head]  # of a sequence classifier
    token_head: Callable[[Any], Activation]  # of a masked LM, up to its output layer


_ROBERTA = Family(_bert, _two_layer_head, _roberta_tokens)
# By config.model_type.
FAMILIES = {
    "albert": Family(_albert, _pooler_head, _albert_tokens),
    "bert": Family(_bert, _pooler_head, _bert_tokens),
    "camembert": _ROBERTA,
    "deberta-v2": Family(_bert, _deberta_head, _bert_tokens),  # its attention is in deberta.py
    "distilbert": Family(_distilbert, _distilbert_head, _distilbert_tokens),
    "electra": Family(_bert, partial(_two_layer_head, activation=gelu), _electra_tokens),
    "mpnet": Family(_mpnet, _two_layer_head, _roberta_tokens),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
}
# The families whose stock pre-training model has a head for next sentence or sentence order.
PAIR_HEADS: dict[str, Callable[[Any], Head]] = {
    "albert": lambda m: Head(
        0.0, m.albert.pooler, torch.tanh, m.sop_classifier.dropout.p, m.sop_classifier.classifier
    ),
    "bert": lambda m: Head(0.0, m.bert.pooler.dense, torch.tanh, 0.0, m.cls.seq_relationship),
}
