"""Attention on any device, by groups of similar length: the one place where padding exists."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from snugfit.core.packed import Layout, Padding
from snugfit.models.ops.attention_kernels import Groups, attend, split_groups
from snugfit.models.ops.primitives import with_rows

UNSEEN = -3e4  # finite even in half precision, so a padding query that sees nothing gives no NaN


class Grouped:
    """Padded attention over length groups, called as `Attention` is.

    Args:
        added: From key position minus query position, [...], to what is added to the scores,
            [..., heads or 1].
    """

    def __init__(self, layout: Layout, added: Callable[[Tensor], Tensor] | None) -> None:
        self._layout = layout
        self._maps: dict[tuple[str, int], _SlotMap] = {}
        self._masks: list[Tensor | None] = []
        alike = layout.queries.consecutive and layout.keys.consecutive
        for padded, real, queries, keys in zip(
            layout.keys.padded,
            groups_of(layout.keys.real, layout.keys),
            groups_of(layout.queries.positions, layout.queries),
            groups_of(layout.keys.positions, layout.keys),
            strict=True,
        ):
            mask = None
            if added is not None:
                if alike:  # one table of distances serves every sequence
                    queries, keys = (_numbered(x) for x in (queries, keys))
                distance = keys[:, None, :] - queries[:, :, None]
                mask = added(distance).permute(0, 3, 1, 2).contiguous()
            if padded:
                mask = torch.where(real[:, None, None, :], 0.0 if mask is None else mask, UNSEEN)
            self._masks.append(mask)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        dropout_rate: float,
        biases: Callable[[list[Tensor], list[Tensor]], Iterable[Tensor]] | None = None,
    ) -> Tensor:
        """Attend.

        Args:
            biases: From the groups' queries and keys, [sequences, heads, length, head width], to
                what else is added to each group's scores.
        """
        queries = self._map("queries", query.shape[1])
        keys = self._map("keys", key.shape[1])
        padded_keys = keys.pad(key)
        padded = queries.pad(query), padded_keys, padded_keys if value is key else keys.pad(value)
        masks = self._masks
        if biases is not None:
            more = biases(
                split_groups(padded[0], queries.shapes), split_groups(padded_keys, keys.shapes)
            )
            masks = [
                x if mask is None else x.add_(mask) for x, mask in zip(more, masks, strict=True)
            ]
        groups = Groups(queries.shapes, keys.shapes, masks)
        attended = attend(*padded, groups, scale, dropout_rate)
        return queries.unpad(attended, len(query)).to(query.dtype)

    def _map(self, side: str, heads: int) -> "_SlotMap":
        if (side, heads) not in self._maps:
            self._maps[side, heads] = _SlotMap(getattr(self._layout, side), heads)
        return self._maps[side, heads]


def _numbered(slots: Tensor) -> Tensor:
    return torch.arange(slots.shape[1], device=slots.device)[None]


def groups_of(slots: Tensor, padding: Padding) -> list[Tensor]:
    """Cut [slots, ...] into one [sequences, width, ...] for each group."""
    parts = slots.split([sequences * width for sequences, width in padding.shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, padding.shapes, strict=True)]


class _SlotMap:
    """The map between [tokens, heads, width] and each group's [sequences, heads, length, width].

    One gather both pads and transposes, so that the products read contiguous memory.
    """

    def __init__(self, padding: Padding, heads: int) -> None:
        self._heads = heads
        self.shapes = [(sequences, heads, length) for sequences, length in padding.shapes]
        head = torch.arange(heads, device=padding.sources.device)[:, None]
        tokens, real = groups_of(padding.sources, padding), groups_of(padding.real, padding)
        self._sources = torch.cat([(x[:, None] * heads + head).flatten() for x in tokens])
        filled = torch.cat([x[:, None].expand(-1, heads, -1).flatten() for x in real])
        self._real = filled if any(padding.padded) else None
        # The inverse. Padding is sent to one extra place, which is then dropped.
        size = len(padding.slots) * heads
        places = torch.arange(len(self._sources), device=head.device)
        targets = torch.where(filled, self._sources, size)
        self._slots = places.new_empty(size + 1).scatter_(0, targets, places)[:size]

    def pad(self, x: Tensor) -> Tensor:
        if x.is_cpu and x.element_size() < 4:
            x = x.float()  # products this small are slower in bf16, which compiles each new shape
        return _Gather.apply(x.flatten(0, 1), self._sources, self._slots, None)

    def unpad(self, slots: Tensor, rows: int) -> Tensor:
        tokens = _Gather.apply(slots, self._slots, self._sources, self._real)
        return with_rows(tokens.unflatten(0, (-1, self._heads)), rows)


class _Gather(torch.autograd.Function):
    """A gather, `x[index]`, whose backward is a gather too, since padding carries no gradient."""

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
