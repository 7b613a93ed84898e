"""Faster forms of dropout, linear, embedding and norm layers. Each is tested against torch's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.models.ops.cuda import linear as cuda_linear
from snugfit.models.ops.cuda import norm as cuda_norm
from snugfit.models.ops.cuda.gate import half_dtype
from snugfit.models.ops.dropout_masks import dropout_mask
from snugfit.models.ops.native import gate

_ROW_MULTIPLE = 16


def dropout(x: Tensor, rate: float) -> Tensor:
    """Apply dropout, with `rate` rounded to a multiple of 1/65,536 on a CPU."""
    if rate == 0:
        return x
    if not x.is_cpu:
        return functional.dropout(x, rate)
    # In float32 at least, since bf16 would round the scale and bias every output.
    mask = torch.empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    return x * dropout_mask(rate, out=mask)


def with_rows(x: Tensor, rows: int) -> Tensor:
    """Pad x with zeros to this many rows."""
    return x if rows == len(x) else torch.cat([x, x.new_zeros(rows - len(x), *x.shape[1:])])


def round_rows(x: Tensor) -> Tensor:
    """Add a few spare rows for bf16 on a CPU, where torch keeps a kernel for every shape."""
    if x.is_cpu and _autocasting(x):
        return with_rows(x, len(x) + -len(x) % _ROW_MULTIPLE)
    return x


def linear(x: Tensor, layer: nn.Linear) -> Tensor:
    """Compute `layer(x)`, for x of [tokens, width].

    Where the weight already has a `.grad`, as the optimizer's flat buffer gives it, the backward
    pass adds to that inside the matrix product, instead of making a new tensor for autograd to add.
    """
    if _accumulates_on_cuda(x, [layer]):
        return cuda_linear.linears(x, [layer], half_dtype(x))
    if _autocasting(x) or not is_plain(layer):
        return layer(x)
    if not torch.is_grad_enabled():
        return product(x, layer.weight.t(), layer.bias)
    if not has_gradient_buffer(layer.weight):
        return layer(x)
    return _LinearInPlace.apply(x, layer.weight, layer.bias)


def linears(x: Tensor, *layers: nn.Linear) -> Sequence[Tensor]:
    """Apply several layers to x. On CUDA in 16 bits, they make one product."""
    if _accumulates_on_cuda(x, layers):
        sizes = [layer.out_features for layer in layers]
        return cuda_linear.linears(x, layers, half_dtype(x)).split(sizes, 1)
    return [linear(x, layer) for layer in layers]


def _accumulates_on_cuda(x: Tensor, layers: Sequence[nn.Linear]) -> bool:
    if x.is_cpu or not torch.is_grad_enabled():
        return False
    trained = all(is_plain(layer) and has_gradient_buffer(layer.weight) for layer in layers)
    return trained and cuda_linear.suits(x)


def product(a: Tensor, b: Tensor, start: Tensor | None = None, out: Tensor | None = None) -> Tensor:
    """Compute `start + a @ b`, where no gradient is recorded. `start` may be `out`."""
    if gate.suits_product(a, b) and not _autocasting(a):
        from snugfit.models.ops.native import products

        return products.product(a, b, start, out)
    return torch.mm(a, b, out=out) if start is None else torch.addmm(start, a, b, out=out)


def activate(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    is_exact_gelu = getattr(activation, "act", activation) is functional.gelu
    if is_exact_gelu and x.dtype == torch.float32 and gate.suits(x):
        from snugfit.models.ops.native.gelu import gelu

        return gelu(x)
    return activation(x)


def add_and_norm(x: Tensor, update: Tensor, rate: float, norm: nn.LayerNorm) -> Tensor:
    """Compute `norm(x + dropout(update, rate))`, for [tokens, width]."""
    if cuda_norm.suits(x):
        return cuda_norm.add_and_norm(x, update, rate, norm)
    return norm(x + dropout(update, rate))


def as_residual(x: Tensor) -> Tensor:
    """Cast x to the dtype that `add_and_norm` will give back, so that it is cast only once."""
    return x.to(half_dtype(x)) if cuda_norm.suits(x) else x


def embed(tokens: Tensor, table: nn.Module) -> Tensor:
    """Compute `table(tokens)`. Like `linear`, it adds to `.grad` in place, in the rows used."""
    plain = type(table) is nn.Embedding
    return rows_of(table.weight, tokens, table.padding_idx) if plain else table(tokens)


def rows_of(weight: Any, tokens: Tensor, padding: Any = None) -> Tensor:
    if tokens.is_cpu and torch.is_grad_enabled() and has_gradient_buffer(weight):
        return _EmbedInPlace.apply(tokens, weight, padding)
    return functional.embedding(tokens, weight, padding)


def rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Apply RMSNorm to x of [tokens, width]."""
    if x.is_cpu:
        return _RmsNorm.apply(x.to(weight.dtype), weight, epsilon)
    return functional.rms_norm(x.to(weight.dtype), weight.shape, weight, epsilon)


def is_plain(layer: nn.Linear) -> bool:
    """Return whether a layer is a bare `nn.Linear`, which it is not under LoRA."""
    return type(layer) is nn.Linear


def has_gradient_buffer(weight: Any) -> bool:
    return weight.grad is not None


def _autocasting(x: Tensor) -> bool:
    kind = x.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


class _RmsNorm(torch.autograd.Function):
    """RMSNorm for a CPU, where torch composes it from parts whose backward takes twice as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        both = grad * x
        along, weight_grad = (both @ weight)[:, None], scale[:, 0] @ both
        x_grad = torch.mul(grad, weight, out=both)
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
        return product(x, weight.t(), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor | None]:
        x, weight = ctx.saved_tensors
        product(grad.t(), x, ctx.buffer, out=ctx.buffer)
        return product(grad, weight), None, grad.sum(0) if ctx.needs_input_grad[2] else None
