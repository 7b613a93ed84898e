"""GELU and its slope in one pass, which leaves one multiplication for the backward pass.

torch's own GELU builds and keeps a oneDNN kernel for each shape, and packed batches have hundreds.
"""

import math
from typing import Any

import torch
from torch import Tensor

from snugfit.models.ops.native.compiler import kernel
from snugfit.models.ops.native.language import LANES, Value, least, loop, when, where
from snugfit.models.ops.native.maths import exp, polynomial

# Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is under 1.5e-7.
_STRETCH = 0.3275911
_SERIES = [0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
_TASK = 1 << 14  # elements


def gelu(x: Tensor) -> Tensor:
    return _Gelu.apply(x.contiguous())


class _Gelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        out, wanted = torch.empty_like(x), ctx.needs_input_grad[0]
        slope = torch.empty_like(x) if wanted else out
        _gelu(-(-x.numel() // _TASK), x, out, slope, x.numel(), int(wanted))
        ctx.save_for_backward(slope)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * ctx.saved_tensors[0]


@kernel
def _gelu(task: Value, _thread: Value, *arguments: Value) -> None:
    inputs, out, slope, size, wanted = arguments
    for at in loop(task * _TASK, least(size, (task + 1) * _TASK), LANES):
        x = (inputs + at).load_first(lanes := least(size - at, LANES))
        t = 1 / (1 + where(x < 0, 0 - x, x) * (_STRETCH / math.sqrt(2)))
        bell = exp(x * x * -0.5)
        tail = polynomial(t, [term / 2 for term in _SERIES]) * t * bell
        below = where(x < 0, tail, 1 - tail)
        (out + at).store_first(lanes, x * below)
        with when(wanted > 0):
            (slope + at).store_first(lanes, below + x * bell * math.tau**-0.5)
