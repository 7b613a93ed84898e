"""Initial weights with which a new language model learns from its first step.

From `transformers`' random weights, a model first bends all its layers to predict the frequent
tokens, and then stays at that loss until attention has found the neighbouring ones. These weights
start with both. Only values change, so the model is still a stock one.
"""

import math
from typing import Any

import torch
from torch import Tensor

from snugfit.models.backbones.families import FAMILIES, Encoder

_OFFSETS = -1, 1, -2, 2  # where the first heads of a layer look; any others stay random
_WAVES = 16  # in the position embeddings, each a cosine and a sine
_AMPLITUDE = 5  # of a wave, in standard deviations of the word embeddings
_PEAK_SCORE = 10  # the attention score at a head's offset
_T5_SHRINK = 0.3  # of the embeddings, and of the layers that add to them
# T5's tensors differ greatly in size, for which Adafactor makes up by scaling each one's steps.
# Its queries also stand in for the usual 1 / sqrt(head width).
_LR_SCALES = {
    "position_embeddings.weight": 0.1,  # so that the waves outlast the first, noisy steps
    "shared.weight": 10.0,
    "relative_attention_bias.weight": 10.0,
    "Attention.q.weight": 0.125,
}


@torch.no_grad()
def initialize(model: Any, token_counts: Tensor) -> None:
    """Rewrite a new stock model's weights. `token_counts` is [vocabulary], from a text's sample."""
    kind, frequencies = model.config.model_type, (token_counts + 1).log()
    with model.device:
        if kind == "t5":  # which has no output bias
            _initialize_t5(model)
            return
        model.get_output_embeddings().bias.copy_(frequencies - frequencies.mean())
        if kind in FAMILIES:  # ModernBERT's rotary positions leave nothing to set
            encoder = FAMILIES[kind].encoder(model.base_model)
            _initialize_bert(encoder, model.config.initializer_range)


def lr_scale(parameter_name: str) -> float:
    """Return the multiple of the learning rate that suits a parameter after `initialize`."""
    return next((x for end, x in _LR_SCALES.items() if parameter_name.endswith(end)), 1.0)


def _initialize_bert(encoder: Encoder, std: float) -> None:
    """Make the positions sinusoids, and each query a rotation of them by its head's offset.

    The upper half of the layers and the first token are left to attend anywhere. Otherwise [CLS]
    would see only the first few words, and a classifier on it would learn far less.
    """
    positions = encoder.embeddings.position_embeddings.weight.zero_()
    encoder.embeddings.token_type_embeddings.weight.zero_()
    width, used = positions.shape[1], 2 * _WAVES
    frequencies = (
        0.75 * math.pi * 10 ** torch.linspace(0, -1.7, _WAVES)
    )  # periods of 3 to 134 tokens
    angles = torch.arange(len(positions))[:, None] * frequencies
    positions[:, :used] = _AMPLITUDE * std * torch.cat([angles.cos(), angles.sin()], 1)
    positions[: getattr(encoder.embeddings, "padding_idx", -1) + 2] = 0  # RoBERTa counts from there

    head_width = width // encoder.heads
    normed = _AMPLITUDE / math.sqrt(1 + _AMPLITUDE**2 * _WAVES / width)  # after the layer norm
    gain = math.sqrt(_PEAK_SCORE * math.sqrt(head_width) / _WAVES) / normed
    for layer in encoder.layers[: len(encoder.layers) // 2]:
        for first, offset in zip(range(0, width, head_width), _OFFSETS, strict=False):
            cos, sin = (offset * frequencies).cos().diag(), (offset * frequencies).sin().diag()
            rotation = torch.cat([torch.cat([cos, -sin], 1), torch.cat([sin, cos], 1)])
            layer.query.weight[first : first + used, :used] += gain * rotation
            layer.key.weight[first : first + used, :used] += gain * torch.eye(used)
    # The stock 0.02 suits a width of about 1,000. In a narrow model it lets little through.
    for layer in encoder.layers:
        for linear in (layer.value, layer.out_proj):
            linear.weight *= 0.68 / math.sqrt(width) / std


def _initialize_t5(model: Any) -> None:
    """Bias self-attention to near tokens, and cross-attention to those like the query."""
    for name, parameter in model.named_parameters():
        if name.endswith(("shared.weight", ".o.weight", ".wo.weight")):
            parameter *= _T5_SHRINK
    _bias_towards(model.encoder, _OFFSETS)
    _bias_towards(model.decoder, (0, -1, -2, -3))
    for block in model.decoder.block:  # so that a sentinel finds its place in the input
        attention = block.layer[1].EncDecAttention
        attention.q.weight.copy_(0.2 * attention.k.weight)


def _bias_towards(stack: Any, offsets: tuple[int, ...]) -> None:
    """Have each head's attention fall with the cube of the distance from its offset."""
    attention = stack.block[0].layer[0].SelfAttention
    sizes = attention.relative_attention_num_buckets, attention.relative_attention_max_distance
    distances = torch.arange(-sizes[1], 1 if stack.is_decoder else sizes[1])
    buckets = attention._relative_position_bucket(distances, not stack.is_decoder, *sizes)
    for bias, offset in zip(attention.relative_attention_bias.weight.T, offsets, strict=False):
        scores = -3 * (distances - offset).abs().log1p()
        bias.scatter_reduce_(0, buckets, scores, "amax", include_self=False)
