"""AdamW over flat buffers, with clipping and the skip of a bad step folded into one pass."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw


@dataclass(frozen=True)
class AdamWSettings:
    weight_decay: float = 0.01
    epsilon: float = 1e-8
    max_grad_norm: float = 1.0  # 0 for no clipping
    betas: tuple[float, float] = (0.9, 0.999)


def _room(shape: torch.Size) -> int:
    """Each parameter starts on a cache line, which the matrix kernels count on."""
    return shape.numel() + -shape.numel() % 16


class AdamW:
    """Gives what `clip_grad_norm_` and `torch.optim.AdamW` give, and never waits for the device.

    It moves a model's parameters into one buffer, `weights`, and makes their `.grad` views of
    another, `gradients`. Matrices come first and are decayed; biases and norms follow and are not.
    """

    def __init__(self, model: nn.Module, settings: AdamWSettings) -> None:
        self.settings = settings
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        trained.sort(key=lambda entry: entry[1].ndim < 2)
        self._shapes = {name: parameter.shape for name, parameter in trained}
        self._decayed = sum(_room(p.shape) for _, p in trained if p.ndim >= 2)

        self.weights = trained[0][1].new_zeros(sum(map(_room, self._shapes.values())))
        self.gradients = torch.zeros_like(self.weights)
        weights, gradients = self.by_name(self.weights), self.by_name(self.gradients)
        for name, parameter in trained:
            parameter.data = weights[name].copy_(parameter.detach())
            parameter.grad = gradients[name]
        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self._updates = torch.zeros((), device=self.weights.device)  # steps that were not skipped

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of a buffer that is laid out like `weights`."""
        parts = flat.split([_room(shape) for shape in self._shapes.values()])
        return {
            name: part[: shape.numel()].view(shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }

    def state(self) -> dict[str, Tensor]:
        """Views of all that a checkpoint must hold, under names that no layout affects."""
        buffers = {"weights": self.weights, "mean": self._mean, "square": self._square}
        return {"updates": self._updates} | {
            f"{kind}/{name}": view
            for kind, flat in buffers.items()
            for name, view in self.by_name(flat).items()
        }

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Update the weights, unless the gradient's norm, which is returned, is not finite."""
        norm = torch.dot(self.gradients, self.gradients).sqrt()
        limit = self.settings.max_grad_norm or float("inf")
        divisor = ((norm + 1e-6) / limit).clamp_min(1).float()
        skip = (~norm.isfinite()).float()
        folded = self.weights.device.type != "mps"  # whose kernel may not take those two
        if not folded:
            if skip:
                return norm
            self.gradients /= divisor

        parts = (slice(self._decayed), self.settings.weight_decay), (slice(self._decayed, None), 0)
        for part, decay in parts:
            updates = self._updates.clone()
            adamw(
                [self.weights[part]],
                [self.gradients[part]],
                [self._mean[part]],
                [self._square[part]],
                [],
                [updates],
                fused=True,
                grad_scale=divisor if folded else None,
                found_inf=skip if folded else None,
                amsgrad=False,
                beta1=self.settings.betas[0],
                beta2=self.settings.betas[1],
                lr=lr,
                weight_decay=decay,
                eps=self.settings.epsilon,
                maximize=False,
            )
        self._updates.copy_(updates)
        return norm
