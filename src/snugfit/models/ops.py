"""Operations that are worth doing our own way. Each is tested against torch's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

_DRAWS = 1 << 16
_ROW_MULTIPLE = 16


def dropout(x: Tensor, rate: float) -> Tensor:
    """Dropout, with `rate` rounded to a multiple of 1/65,536 on a CPU."""
    if rate == 0:
        return x
    if x.device.type != "cpu":
        return functional.dropout(x, rate)
    # In float32 at least, since bf16 would round the scale and bias every output.
    mask = torch.empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    return x * dropout_mask(rate, out=mask)


def dropout_mask(rate: float, out: Tensor) -> Tensor:
    """Fill a CPU tensor with what dropout multiplies by.

    torch draws one number per element, which costs 80 times a multiplication. Here each 64-bit
    draw decides four elements. They follow from torch's seed, through one draw of its own.
    """
    dropped = min(round(rate * _DRAWS), _DRAWS - 1)
    bits = np.random.SFC64(int(torch.randint(1 << 62, ()))).random_raw(-(-out.numel() // 4))
    out.copy_(torch.from_numpy(bits.view(np.int16)[: out.numel()].reshape(out.shape)))
    return out.ge_(dropped - _DRAWS // 2).mul_(_DRAWS / (_DRAWS - dropped))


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
    if _autocasting(x) or not is_plain(layer):
        return layer(x)
    if not torch.is_grad_enabled():
        return _product(x, layer.weight, layer.bias)
    if not has_gradient_buffer(layer.weight):
        return layer(x)
    return _LinearInPlace.apply(x, layer.weight, layer.bias)


def embed(tokens: Tensor, table: nn.Module) -> Tensor:
    """`table(tokens)`. Like `linear`, it adds to a `.grad` in place, only in the rows used."""
    plain = type(table) is nn.Embedding
    return rows_of(table.weight, tokens, table.padding_idx) if plain else table(tokens)


def rows_of(weight: Any, tokens: Tensor, padding: Any = None) -> Tensor:
    if tokens.device.type == "cpu" and torch.is_grad_enabled() and has_gradient_buffer(weight):
        return _EmbedInPlace.apply(tokens, weight, padding)
    return functional.embedding(tokens, weight, padding)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """For x of [tokens, width]."""
    if x.device.type == "cpu":
        return _RmsNorm.apply(x.to(weight.dtype), weight, epsilon)
    return functional.rms_norm(x.to(weight.dtype), weight.shape, weight, epsilon)


def is_plain(layer: nn.Linear) -> bool:
    """Whether its weight and bias are all there is to it, which is not so under LoRA."""
    return type(layer) is nn.Linear


def has_gradient_buffer(weight: Any) -> bool:
    return weight.grad is not None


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


class _RmsNorm(torch.autograd.Function):
    """On a CPU, torch builds this from parts, whose backward pass is twice as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        product = grad * x
        along, weight_grad = (product @ weight)[:, None], scale[:, 0] @ product
        x_grad = torch.mul(grad, weight, out=product)
        x_grad.addcmul_(x, along * scale.square(), value=-1 / len(weight))
        return x_grad.mul_(scale), weight_grad, None


class _EmbedInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(tokens)
        ctx.buffer, ctx.padding = weight.grad, padding
        return weight.index_select(0, tokens)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        (tokens,) = ctx.saved_tensors
        if ctx.padding is not None:
            grad = grad * (tokens != ctx.padding)[:, None]
        ctx.buffer.index_add_(0, tokens, grad)
        return None, None, None


class _LinearInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.buffer = weight.grad  # under activation checkpointing, a saved weight loses it
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        x, weight = ctx.saved_tensors
        ctx.buffer.addmm_(grad.t(), x)
        return _product(grad, weight.t()), None, grad.sum(0) if ctx.needs_input_grad[2] else None
