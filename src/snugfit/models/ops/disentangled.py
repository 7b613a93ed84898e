"""DeBERTa's disentangled attention (He et al. 2021), over groups of similar length."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from snugfit.core.packed import Layout
from snugfit.models.ops.grouped_attention import Grouped, groups_of


def longest_in(layout: Layout) -> int:
    return max(width for _, width in layout.queries.shapes + layout.keys.shapes)


class Disentangled:
    """Attention that adds q . K[d] + k . Q[d] to the score of a key that lies d after its query.

    Each sequence's key positions must be 0, 1, 2, ...
    """

    def __init__(self, layout: Layout) -> None:
        self._grouped, queries = Grouped(layout, None), layout.queries
        self._positions: list[Tensor] | None = None
        # Consecutive queries find their products on diagonals, which needs no gather.
        if not (queries.consecutive and all(height for _, height in queries.shapes)):
            self._positions = groups_of(queries.positions * queries.real, queries)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, tables: list[Tensor], rate: float
    ) -> Tensor:
        """Attend as `Attention` does, with attention dropout at `rate`.

        Args:
            tables: Q and K, each [2 n - 1, heads, head width], for d from 1 - n to n - 1. No group
                is wider than n.
        """
        scale = (3 * query.shape[2]) ** -0.5
        biases = partial(self._biases, *(table * scale for table in tables))
        return self._grouped(query, key, value, scale, rate, biases)

    def _biases(
        self, position_queries: Tensor, position_keys: Tensor, q: list[Tensor], k: list[Tensor]
    ) -> Iterator[Tensor]:
        zero = len(position_keys) // 2
        for group, (query, key) in enumerate(zip(q, k, strict=True)):
            height, width = query.shape[2], key.shape[2]
            back = (height if self._positions is None else width) - 1  # the furthest that one looks
            used = slice(zero - back, zero + width)
            by_query = _products(query, position_keys[used])
            by_key = _products(key, position_queries[used].flip(0))
            if self._positions is None:
                yield _skewed(by_query, width) + _skewed(by_key, height).mT
                continue
            distance = torch.arange(width, device=key.device) - self._positions[group][..., None]
            distance = distance[:, None].expand(-1, key.shape[1], -1, -1)
            yield by_query.gather(3, back + distance) + by_key.mT.gather(2, back - distance)


def _products(x: Tensor, table: Tensor) -> Tensor:
    """Multiply [sequences, heads, length, width] by each row of [rows, heads, width]."""
    with torch.autocast("cpu", enabled=False):  # see `_SlotMap.pad`
        products = x.transpose(0, 1).flatten(1, 2) @ table.to(x.dtype).permute(1, 2, 0)
    return products.unflatten(1, (len(x), -1)).transpose(0, 1)


def _skewed(x: Tensor, columns: int) -> Tensor:
    """View x, [..., rows, rows + columns - 1], so that [i, j] is its [i, j - i + rows - 1]."""
    *outer, row, _ = x.stride()
    return x.as_strided((*x.shape[:-1], columns), (*outer, row - 1, 1), x.shape[-2] - 1)
