"""Attention over packed sequences, by the best kernel that the device has."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.core.packed import Layout
from snugfit.models.ops.cuda.varlen import Varlen
from snugfit.models.ops.grouped_attention import UNSEEN, Grouped
from snugfit.models.ops.native import gate
from snugfit.models.ops.primitives import linear, linears


def project(
    hidden: Tensor, context: Tensor, layers: Sequence[nn.Linear], heads: int
) -> list[Tensor]:
    """Make queries of `hidden`, and keys and values of `context`: [tokens, heads, head width]."""
    if hidden is context:
        projected = linears(hidden, *layers)
    else:
        projected = [linear(hidden, layers[0]), *linears(context, *layers[1:])]
    return [x.unflatten(1, (heads, -1)) for x in projected]


class Attention:
    """The attention pattern of a batch, built once per forward pass and called by each layer.

    Cross-attention is a layout whose queries and keys come from different sequences.

    Args:
        layout: See `snugfit.core.packed`.
        states: What the keys will be made from. Only its size, type and device matter.
        bias: From key position minus query position, [...], to what is added to the scores,
            [..., heads].
        window: A query sees only keys at most this far away.
        causal: A query sees no key after it.
    """

    def __init__(
        self,
        layout: Layout,
        states: Tensor,
        bias: Callable[[Tensor], Tensor] | None = None,
        window: int | None = None,
        causal: bool = False,
    ) -> None:
        self._layout, self._bias, self._window, self._causal = layout, bias, window, causal
        self._plain = bias is None and window is None and not causal
        self._native = layout.keys.consecutive and gate.suits(states)
        self._varlen = Varlen.of(layout, window, causal) if bias is None else None
        if self._varlen is None and torch.is_grad_enabled():
            self._general  # noqa: B018 (a bias must not join the graph of a recomputed layer)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, dropout_rate: float = 0.0
    ) -> Tensor:
        """Attend. On a CPU, spare rows after the last token are ignored, and give zeros.

        Args:
            query: [queries, heads, head width].
            key, value: [keys, heads, head width]. On a CPU, one head may serve all.

        Returns:
            [queries, heads, head width].
        """
        if self._varlen is not None:
            attended = self._varlen.attend(query, key, value, scale, dropout_rate)
            if attended is not None:
                return attended
        if self._plain and not dropout_rate and self._is_lone(query, key):
            query, key, value = (x.transpose(0, 1)[None] for x in (query, key, value))
            key, value = (x.expand(-1, query.shape[1], -1, -1) for x in (key, value))
            seen = functional.scaled_dot_product_attention(query, key, value, scale=scale)
            return seen[0].transpose(0, 1)
        return self._general(query, key, value, scale, dropout_rate)

    def _is_lone(self, query: Tensor, key: Tensor) -> bool:
        """Whether it is one short sequence to predict, of whose time the groups would take 15%."""
        shapes = self._layout.queries.shapes + self._layout.keys.shapes
        is_lone = shapes == ((1, len(query)), (1, len(key))) and not self._native
        is_fp32 = query.dtype == key.dtype == torch.float32
        return is_lone and is_fp32 and query.is_cpu and not torch.is_grad_enabled()

    @cached_property
    def _general(self) -> Callable[..., Tensor]:
        if self._native:
            from snugfit.models.ops.native.attention import Native

            return Native.of(self._layout, None if self._plain else self._added).__call__
        return Grouped(self._layout, None if self._plain else self._added)

    def _added(self, distance: Tensor) -> Tensor:
        added = torch.zeros_like(distance[..., None], dtype=torch.float32)
        added = added if self._bias is None else self._bias(distance)
        if self._window is not None:
            added = added.masked_fill(distance[..., None].abs() > self._window, UNSEEN)
        return added.masked_fill(distance[..., None] > 0, UNSEEN) if self._causal else added
