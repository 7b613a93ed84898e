"""Flash attention on packed sequences as they lie, for CUDA in half precision."""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor

from snugfit.core.console import log
from snugfit.core.errors import first_line
from snugfit.core.packed import Layout, Padding
from snugfit.models.ops import with_rows

_DEVICES = ("cuda",)
_TOLERANCE = 0.05  # on values of about 1; bf16 alone gives 0.02


class Spans(NamedTuple):
    offsets: Tensor  # int32, [sequences + 1]
    tokens: int
    longest: int  # or more

    @classmethod
    def of(cls, padding: Padding) -> Self:
        longest = max(width for _, width in padding.shapes)
        return cls(padding.offsets.int(), len(padding.slots), longest)


@dataclass(frozen=True)
class Varlen:
    """Called as `Attention` is. It has no bias and no dropout.

    Attributes:
        reach: How far a query sees before it and after it; -1 is without limit.
    """

    queries: Spans
    keys: Spans
    reach: tuple[int, int] = (-1, -1)

    @classmethod
    def of(cls, layout: Layout, window: int | None, causal: bool) -> Self | None:
        """None where the kernel does not run, or would not mask as this layout needs."""
        # It lines the last query up with the last key, which is right only for self-attention.
        if (window is not None or causal) and not layout.symmetric:
            return None
        if not len(layout.queries.slots) or not runs_on(layout.keys.offsets.device):
            return None
        before = -1 if window is None else window
        return cls(
            Spans.of(layout.queries), Spans.of(layout.keys), (before, 0 if causal else before)
        )

    @staticmethod
    def takes(width: int, dropout_rate: float) -> bool:
        """`width` is that of a head."""
        return not dropout_rate and width % 8 == 0 and width <= 256

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout_rate: float = 0.0
    ) -> Tensor:
        from torch.nn.attention.varlen import varlen_attn

        queries, keys = self.queries, self.keys
        packed = query[: queries.tokens], key[: keys.tokens], value[: keys.tokens]
        arguments = *packed, queries.offsets, keys.offsets, queries.longest, keys.longest
        seen = varlen_attn(*arguments, scale=scale, window_size=self.reach)
        assert isinstance(seen, Tensor)
        return with_rows(seen, len(query))


def runs_on(device: torch.device) -> bool:
    """Under the autocast that is in force."""
    half = device.type in _DEVICES and torch.is_autocast_enabled(device.type)
    return half and works(device, torch.get_autocast_dtype(device.type))


@cache
def works(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernel runs here and agrees with plain attention, gradients included."""
    try:
        with torch.enable_grad(), torch.autocast(device.type, enabled=False):
            gap = max(_gap(device, dtype, reach) for reach in [(-1, -1), (-1, 0), (9, 9)])
        problem = None if gap <= _TOLERANCE else f"it is off by {gap:.2g}"
    except Exception as error:  # an older GPU or torch may fail in any way
        problem = first_line(error)
    if problem:
        log.warning(f"Flash attention fails its check on {device} ({problem}). Using SDPA instead.")
    return problem is None


def _gap(device: torch.device, dtype: torch.dtype, reach: tuple[int, int]) -> float:
    edges = [0, 150, 151, 170]
    drawn = torch.randn(4, edges[-1], 2, 64, generator=torch.Generator().manual_seed(0))
    *inputs, grad = (x.to(device, dtype).requires_grad_() for x in drawn)
    spans = Spans(torch.tensor(edges, dtype=torch.int32, device=device), edges[-1], 150)
    rows = ([x[start:stop].float() for x in inputs] for start, stop in pairwise(edges))
    outputs = (
        Varlen(spans, spans, reach)(inputs[0], inputs[1], inputs[2], 0.125),
        torch.cat([plain(query, key, value, 0.125, reach) for query, key, value in rows]).to(dtype),
    )
    fast, exact = (torch.stack([x, *torch.autograd.grad(x, inputs, grad)]).float() for x in outputs)
    return float(((fast - exact).abs() / exact.abs().clamp_min(1)).nan_to_num(1e9).max().detach())


def plain(
    query: Tensor, key: Tensor, value: Tensor, scale: float, reach: tuple[int, int]
) -> Tensor:
    """The reference, for one sequence."""
    visible = torch.ones(len(query), len(key), dtype=torch.bool, device=query.device)
    visible = visible if reach[0] < 0 else visible.triu(len(key) - len(query) - reach[0])
    visible = visible if reach[1] < 0 else visible.tril(len(key) - len(query) + reach[1])
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(~visible, -torch.inf)
    return torch.einsum("hqk,khd->qhd", (scores * scale).softmax(-1), value)
