"""Dropout, the residual sum and layer norm in one pass, with 16-bit inputs and outputs.

The arithmetic is in float32. As separate operators these move six times as many bytes.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.models.ops.cuda import gate
from snugfit.models.ops.dropout_masks import odds

_WIDEST = 4096  # a row must fit in one thread block's registers
_MOST_BLOCKS, _FEWEST_ROWS = 1024, 4  # in the backward pass, where each block sums some rows


def suits(x: Tensor) -> bool:
    dtype = gate.half_dtype(x)
    if not (dtype and len(x) and x.shape[1] <= _WIDEST and gate.has_triton()):
        return False
    # At the model's own width, so that nothing is compiled for the check alone.
    return gate.passes("The fused layer norm", _check, x.device, dtype, x.shape[1])


def add_and_norm(x: Tensor, update: Tensor, rate: float, norm: nn.LayerNorm) -> Tensor:
    """Compute `norm(x + dropout(update, rate))`, for [tokens, width], in the dtype of `update`."""
    return _AddAndNorm.apply(x.to(update.dtype), update, norm.weight, norm.bias, rate, norm.eps)


class _AddAndNorm(torch.autograd.Function):
    """The fused operation. Its backward pass redraws the dropout mask from the same seed."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, rate: float, eps: float
    ) -> Tensor:
        from snugfit.models.ops.cuda import kernels

        (rows, width), x, update = x.shape, x.contiguous(), update.contiguous()
        seed = torch.randint(1 << 62, (1,), device=x.device)  # on the device, for CUDA graphs
        output, normed, rstd = torch.empty_like(x), torch.empty_like(x), weight.new_empty(rows)
        ctx.settings = {"width": width, "block": max(1 << (width - 1).bit_length(), 8)}
        ctx.odds = odds(rate)
        with torch.cuda.device_of(x):  # each thread that predicts has its own current device
            kernels.norm_forward[(rows,)](
                x, update, weight, bias, seed, output, normed, rstd, eps, *ctx.odds, **ctx.settings
            )
        ctx.save_for_backward(normed, rstd, weight, seed)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        from snugfit.models.ops.cuda import kernels

        (rows, width), grad = grad.shape, grad.contiguous()
        blocks = min(-(-rows // _FEWEST_ROWS), _MOST_BLOCKS)
        grads = torch.empty_like(grad), torch.empty_like(grad)
        sums = grad.new_empty(blocks, 2, width, dtype=torch.float32)
        kernels.norm_backward[(blocks,)](
            grad, *ctx.saved_tensors, *grads, sums, rows, *ctx.odds, **ctx.settings
        )
        return *grads, *sums.sum(0), None, None


def _check(device: torch.device, dtype: torch.dtype, width: int) -> None:
    (x, update), rate = gate.draw(device, dtype, 2, 5 + 30_000 // width, width), 0.25
    weight, bias = gate.draw(device, torch.float32, 2, width)
    fast = _AddAndNorm.apply(x, update, weight, bias, rate, 1e-5)
    # An element was kept if its gradient is not zero.
    kept = torch.autograd.grad(fast, update, x.detach(), retain_graph=True)[0] != 0
    gate.assert_close(kept.float().mean(), torch.tensor(1 - rate, device=device))
    summed = x.float() + update.float() * kept / (1 - rate)
    plain = functional.layer_norm(summed, (width,), weight, bias)
    gate.assert_same(fast, plain, (x, update, weight, bias))
