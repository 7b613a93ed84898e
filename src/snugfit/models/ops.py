"""Operations that are worth doing our own way. Each is tested against torch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_DRAWS = 1 << 16
_ROW_MULTIPLE = 16


def dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout, with `rate` rounded to a multiple of 1/65,536 on a CPU.

    There torch draws one number per element, which costs 80 times a multiplication. Here each
    64-bit draw decides four elements. They follow from torch's seed, through one draw of its own.
    """
    if rate == 0:
        return x
    if x.device.type != "cpu":
        return functional.dropout(x, rate)
    dropped = min(round(rate * _DRAWS), _DRAWS - 1)
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-x.numel() // 4))
    draws = torch.from_numpy(bits.view(np.int16)[: x.numel()].reshape(x.shape))
    # In float32 at least, since bf16 would round the scale and bias every output.
    mask = draws.to(torch.promote_types(x.dtype, torch.float32))
    return x * mask.ge_(dropped - _DRAWS // 2).mul_(_DRAWS / (_DRAWS - dropped))


def with_rows(x: Tensor, rows: int) -> Tensor:
    """Append zeros, to make up this many rows."""
    return x if rows == len(x) else torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])


def round_rows(x: Tensor) -> Tensor:
    """Add a few spare rows where oneDNN runs the products: it keeps a kernel for every shape."""
    if _suits_onednn(x) or (x.device.type == "cpu" and _autocasting(x)):
        return with_rows(x, len(x) + -len(x) % _ROW_MULTIPLE)
    return x


def linear(x: Tensor, layer: nn.Linear) -> Tensor:
    """`layer(x)` for x of [tokens, width].

    Where the weight already has a `.grad`, as the optimizer's flat buffer gives it, the backward
    pass adds to that inside the matrix product, instead of making a new tensor for autograd to add.
    """
    if _autocasting(x):
        return layer(x)
    if not torch.is_grad_enabled():
        return _product(x, layer.weight, layer.bias)
    if layer.weight.grad is None:
        return layer(x)
    return _LinearInPlace.apply(x, layer.weight, layer.bias)


def _autocasting(x: Tensor) -> bool:
    kind = x.device.type
    return torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)


def _onednn_is_faster() -> bool:
    """MKL, torch's choice for fp32, is 15% slower than oneDNN on AMD's AVX-512 processors.

    torch has no public way to ask for oneDNN, so this also checks that the operator is there.
    """
    cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    amd = "AMD" in cpu.get("cpu_name", "") and bool(cpu.get("avx512_f"))
    return amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")


_ONEDNN = _onednn_is_faster()


def _suits_onednn(x: Tensor) -> bool:
    return _ONEDNN and x.device.type == "cpu" and x.dtype == torch.float32


def _product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if _suits_onednn(x):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)


class _LinearInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        x, weight = ctx.saved_tensors
        weight.grad.addmm_(grad.t(), x)
        return _product(grad, weight.t()), None, grad.sum(0) if ctx.needs_input_grad[2] else None
