"""AdamW, LAMB and Muon over flat buffers. None waits for the device, even to skip a step."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from snugfit.engine.optim.newton_schulz import orthogonalize


class Update(NamedTuple):
    """How a parameter is updated."""

    rule: str = "adamw"  # a key of RULES
    lr_scale: float = 1.0  # not for LAMB, which scales its own steps

    @property
    def decay_scale(self) -> float:
        """The weight decay follows a lower rate, but not a higher one."""
        return min(self.lr_scale, 1.0)


@dataclass(frozen=True)
class OptimizerSettings:
    weight_decay: float = 0.01
    epsilon: float = 1e-8
    max_grad_norm: float = 1.0  # 0 for no clipping
    betas: tuple[float, float] = (0.9, 0.999)
    rule: str = "adamw"  # a key of RULES
    sharded: bool = False  # each worker keeps only a part of the moments
    scales_loss: bool = False
    overrides: Mapping[str, Update] = field(default_factory=dict)  # by the parameter's name


@dataclass(frozen=True)
class ParamGroup:
    """A flat group of parameters that are updated alike. A rule may overwrite `gradients`."""

    weights: Tensor
    gradients: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor
    sizes: list[int]  # of each parameter; only AdamW may be given a part of one
    is_matrices: bool  # rather than biases and norms, which are not decayed
    shapes: list[torch.Size]
    update: Update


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
    decay = settings.weight_decay * group.is_matrices * group.update.decay_scale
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
        lr=step.lr * group.update.lr_scale,
        weight_decay=decay / group.update.lr_scale,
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


def _muon(group: ParamGroup, step: Step, settings: OptimizerSettings) -> None:
    """Apply Muon (Jordan et al. 2024): Nesterov momentum, orthogonalized for each matrix.

    The step is scaled to the usual RMS of AdamW's (Liu et al. 2025), so that the two share one
    learning rate. The momentum is beta1, and `exp_avg_sq` is unused.
    """
    momentum, taken = settings.betas[0], 1 - step.skip.to(group.weights.dtype)
    gradients = group.gradients.div_(step.divisor).nan_to_num_(0, 0, 0)
    group.exp_avg.lerp_(gradients, (1 - momentum) * taken)
    update = gradients.lerp_(group.exp_avg, momentum)

    by_shape = defaultdict(list)  # for one batch of products, since a GPU waits for each launch
    for padded, shape in zip(update.split(group.sizes), group.shapes, strict=True):
        by_shape[shape].append(padded[: shape.numel()].view(shape))
    for shape, matrices in by_shape.items():
        scale = 0.2 * max(shape) ** 0.5 * group.update.lr_scale
        torch._foreach_copy_(matrices, orthogonalize(torch.stack(matrices)).mul_(scale).unbind())
    update.add_(group.weights, alpha=settings.weight_decay * group.update.decay_scale)
    group.weights.addcmul_(update, taken, value=-step.lr)


RULES: dict[str, Callable[[ParamGroup, Step, OptimizerSettings], None]] = {
    "adamw": _adamw,
    "lamb-nvidia": partial(_lamb, nvidia=True),
    "lamb-deepspeed": partial(_lamb, nvidia=False),
    "muon": _muon,
}
