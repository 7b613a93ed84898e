"""Chunked cross-entropy over a vocabulary, which never materialises all the logits."""

from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.models.ops.cuda import cross_entropy as fused
from snugfit.models.ops.primitives import has_gradient_buffer, product

# On a CPU, just under the size from which malloc asks the system for fresh pages every time.
_CHUNK_LOGITS = {"cpu": 8_000_000}
_ACCELERATOR_CHUNK_LOGITS = 1 << 26
_KEPT_CHUNKS = 3
_FEWEST_ROWS = 64  # below this, a product only waits for the weights to be read


def summed_loss(states: Tensor, decoder: nn.Linear, targets: Tensor) -> Tensor:
    """Sum `cross_entropy(decoder(states), targets)`, for states of [targets, width]."""
    loss = fused.summed_loss if fused.suits(states, decoder.weight) else _SummedLoss.apply
    return loss(states, decoder.weight, decoder.bias, targets)


def scores(states: Tensor, decoder: nn.Linear, targets: Tensor) -> Tensor:
    """Return [targets, 2], without gradients: each one's loss, and 1 if its logit is highest."""
    parts = []
    for rows in _chunks(states, decoder.weight):
        logits = _upcast(decoder(states[rows]))
        right = logits.argmax(1) == targets[rows]
        parts.append(torch.stack([_exponentiate(logits, targets[rows])[0], right], 1))
    return torch.cat(parts)


def _chunks(states: Tensor, weight: Tensor) -> list[slice]:
    """Split the rows into one or more chunks of about equal size."""
    logits = _CHUNK_LOGITS.get(states.device.type, _ACCELERATOR_CHUNK_LOGITS)
    count = max(-(-len(states) // max(logits // len(weight), _FEWEST_ROWS)), 1)
    return [slice(n * len(states) // count, (n + 1) * len(states) // count) for n in range(count)]


def _upcast(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _exponentiate(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Turn logits into unnormalised probabilities, in place. Return the losses and row sums."""
    chosen = logits.sub_(logits.amax(1, keepdim=True)).gather(1, targets[:, None])
    sums = logits.exp_().sum(1, keepdim=True)
    return (sums.log() - chosen)[:, 0], sums


class _SummedLoss(torch.autograd.Function):
    """The chunked loss. It keeps the last few chunks for backward, and recomputes the others."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor
    ) -> Tensor:
        total, ctx.kept = weight.new_zeros(()), deque(maxlen=_KEPT_CHUNKS)
        for rows in _chunks(states, weight):
            logits = product(states[rows], weight.t(), bias)
            ctx.precision, logits = logits.dtype, _upcast(logits)
            losses, sums = _exponentiate(logits, targets[rows])
            ctx.kept.append((logits, sums))
            total += losses.sum()
        ctx.save_for_backward(states, weight, bias, targets)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, None]:
        states, weight, bias, targets = ctx.saved_tensors
        in_place = has_gradient_buffer(weight)
        trained = ctx.needs_input_grad[1]
        weight_grad = torch.zeros_like(weight) if trained and not in_place else weight.grad
        states_grad = torch.empty_like(states)
        bias_grad = None if bias is None else torch.zeros_like(bias)
        low_weight = weight.to(ctx.precision)
        low_bias = None if bias is None else bias.to(ctx.precision)

        for rows in reversed(_chunks(states, weight)):
            if not ctx.kept:
                errors = _upcast(product(states[rows].to(ctx.precision), low_weight.t(), low_bias))
                _, sums = _exponentiate(errors, targets[rows])
            else:
                errors, sums = ctx.kept.pop()
            # The gradient of the logits is errors * scale. The narrow matrices take the scale.
            errors.scatter_add_(1, targets[rows, None], -sums)
            scale = grad / sums
            if ctx.precision == torch.float16:  # which cannot hold the sums of a large vocabulary
                errors, scale = errors.mul_(scale), torch.ones_like(scale)
            if bias_grad is not None:
                bias_grad.addmv_(errors.t(), scale[:, 0])
            errors = errors.to(ctx.precision)
            states_grad[rows] = product(errors, low_weight) * scale
            scaled = (states[rows] * scale).to(ctx.precision)
            if trained and ctx.precision == weight.dtype:
                product(errors.t(), scaled, weight_grad, out=weight_grad)
            elif trained:
                weight_grad += errors.t() @ scaled
            del errors
        return states_grad, None if in_place else weight_grad, bias_grad, None
