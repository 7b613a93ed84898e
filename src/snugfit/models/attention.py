"""Attention over packed sequences: the one place where padding exists."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.core.packed import Layout, Padding
from snugfit.models.ops import dropout, with_rows


class Attention:
    """Who sees whom. Built once for a forward pass, then called by each layer.

    Cross-attention is a layout whose queries and keys come from different sequences.

    Args:
        layout: See `snugfit.core.packed`.
        bias: From key position minus query position, [...], to what is added to the scores,
            [..., heads].
        window: A query sees only keys at most this far away.
        causal: A query sees no key after it.
    """

    def __init__(
        self,
        layout: Layout,
        bias: Callable[[Tensor], Tensor] | None = None,
        window: int | None = None,
        causal: bool = False,
    ) -> None:
        self._layout = layout
        self._maps: dict[int, tuple[_SlotMap, _SlotMap]] = {}  # by the number of heads
        self._masks = []  # for each group, [sequences, heads or 1, queries or 1, keys]
        for real, queries, keys in zip(
            groups_of(layout.keys.real, layout.keys),
            groups_of(layout.queries.positions, layout.queries),
            groups_of(layout.keys.positions, layout.keys),
            strict=True,
        ):
            visible = real[:, None, :]
            mask = torch.zeros((), device=real.device)
            if bias is not None or window is not None or causal:
                distance = keys[:, None, :] - queries[:, :, None]
                if window is not None:
                    visible = visible & (distance.abs() <= window)
                if causal:
                    visible = visible & (distance <= 0)
                if bias is not None:
                    mask = bias(distance).permute(0, 3, 1, 2)
            # Finite even in half precision, so a padding query that sees nothing gives no NaN.
            self._masks.append(torch.where(visible[:, None], mask, -3e4))

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout_rate: float = 0.0
    ) -> Tensor:
        """Attend. Spare rows after the last token are ignored, and give zeros.

        Args:
            query: [queries, heads, head width].
            key, value: [keys, heads, head width].

        Returns:
            [queries, heads, head width].
        """
        heads = query.shape[1]
        if heads not in self._maps:
            queries, keys = self._layout.queries, self._layout.keys
            self._maps[heads] = _SlotMap(queries, heads), _SlotMap(keys, heads)
        query_map, key_map = self._maps[heads]
        padded = query_map.pad(query), key_map.pad(key), key_map.pad(value)
        outputs = [
            _attend(q, k, v, mask.to(q.dtype), scale, dropout_rate)
            for q, k, v, mask in zip(*padded, self._masks, strict=True)
        ]
        return query_map.unpad(outputs, len(query)).to(query.dtype)


def groups_of(slots: Tensor, padding: Padding) -> list[Tensor]:
    """Cut [slots, ...] into one [sequences, width, ...] for each group."""
    parts = slots.split([sequences * width for sequences, width in padding.shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, padding.shapes, strict=True)]


class _SlotMap:
    """Moves [tokens, heads, width] to and from [sequences, heads, length, width] for each group.

    One gather both pads and transposes, so that the products read contiguous memory.
    """

    def __init__(self, padding: Padding, heads: int) -> None:
        self._heads = heads
        self._shapes = [(sequences, heads, length) for sequences, length in padding.shapes]
        head = torch.arange(heads, device=padding.sources.device)[:, None]
        tokens, real = groups_of(padding.sources, padding), groups_of(padding.real, padding)
        self._sources = torch.cat([(x[:, None] * heads + head).flatten() for x in tokens])
        self._real = torch.cat([x[:, None].expand(-1, heads, -1).flatten() for x in real])
        # The inverse. Padding is sent to one extra place, which is then dropped.
        size = len(padding.slots) * heads
        places = torch.arange(len(self._sources), device=head.device)
        targets = torch.where(self._real, self._sources, size)
        self._slots = places.new_empty(size + 1).scatter_(0, targets, places)[:size]

    def pad(self, x: Tensor) -> list[Tensor]:
        if x.device.type == "cpu" and x.dtype == torch.bfloat16:
            x = x.float()  # products this small are slower in bf16, which compiles each new shape
        slots = _Gather.apply(x.flatten(0, 1), self._sources, self._slots, None)
        parts = slots.split([math.prod(shape) for shape in self._shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def unpad(self, groups: list[Tensor], rows: int) -> Tensor:
        slots = torch.cat([group.flatten(0, 2) for group in groups])
        tokens = _Gather.apply(slots, self._slots, self._sources, self._real)
        return with_rows(tokens.unflatten(0, (-1, self._heads)), rows)


class _Gather(torch.autograd.Function):
    """`x[index]`, whose gradient is a gather too, since padding neither gets nor gives any."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, real: Tensor | None) -> Tensor:
        ctx.save_for_backward(inverse, real)
        ctx.rows = len(x)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        inverse, real = ctx.saved_tensors
        grad = grad.index_select(0, inverse)
        if real is not None:
            grad *= real[:, None].to(grad.dtype)
        return with_rows(grad, ctx.rows), None, None, None


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, rate: float) -> Tensor:
    """One group, as [sequences, heads, length, head width]."""
    if q.device.type != "cpu":
        return functional.scaled_dot_product_attention(q, k, v, mask, rate, scale=scale)
    with torch.autocast("cpu", enabled=False):
        if rate == 0:
            return functional.scaled_dot_product_attention(q, k, v, mask, scale=scale)
        # The fused CPU kernel has no dropout, and its fallback uses torch's slow one.
        weights = torch.add(mask, q @ k.transpose(2, 3), alpha=scale).softmax(-1)
        return dropout(weights, rate) @ v
