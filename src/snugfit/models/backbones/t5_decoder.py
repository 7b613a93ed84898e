"""T5's decoder, one token at a time, over cached keys and values."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from snugfit.core.examples import Indices, Ragged
from snugfit.core.nests import map_leaves
from snugfit.core.packed import Packed, pack
from snugfit.models.backbones import t5
from snugfit.models.generation.cache import Cache, Shape
from snugfit.models.generation.processors import Mask
from snugfit.models.generation.search import Step
from snugfit.models.ops.primitives import embed, linear, linears, round_rows, with_rows

_ENCODED_TOKENS = 2048  # at once, on a CPU


class T5Decoder:
    """The `Decoder` of a stock T5 model, for a batch of sources. Gradients must be off."""

    def __init__(self, model: Any, batch: Packed) -> None:
        self._model, self._kept, device = model, dict[Any, Tensor](), batch.tokens.device
        half = torch.is_autocast_enabled(device.type)
        dtype = torch.get_autocast_dtype(device.type) if half else model.dtype
        self._put = lambda array: torch.as_tensor(array, device=device)
        self.cache = Cache(
            np.array(batch.lengths),
            cache_shape(model.config),
            lambda shape: torch.zeros(shape, dtype=dtype, device=device),
            self._put,
        )
        for first, part in _parts(batch):
            encoded, count = t5.encode(model, part), len(part.tokens)
            rows = self._put(first + np.repeat(np.arange(len(part.lengths)), part.lengths))
            for block, cached in zip(model.decoder.block, self.cache.source, strict=True):
                layer = block.layer[1].EncDecAttention
                for x, slots in zip(linears(encoded, layer.k, layer.v), cached, strict=True):
                    slots[rows, :, part.positions] = x[:count].unflatten(1, (layer.n_heads, -1))

    def step(self, tokens: Indices, mask: Mask, named: Indices, k: int, normalise: bool) -> Step:
        states = self._states(tokens, mask)
        logits = linear(states, self._model.lm_head)[: tokens.size].float()
        scores = (logits.log_softmax(1) if normalise else logits).unflatten(0, tokens.shape)
        places = self._put(named)
        of_named = scores.gather(2, places)
        scores.scatter_(2, places, -torch.inf)
        top = scores.max(2, keepdim=True) if k == 1 else scores.topk(min(k, scores.shape[2]))
        return Step(*(x.cpu().numpy() for x in (top.indices, top.values, of_named)))

    def _states(self, tokens: Indices, mask: Mask) -> Tensor:
        """Return the output layer's input for each beam, and perhaps a few spare rows."""
        stack, cache, (rows, beams) = self._model.decoder, self.cache, tokens.shape
        new = cache.extend(beams)
        distances = self._put(np.arange(new.stop) // beams - new.start // beams)
        bias = t5.position_bias(stack, distances).t().contiguous()[:, None]
        bias = torch.where(self._put(mask)[:, None], bias, -torch.inf)
        hidden = round_rows(embed(self._put(tokens.ravel()), stack.embed_tokens))

        def by_head(x: Tensor) -> Tensor:
            return x[: tokens.size].view(rows, beams, bias.shape[1], -1).transpose(1, 2)

        def attend(layer: Any, query: Tensor, cached: Tensor, mask: Tensor) -> Tensor:
            inputs = by_head(query), cached[0], cached[1], mask
            out = functional.scaled_dot_product_attention(*inputs, scale=1.0)
            joined = out.transpose(1, 2).reshape(tokens.size, -1)
            return linear(with_rows(joined, len(query)), layer.o)

        for block, target, source in zip(stack.block, cache.target, cache.source, strict=True):
            own, cross, last = block.layer
            layer = own.SelfAttention
            query, key, value = linears(t5.norm(hidden, own.layer_norm), layer.q, layer.k, layer.v)
            target[0, :, :, new], target[1, :, :, new] = by_head(key), by_head(value)
            hidden = hidden + attend(layer, query, target[..., : new.stop, :], bias)
            query = linear(t5.norm(hidden, cross.layer_norm), cross.EncDecAttention.q)
            hidden = hidden + attend(cross.EncDecAttention, query, source, cache.source_mask)
            normed = t5.norm(hidden, last.layer_norm)
            hidden = hidden + t5.feed_forward(last.DenseReluDense, normed, 0.0, self._kept)
        return t5.norm(hidden, stack.final_layer_norm) * t5.output_scale(self._model.config)


def cache_shape(config: Any) -> Shape:
    return Shape(config.num_decoder_layers, config.num_heads, config.d_kv)


def _parts(batch: Packed) -> Iterator[tuple[int, Packed]]:
    """Cut a batch into the parts that are encoded at once. Yield each with its first row."""
    if not batch.tokens.is_cpu:
        yield 0, batch
        return
    tokens = Ragged(batch.tokens.numpy(), batch.offsets.numpy())
    cuts = np.flatnonzero(np.diff(tokens.offsets[:-1] // _ENCODED_TOKENS)) + 1
    for rows in np.split(np.arange(len(tokens)), cuts):
        yield int(rows[0]), map_leaves(pack(tokens.take(rows)), np.ndarray, torch.from_numpy)
