"""The matrix arithmetic that a training step cannot do without, and the rate that a device has."""

import time
from typing import Any

import numpy as np
import torch

from snugfit.core.packed import Packed, PackedPair

_PASSES = 3  # the backward pass is two products for each of the forward pass


def of_step(config: Any, batch: Packed | PackedPair, predicts_tokens: bool) -> float:
    """For BERT and T5. Padding, and outputs that no loss reads, count for nothing."""
    if isinstance(batch, PackedPair):
        return 2 * _PASSES * _t5(config, batch)
    width, reads = config.hidden_size, len(batch.reads)
    head = reads * width * (width + config.vocab_size) * predicts_tokens
    return 2 * _PASSES * (_bert(config, batch) + head)


def _bert(config: Any, batch: Packed) -> float:
    width, lengths = config.hidden_size, np.array(batch.lengths, float)
    reads = np.diff(batch.read_layout.queries.offsets)

    def layer(queries: np.ndarray, projected: np.ndarray) -> float:
        linear = queries.sum() * (width + config.intermediate_size) + projected.sum() * width
        return 2 * width * (linear + queries @ lengths)

    # With one query in a row, the key and value layers can be applied to that instead.
    last = layer(reads, reads if reads.max() == 1 else lengths)
    return (config.num_hidden_layers - 1) * layer(lengths, lengths) + last


def _t5(config: Any, batch: PackedPair) -> float:
    source, target = (np.array(side.lengths, float) for side in (batch.source, batch.target))
    width, inner = config.d_model, config.num_heads * config.d_kv

    def layer(lengths: np.ndarray, scores: float) -> float:
        return 2 * lengths.sum() * width * (2 * inner + config.d_ff) + 2 * inner * scores

    across = 2 * inner * (width * (source.sum() + target.sum()) + source @ target)
    decoder = config.num_decoder_layers * (layer(target, target @ (target + 1) / 2) + across)
    head = target.sum() * width * config.vocab_size
    return config.num_layers * layer(source, source @ source) + decoder + head


def rate_of_product(device: torch.device, dtype: torch.dtype, size: int, repeats: int) -> float:
    """FLOPs a second in a square product, by the faster of torch's kernel and snugfit's."""
    from snugfit.models.ops.primitives import product

    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    seconds = []
    for multiply in (torch.mm, product):
        multiply(a, b, out=out)
        started = now(device)
        for _ in range(repeats):
            multiply(a, b, out=out)
        seconds.append(now(device) - started)
    return 2 * size**3 * repeats / min(seconds)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
