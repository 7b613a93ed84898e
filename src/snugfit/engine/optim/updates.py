"""AdamW and LAMB over flat buffers. Neither synchronises with the device, even to skip a step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.optim.adamw import adamw


@dataclass(frozen=True)
class OptimizerSettings:
    weight_decay: float = 0.01
    epsilon: float = 1e-8
    max_grad_norm: float = 1.0  # 0 for no clipping
    betas: tuple[float, float] = (0.9, 0.999)
    rule: str = "adamw"  # a key of RULES
    sharded: bool = False  # each worker keeps only a part of the moments
    scales_loss: bool = False


@dataclass(frozen=True)
class ParamGroup:
    """A flat group of parameters with one weight decay. A rule may overwrite `gradients`."""

    weights: Tensor
    gradients: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    sizes: list[int]  # of each parameter; only AdamW may be given a part of one
    is_matrices: bool  # rather than biases and norms, which are not decayed


@dataclass(frozen=True)
class Step:
    lr: float
    divisor: Tensor  # of the gradients, to clip them and undo the loss scale
    skip: Tensor  # 1.0 if they are not finite, and nothing is to change
    updates: Tensor  # how many there have been before this one


def _adamw(group: ParamGroup, step: Step, settings: OptimizerSettings) -> None:
    folded = group.weights.device.type != "mps"  # whose kernel may not take the divisor and skip
    if not folded:
        if step.skip:
            return
        group.gradients.div_(step.divisor)
    adamw(
        [group.weights],
        [group.gradients],
        [group.exp_avg],
        [group.exp_avg_sq],
        [],
        [step.updates.clone()],
        fused=True,
        grad_scale=step.divisor if folded else None,
        found_inf=step.skip if folded else None,
        amsgrad=False,
        beta1=settings.betas[0],
        beta2=settings.betas[1],
        lr=step.lr,
        weight_decay=settings.weight_decay * group.is_matrices,
        eps=settings.epsilon,
        maximize=False,
    )


def _lamb(group: ParamGroup, step: Step, settings: OptimizerSettings, nvidia: bool) -> None:
    """Apply LAMB (You et al. 2019): Adam's step, rescaled to the norm of each tensor's weights.

    NVIDIA's corrects the moments' bias, and leaves biases and norms to plain Adam. DeepSpeed's, as
    its BERT recipe sets it, does neither, and keeps the ratio of the norms within [0.01, 0.3].
    """
    (beta1, beta2), taken = settings.betas, 1 - step.skip.to(group.weights.dtype)
    gradients = group.gradients.div_(step.divisor).nan_to_num_(0, 0, 0).mul_(taken)
    group.exp_avg.lerp_(gradients, (1 - beta1) * taken)
    group.exp_avg_sq.lerp_(gradients.square_(), (1 - beta2) * taken)

    count = step.updates.to(taken.dtype) + 1
    correction1, correction2 = (1 - beta1**count, 1 - beta2**count) if nvidia else (1, 1)
    update = torch.div(group.exp_avg_sq, correction2, out=gradients).sqrt_().add_(settings.epsilon)
    torch.div(group.exp_avg, update, out=update).div_(correction1)
    update.add_(group.weights, alpha=settings.weight_decay * group.is_matrices)

    if group.is_matrices or not nvidia:
        both = group.weights.split(group.sizes), update.split(group.sizes)
        size, length = (torch.stack([x.dot(x) for x in parts]).sqrt() for parts in both)
        ratio = size / length if nvidia else (size / length).clamp(0.01, 0.3)
        torch._foreach_mul_(both[1], torch.where((size > 0) & (length > 0), ratio, 1).unbind())
    group.weights.addcmul_(update, taken, value=-step.lr)


RULES: dict[str, Callable[[ParamGroup, Step, OptimizerSettings], None]] = {
    "adamw": _adamw,
    "lamb-nvidia": partial(_lamb, nvidia=True),
    "lamb-deepspeed": partial(_lamb, nvidia=False),
}
