"""Attention on groups of padded sequences: torch's kernel, and ours for dropout on a CPU.

Queries, keys and values are [slots, head width]: the groups end to end, each in the order
[sequences, heads, length]. Keys and values may have one head, which all the queries' then share.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.models.ops.dropout_masks import dropout_mask

Shapes = Sequence[tuple[int, int, int]]  # sequences, heads and length of each group


class Groups(NamedTuple):
    queries: Shapes
    keys: Shapes
    # Added to the scores: [sequences or 1, heads or 1, queries or 1, keys]. None adds nothing.
    masks: Sequence[Tensor | None]


def attend(q: Tensor, k: Tensor, v: Tensor, groups: Groups, scale: float, rate: float) -> Tensor:
    """Attend within each group, with attention dropout at `rate`. The output is shaped like q."""
    masks = [mask if mask is None else mask.to(q.dtype) for mask in groups.masks]
    groups = groups._replace(masks=masks)
    if not q.is_cpu:
        return _fused(q, k, v, groups, scale, rate)
    with torch.autocast("cpu", enabled=False):
        # torch's CPU kernel has no dropout and no gradient for a bias, and its fallback is slow.
        if rate or any(mask is not None and mask.requires_grad for mask in masks):
            return _Unfused.apply(q, k, v, (groups.queries, groups.keys, scale, rate), *masks)
        return _fused(q, k, v, groups, scale, rate)


def split_groups(slots: Tensor, shapes: Shapes) -> list[Tensor]:
    parts = slots.split([math.prod(shape) for shape in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _fused(q: Tensor, k: Tensor, v: Tensor, groups: Groups, scale: float, rate: float) -> Tensor:
    outputs = []
    parts = map(split_groups, (q, k, v), (groups.queries, groups.keys, groups.keys))
    for query, key, value, mask in zip(*parts, groups.masks, strict=True):
        key, value = (x.expand(-1, query.shape[1], -1, -1) for x in (key, value))
        seen = functional.scaled_dot_product_attention(query, key, value, mask, rate, scale=scale)
        outputs.append(seen.flatten(0, 2))
    return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _matrices(slots: Tensor, shapes: Shapes, keys: Shapes) -> list[Tensor]:
    """View each group as one [rows, head width] matrix for each head of the keys."""
    views, start = [], 0
    for (sequences, heads, length), (_, key_heads, _) in zip(shapes, keys, strict=True):
        stop, rows = start + sequences * heads * length, heads // key_heads * length
        views.append(slots[start:stop].view(sequences * key_heads, rows, slots.shape[1]))
        start = stop
    return views


class _Unfused(torch.autograd.Function):
    """Attention from batched matmuls that write in place, with few passes over the scores.

    `settings` is the queries' shapes, the keys' shapes, the scale and the dropout rate.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, settings: tuple[Any, ...], *masks: Tensor | None
    ) -> Tensor:
        queries, keys, scale, rate = settings
        output, saved, nothing = torch.empty_like(q), [], q.new_empty(())
        sides = (q, queries), (k, keys), (v, keys), (output, queries)
        parts = (_matrices(slots, shapes, keys) for slots, shapes in sides)
        for query, key, value, seen, shape, mask in zip(*parts, queries, masks, strict=True):
            scores = torch.baddbmm(nothing, query, key.mT, beta=0, alpha=scale)
            if mask is not None:
                scores.view(*shape, key.shape[1]).add_(mask)
            weights = scores.softmax(-1)
            kept = dropout_mask(rate, out=scores).mul_(weights) if rate else weights
            torch.bmm(kept, value, out=seen)
            saved += [weights, kept]
        ctx.save_for_backward(q, k, v, *saved)
        ctx.settings = queries, keys, scale, [m if m is None else m.shape for m in masks]
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, *saved), (queries, keys, scale, mask_shapes) = ctx.saved_tensors, ctx.settings
        grads = [torch.empty_like(x) for x in (q, k, v)]
        slots = q, k, v, *grads, grad.contiguous()
        shapes = queries, keys, keys, queries, keys, keys, queries
        parts = (_matrices(x, shape, keys) for x, shape in zip(slots, shapes, strict=True))
        mask_grads: list[Tensor | None] = []
        for index, group in enumerate(zip(*parts, strict=True)):
            query, key, value, to_query, to_key, to_value, seen = group
            weights, kept = saved[2 * index : 2 * index + 2]
            torch.bmm(kept.mT, seen, out=to_value)
            # Back through dropout and softmax together, since `kept` is the product of the two.
            scores = torch.bmm(seen, value.mT).mul_(kept)
            scores.addcmul_(weights, scores.sum(-1, keepdim=True), value=-1)
            to_query.baddbmm_(scores, key, beta=0, alpha=scale)
            to_key.baddbmm_(scores.mT, query, beta=0, alpha=scale)
            wanted = ctx.needs_input_grad[4 + index]
            scores = scores.view(*queries[index], key.shape[1])
            mask_grads.append(scores.sum_to_size(mask_shapes[index]) if wanted else None)
        return *grads, None, *mask_grads
