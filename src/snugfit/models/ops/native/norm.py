"""Dropout, the residual sum and layer norm, while a row is in the cache."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.models.ops.native.compiler import kernel
from snugfit.models.ops.native.language import (
    FLOAT,
    LANES,
    Value,
    Variable,
    first,
    least,
    loop,
    where,
)
from snugfit.models.ops.native.maths import Dropout

_TASK = 32  # rows


def add_and_norm(x: Tensor, update: Tensor, rate: float, norm: nn.LayerNorm) -> Tensor:
    """`norm(x + dropout(update, rate))`, for [tokens, width]."""
    assert x.shape == update.shape == (len(x), *norm.weight.shape)
    tensors = (part.float().contiguous() for part in (x, update, norm.weight, norm.bias))
    return _AddAndNorm.apply(*tensors, float(norm.eps), Dropout.draw(rate))


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        update: Tensor,
        weight: Tensor,
        bias: Tensor,
        epsilon: float,
        dropout: Dropout,
    ) -> Tensor:
        out, scales = torch.empty_like(x), x.new_empty(len(x))
        standard = torch.empty_like(x) if any(ctx.needs_input_grad) else out
        tensors = x, update, weight, bias, standard, scales, out
        _forward(-(-len(x) // _TASK), *tensors, *x.shape, epsilon, *dropout)
        ctx.save_for_backward(weight, standard, scales)
        ctx.dropout = dropout
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        # Each task has sums of its own, so the order of additions does not depend on the threads.
        sums = grad.new_zeros(-(-len(grad) // _TASK), 2, grad.shape[1])
        grads = torch.empty_like(grad), torch.empty_like(grad)
        _backward(len(sums), grad, *ctx.saved_tensors, *grads, sums, *grad.shape, *ctx.dropout)
        return *grads, *sums.sum(0), None, None


def _vectors(row: Value, width: Value) -> Iterator[tuple[Value, Value, Value]]:
    """Along a row: the column, the place in the matrix, and how many lanes are left."""
    for column in loop(0, width, LANES):
        yield column, row * width + column, width - column


@kernel
def _forward(task: Value, _thread: Value, *arguments: Value) -> None:
    x, update, weight, bias, standard, scales, out, rows, width, epsilon, *dropout = arguments
    for row in loop(task * _TASK, least(rows, (task + 1) * _TASK)):
        total, squares = Variable(0), Variable(0)
        for column, at, lanes in _vectors(row, width):
            kept = (update + at).load_first(lanes) * Dropout(*dropout).mask(row, column)
            (standard + at).store_first(lanes, added := (x + at).load_first(lanes) + kept)
            total.value += added
        mean = total.value.sum() / width
        for _, at, lanes in _vectors(row, width):
            centred = where(first(lanes), (standard + at).load_first(lanes) - mean, 0)
            squares.value += centred * centred
        (scales + row).store(scale := 1 / (squares.value.sum() / width + epsilon).sqrt())
        for column, at, lanes in _vectors(row, width):
            z = ((standard + at).load_first(lanes) - mean) * scale
            (standard + at).store_first(lanes, z)
            gain, shift = ((part + column).load_first(lanes) for part in (weight, bias))
            (out + at).store_first(lanes, z * gain + shift)


@kernel
def _backward(task: Value, _thread: Value, *arguments: Value) -> None:
    grad, weight, standard, scales, x_grad, update_grad, sums, rows, width, *dropout = arguments
    for row in loop(task * _TASK, least(rows, (task + 1) * _TASK)):
        total, along = Variable(0), Variable(0)
        for column, at, lanes in _vectors(row, width):
            g, z = ((part + at).load_first(lanes) for part in (grad, standard))
            for n, term in enumerate([g * z, g]):
                (sums + ((2 * task + n) * width + column)).add_first(lanes, term)
            g *= (weight + column).load_first(lanes)
            total.value += g
            along.value += g * z
        mean, slope = total.value.sum() / width, along.value.sum() / width
        for column, at, lanes in _vectors(row, width):
            g = (grad + at).load_first(lanes) * (weight + column).load_first(lanes)
            g = (g - mean - (standard + at).load_first(lanes) * slope) * (scales + row).load(FLOAT)
            (x_grad + at).store_first(lanes, g)
            (update_grad + at).store_first(lanes, g * Dropout(*dropout).mask(row, column))
