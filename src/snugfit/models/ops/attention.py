"""Attention over packed sequences, by the best kernel that the device has."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor, nn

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
        self._native = layout.keys.consecutive and gate.suits(states)
        self._varlen = Varlen.of(layout, window, causal) if bias is None else None
        if self._varlen is None:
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
        return self._general(query, key, value, scale, dropout_rate)

    @cached_property
    def _general(self) -> Callable[..., Tensor]:
        plain = self._bias is None and self._window is None and not self._causal
        if self._native:
            from snugfit.models.ops.native.attention import Native

            return Native.of(self._layout, None if plain else self._added).__call__
        return Grouped(self._layout, None if plain else self._added)

    def _added(self, distance: Tensor) -> Tensor:
        added = torch.zeros_like(distance[..., None], dtype=torch.float32)
        added = added if self._bias is None else self._bias(distance)
        if self._window is not None:
            added = added.masked_fill(distance[..., None].abs() > self._window, UNSEEN)
        return added.masked_fill(distance[..., None] > 0, UNSEEN) if self._causal else added
