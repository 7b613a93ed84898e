"""Dynamic loss scaling, which keeps small gradients from vanishing in fp16."""

import torch
from torch import Tensor

_START = 2.0**14
_STEPS_TO_GROW = 2000


class LossScale:
    """An on-device loss scale that halves at each overflow and doubles after many steps without."""

    def __init__(self, where: torch.device) -> None:
        self.factor = torch.full((), _START, device=where)
        self._calm_steps = torch.zeros((), device=where)

    def state(self) -> dict[str, Tensor]:
        return {"loss_scale/factor": self.factor, "loss_scale/calm_steps": self._calm_steps}

    def update(self, skipped: Tensor) -> None:
        grows = self._calm_steps.add_(1).mul_(1 - skipped) >= _STEPS_TO_GROW
        self.factor.mul_((1 + grows) / (1 + skipped)).clamp_min_(1)
        self._calm_steps.mul_(~grows)
