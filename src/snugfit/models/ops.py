"""Two operations that are worth doing our own way. Each equals torch's; see tests/test_ops.py."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_DRAWS = 1 << 16
_ROW_MULTIPLE = 32


def dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout, with `rate` rounded to a multiple of 1/65,536 on a CPU.

    There torch draws one number per element, which costs 80 times a multiplication. Here each
    64-bit draw decides four elements.
    """
    if rate == 0:
        return x
    if x.device.type != "cpu":
        return functional.dropout(x, rate)
    dropped = min(round(rate * _DRAWS), _DRAWS - 1)
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(1 << 63), None)
    draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
    # In float32 at least, since bf16 would round the scale and bias every output.
    mask = draws.to(torch.promote_types(x.dtype, torch.float32))
    return x * mask.ge_(dropped - _DRAWS // 2).mul_(_DRAWS / (_DRAWS - dropped))


def linear(x: Tensor, layer: nn.Linear) -> Tensor:
    """`layer(x)` for x of [tokens, width].

    Where the weight already has a `.grad`, as the optimizer's flat buffer gives it, the backward
    pass adds to that inside the matrix product, instead of making a new tensor for autograd to add.
    """
    if _autocasting(x):
        # A CPU compiles, and keeps, a bf16 kernel for each shape, so let there be few shapes.
        spare = -len(x) % _ROW_MULTIPLE if x.device.type == "cpu" else 0
        return layer(functional.pad(x, (0, 0, 0, spare)))[: len(x)] if spare else layer(x)
    if layer.weight.grad is None or not torch.is_grad_enabled():
        return layer(x)
    return _LinearInPlace.apply(x, layer.weight, layer.bias)


def _autocasting(x: Tensor) -> bool:
    kind = x.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


class _LinearInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        x, weight = ctx.saved_tensors
        weight.grad.addmm_(grad.t(), x)
        return grad @ weight, None, grad.sum(0) if ctx.needs_input_grad[2] else None
