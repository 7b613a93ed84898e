"""Linear layers in 16 bits whose weight gradients go straight into their float32 buffers.

Under autocast, each gradient would be rounded to 16 bits, widened again, and then added.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.models.ops.cuda import gate


def suits(x: Tensor) -> bool:
    dtype = gate.half_dtype(x)
    return dtype is not None and gate.passes("The mixed-precision product", _check, x.device, dtype)


def linears(x: Tensor, layers: Sequence[nn.Linear], dtype: Any) -> Tensor:
    """Apply layers to x, [tokens, width], in one product. Their outputs lie side by side.

    Every weight must already have a `.grad`. Either all the layers have a bias, or none has.
    """
    weights, biases = [x.weight for x in layers], [x.bias for x in layers if x.bias is not None]
    return _Linears.apply(x.to(dtype), len(weights), *weights, *biases)


def _joined(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(list(parts))).to(dtype)


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int, *parameters: Tensor) -> Tensor:
        weights, biases = parameters[:count], parameters[count:]
        weight = _joined(weights, x.dtype)
        ctx.save_for_backward(x, weight)
        ctx.buffers, ctx.has_bias = [each.grad for each in weights], bool(biases)
        return functional.linear(x, weight, _joined(biases, x.dtype) if biases else None)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), buffers = ctx.saved_tensors, ctx.buffers
        sizes = [len(buffer) for buffer in buffers]
        if len(buffers) == 1:
            torch.addmm(buffers[0], grad.t(), x, out_dtype=torch.float32, out=buffers[0])
        else:
            parts = torch.mm(grad.t(), x, out_dtype=torch.float32).split(sizes)
            for buffer, part in zip(buffers, parts, strict=True):
                buffer.add_(part)
        bias_grads = grad.sum(0, dtype=torch.float32).split(sizes) if ctx.has_bias else ()
        return grad @ weight, None, *[None] * len(buffers), *bias_grads


def _check(device: torch.device, dtype: torch.dtype) -> None:
    x, layer = gate.draw(device, dtype, 24, 16), nn.Linear(16, 8, device=device)
    layer(x.float()).square().sum().backward()
    exact = layer.weight.grad.clone()  # type: ignore[union-attr]
    for layers in ([layer], [layer, layer]):
        linears(x, layers, dtype).float().square().sum().backward()
    gate.assert_close(layer.weight.grad, 4 * exact)  # type: ignore[arg-type]
