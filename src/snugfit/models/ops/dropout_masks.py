"""Dropout on a CPU, where a draw of 16 bits decides each element."""

import numpy as np
import torch
from torch import Tensor

_DRAWS = 1 << 16


def odds(rate: float) -> tuple[int, float]:
    """Return how many of the 65,536 draws drop an element, and the scale of those that are kept."""
    dropped = min(round(rate * _DRAWS), _DRAWS - 1)
    return dropped, _DRAWS / (_DRAWS - dropped)


def seed() -> int:
    """Draw a mask's seed from torch's generator, so that torch's seed decides the mask."""
    return int(torch.randint(1 << 62, ()))


def dropout_mask(rate: float, out: Tensor) -> Tensor:
    """Fill `out` with a dropout mask: 0 where dropped, and the scale where kept.

    torch draws one number per element, which costs 80 times a multiplication. Here each 64-bit
    draw decides four elements.
    """
    dropped, scale = odds(rate)
    bits = np.random.SFC64(seed()).random_raw(-(-out.numel() // 4))
    out.copy_(torch.from_numpy(bits.view(np.int16)[: out.numel()].reshape(out.shape)))
    return out.ge_(dropped - _DRAWS // 2).mul_(scale)
