"""A ReLU feed-forward layer that does no arithmetic on its zeros.

In a trained T5, under a tenth of a layer's units are active for any token (2 to 8% in t5-small).
Five of the layer's six matrix products only ever meet the others as zeros, and they are half of a
training step. On a CPU, sums over the active units alone give the same result much sooner.
"""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.core.examples import Indices
from snugfit.models.ops import primitives
from snugfit.models.ops.dropout_masks import dropout_mask

_MOST_ACTIVE = 0.12  # of the units; at about a sixth, the dense products are as fast
_FEWEST_ROWS = 128  # with fewer, turning the weights around costs more than is saved


def feed_forward(
    x: Tensor, up: nn.Linear, down: nn.Linear, rate: float, kept: dict[Any, Tensor] | None = None
) -> Tensor:
    """Compute `down(dropout(relu(up(x)), rate))`, for [tokens, width] and layers without bias.

    `kept` holds transposed weights from call to call, for a caller that changes none between them.
    """
    inner = primitives.linear(x, up)
    if x.is_cpu and inner.element_size() >= 4 and (kept is not None or len(x) >= _FEWEST_ROWS):
        values = inner.detach().numpy().ravel()
        active = ~(values <= 0)  # so that a NaN is carried on, and noticed
        if np.count_nonzero(active) <= _MOST_ACTIVE * len(values):
            places = np.flatnonzero(active)
            inputs, weight = torch.from_numpy(values[places]), down.weight
            if kept is not None:
                weight = kept[down] = kept.get(down, weight).t().contiguous().t()
            return _Sparse.apply(x, up.weight, weight, places, inputs, rate)
    return primitives.linear(primitives.dropout(inner.relu(), rate), down)


def _product(starts: Tensor, columns: Tensor, values: Tensor, dense: Tensor) -> Tensor:
    """Multiply a sparse matrix in CSR form by a dense one."""
    return functional.embedding_bag(
        columns, dense, starts, mode="sum", per_sample_weights=values, include_last_offset=True
    )


def _starts(ascending: Indices, count: int) -> Tensor:
    return torch.from_numpy(np.searchsorted(ascending, np.arange(count + 1)))


class _Sparse(torch.autograd.Function):
    """The sparse layer. `places` index the active [tokens, units]; `values` are their inputs."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, places: Indices, values: Tensor, rate: float
    ) -> Tensor:
        ctx.tokens, ctx.units = np.divmod(places, len(up))
        mask = dropout_mask(rate, torch.empty_like(values)) if rate else torch.ones_like(values)
        values, starts = values * mask, _starts(ctx.tokens, len(x))
        down_t = down.detach().t().contiguous()
        ctx.save_for_backward(x, up, down_t, starts, values, mask)
        ctx.buffers = (up.grad, down.grad) if primitives.has_gradient_buffer(up) else None
        return _product(starts, torch.from_numpy(ctx.units), values, down_t)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, up, down_t, starts, values, mask = ctx.saved_tensors
        grad, units = grad.contiguous(), torch.from_numpy(ctx.units)
        with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
            pattern = torch.sparse_csr_tensor(starts, units, mask, (len(x), len(up)))
            sampled = torch.sparse.sampled_addmm(pattern, grad, down_t.t(), beta=0)
            inner_grad = sampled.values() * mask

        # The same entries by unit rather than by token. Small integers sort in linear time.
        order = np.argsort(ctx.units.astype(np.min_scalar_type(len(up))), kind="stable")
        by_unit = _starts(ctx.units[order], len(up)), torch.from_numpy(ctx.tokens[order])
        up_grad = _product(*by_unit, inner_grad[order], x.detach())
        down_grad = _product(*by_unit, values[order], grad).t()
        x_grad = _product(starts, units, inner_grad, up.detach())
        if ctx.buffers is None:
            return x_grad, up_grad, down_grad, None, None, None
        ctx.buffers[0].add_(up_grad)
        ctx.buffers[1].add_(down_grad)
        return x_grad, None, None, None, None, None
