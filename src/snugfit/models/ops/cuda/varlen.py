"""Attention on packed sequences in one call, through torch's own CUDA operators.

Both operators are private. Their public wrappers leave out dropout or need a nested tensor.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from snugfit.core.packed import Layout, Padding
from snugfit.models.ops.cuda import gate

Window = tuple[int, int]  # how far a query sees before it and after it; -1 is without limit
_FULL, _CAUSAL = (-1, -1), (-1, 0)


class Spans(NamedTuple):
    offsets: Tensor  # int32, [sequences + 1]
    longest: int  # or more, but never more than all the tokens

    @classmethod
    def of(cls, padding: Padding) -> Self:
        longest = max(width for _, width in padding.shapes)
        return cls(padding.offsets.int(), min(longest, len(padding.slots)))


@dataclass(frozen=True)
class Varlen:
    """Variable-length attention for a batch: [tokens, heads, head width], with no spare rows."""

    queries: Spans
    keys: Spans
    window: Window = _FULL

    @classmethod
    def of(cls, layout: Layout, window: int | None, causal: bool) -> Self | None:
        """Build it for a layout; None off CUDA, or if the operators cannot mask as it needs."""
        if not gate.is_cuda(layout.keys.offsets) or not len(layout.queries.slots):
            return None
        # They line the last query up with the last key, which is right only for self-attention.
        if (window is not None or causal) and not layout.symmetric:
            return None
        keys = Spans.of(layout.keys)
        before = -1 if window is None or window >= keys.longest - 1 else window
        queries = keys if layout.symmetric else Spans.of(layout.queries)
        return cls(queries, keys, (before, 0 if causal else before))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float, rate: float) -> Tensor | None:
        """Attend with dropout at `rate`. None if neither operator can."""
        kind = q.device, q.dtype, q.shape[2]
        if q.shape[2] % 8 or q.shape[2] > 128 or q.dtype == torch.float64:
            return None
        if has_flash(q.device, q.dtype) and gate.passes("Flash attention", _check_flash, *kind):
            return self.flash(q, k, v, scale, rate)
        # With cumulative lengths, the second operator's backward pass draws other dropout masks
        # than its forward pass did.
        suits = not rate and self.window in (_FULL, _CAUSAL)
        if suits and gate.passes("Memory-efficient attention", _check_efficient, *kind):
            return self.efficient(q, k, v, scale, rate)
        return None

    def flash(self, q: Tensor, k: Tensor, v: Tensor, scale: float, rate: float) -> Tensor:
        (before, after), queries, keys = self.window, self.queries, self.keys
        spans = queries.offsets, keys.offsets, queries.longest, keys.longest
        window = {"window_size_left": before, "window_size_right": after}
        # is_causal and return_debug_mask follow the rate.
        return torch.ops.aten._flash_attention_forward.default(
            q, k, v, *spans, rate, False, False, scale=scale, **window
        )[0]

    def efficient(self, q: Tensor, k: Tensor, v: Tensor, scale: float, rate: float) -> Tensor:
        spans = self.queries.offsets, self.keys.offsets, self.queries.longest, self.keys.longest
        mask_type, for_backward = int(self.window == _CAUSAL), torch.is_grad_enabled()
        return torch.ops.aten._efficient_attention_forward.default(
            q[None], k[None], v[None], None, *spans, rate, mask_type, for_backward, scale=scale
        )[0].squeeze(0)


def has_flash(device: torch.device, dtype: torch.dtype) -> bool:
    """Check for what flash attention needs: 16 bits, Ampere or later, and a torch built with it."""
    is_built = dtype.itemsize == 2 and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device)[0] >= 8


def _check_flash(device: torch.device, dtype: torch.dtype, width: int) -> None:
    for window, rate in [(_FULL, 0.25), (_CAUSAL, 0.0), ((3, 3), 0.25)]:
        check("flash", gate.draw(device, dtype, 2, 2 * width, 16, width), window, rate)


def _check_efficient(device: torch.device, dtype: torch.dtype, width: int) -> None:
    for window in (_FULL, _CAUSAL):
        check("efficient", gate.draw(device, dtype, 2, 2 * width, 16, width), window, 0.0)


def check(name: str, drawn: Tensor, window: Window, rate: float) -> None:
    """Compare an operator with `plain`. One-hot values make its output show what it dropped.

    Args:
        drawn: The queries and the keys, [2, twice the head width, heads, head width].
    """
    _, tokens, heads, width = drawn.shape
    edges = [0, width - 1, width, tokens]
    one_hot = torch.cat([torch.eye(stop - start, width) for start, stop in pairwise(edges)])
    values = torch.stack([one_hot] * heads, 1).to(drawn)
    inputs = torch.stack([*drawn, values], 1).unbind(1)  # strided, as one product leaves them
    spans = Spans(torch.tensor(edges, dtype=torch.int32, device=drawn.device), width)
    fast = getattr(Varlen(spans, spans, window), name)(*inputs, 0.125, rate)
    rows = []
    for start, stop in pairwise(edges):
        kept = (fast[start:stop, :, : stop - start] > 0).transpose(0, 1) / (1 - rate)
        q, k, v = (x[start:stop].float() for x in inputs)
        rows.append(plain(q, k, v, 0.125, window, kept))
    gate.assert_same(fast, torch.cat(rows), inputs)
    if abs(float(fast.detach().float().sum(2).mean()) - 1) > 0.15:
        raise ArithmeticError("it drops too many weights or too few")


def plain(
    query: Tensor, key: Tensor, value: Tensor, scale: float, window: Window, kept: Tensor | int = 1
) -> Tensor:
    """Compute the reference for one sequence. `kept` scales the weights, [heads, queries, keys]."""
    visible = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device)
    visible = visible if window[0] < 0 else visible.triu(-window[0])
    visible = visible if window[1] < 0 else visible.tril(window[1])
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", (scores * scale).softmax(-1) * kept, value)
