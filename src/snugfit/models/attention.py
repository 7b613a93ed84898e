"""Attention over packed sequences: the one place where padding exists."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.core.packed import Layout, Padding
from snugfit.models.ops import dropout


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
        """Attend.

        Args:
            query: [queries, heads, head width].
            key, value: [keys, heads, head width].

        Returns:
            [queries, heads, head width].
        """
        queries, keys = self._layout.queries, self._layout.keys
        padded = _pad(query, queries), _pad(key, keys), _pad(value, keys)
        outputs = [
            _attend(q, k, v, mask.to(q.dtype), scale, dropout_rate).transpose(1, 2).flatten(0, 1)
            for q, k, v, mask in zip(*padded, self._masks, strict=True)
        ]
        return torch.cat(outputs).index_select(0, queries.slots).to(query.dtype)


def groups_of(slots: Tensor, padding: Padding) -> list[Tensor]:
    """Cut [slots, ...] into one [sequences, width, ...] for each group."""
    parts = slots.split([sequences * width for sequences, width in padding.shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, padding.shapes, strict=True)]


def _pad(x: Tensor, padding: Padding) -> list[Tensor]:
    if x.device.type == "cpu" and x.dtype == torch.bfloat16:
        x = x.float()  # products this small are slower in bf16, which compiles each new shape
    groups = groups_of(x.index_select(0, padding.sources), padding)
    return [group.transpose(1, 2) for group in groups]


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
