"""An output layer with its cross-entropy in 16 bits, which overwrites logits with gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.models.ops.cuda import gate

_ALIGNMENT = 64  # of the vocabulary: at BERT's 30,522, products miss the fastest kernels
_CHUNK_LOGITS = 1 << 27
_GAIN = 4096.0  # so that the probability of a rare token does not vanish in fp16


def suits(states: Tensor, weight: Tensor) -> bool:
    dtype = gate.half_dtype(states)
    if not (dtype and len(states) and gate.has_triton()):
        return False
    return gate.passes("The fused cross-entropy", _check, states.device, dtype, len(weight))


def summed_loss(states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor) -> Tensor:
    """Sum `cross_entropy(linear(states, weight, bias), targets)`, under autocast."""
    return _SummedLoss.apply(states.to(gate.half_dtype(states)), weight, bias, targets)


def _aligned(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Cast x, and append zero rows up to the alignment."""
    aligned = x.new_empty(len(x) + -len(x) % _ALIGNMENT, *x.shape[1:], dtype=dtype)
    aligned[: len(x)], aligned[len(x) :] = x, 0
    return aligned


class _SummedLoss(torch.autograd.Function):
    """The fused loss. Its forward pass computes the gradients, so no logits outlive their chunk."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        from snugfit.models.ops.cuda import kernels

        ctx.classes, wide = len(weight), torch.float32
        weight = _aligned(weight, states.dtype)
        bias = None if bias is None else _aligned(bias, states.dtype)
        sizes = {"classes": ctx.classes, "width": len(weight), "block": 4096, "num_warps": 8}
        losses, states_grad = states.new_empty(len(states), dtype=wide), []
        weight_grad = torch.zeros_like(weight, dtype=wide) if ctx.needs_input_grad[1] else None
        bias_grad = losses.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        chunks = -(-len(states) * len(weight) // _CHUNK_LOGITS)
        parts = (x.tensor_split(chunks) for x in (states, targets.contiguous(), losses))
        for rows, wanted, own_losses in zip(*parts, strict=True):
            errors = functional.linear(rows, weight, bias)
            kernels.cross_entropy[(len(rows),)](errors, wanted, own_losses, _GAIN, **sizes)
            states_grad.append(torch.mm(errors, weight, out_dtype=wide))
            if weight_grad is not None:
                torch.addmm(weight_grad, errors.t(), rows, out_dtype=wide, out=weight_grad)
            if bias_grad is not None:
                bias_grad += errors.sum(0, dtype=wide)
        ctx.save_for_backward(torch.cat(states_grad), weight_grad, bias_grad)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (states_grad, *others), scale = ctx.saved_tensors, grad / _GAIN
        scaled = (x if x is None else x[: ctx.classes] * scale for x in others)
        return states_grad * scale, *scaled, None


def _check(device: torch.device, dtype: torch.dtype, classes: int) -> None:
    states, targets = gate.draw(device, dtype, 8, 16), torch.arange(-4, 4, device=device) % classes
    weight, bias = (gate.draw(device, torch.float32, classes, *rest) for rest in ([16], []))
    fast = _SummedLoss.apply(states, weight / 4, bias, targets)
    logits = functional.linear(states.float(), weight / 4, bias)
    plain = functional.cross_entropy(logits, targets, reduction="sum")
    gate.assert_same(fast, plain, (states, weight, bias))
