"""The owner of the weights, gradients and moments, which it keeps in flat buffers."""

import torch
from torch import Tensor, nn

from snugfit.engine.updates import RULES, Group, OptimizerSettings, Step


def _room(shape: torch.Size) -> int:
    """Each parameter starts on a cache line, which the matrix kernels count on."""
    return shape.numel() + -shape.numel() % 16


class Optimizer:
    """Clips as `clip_grad_norm_` does, updates by its rule, and never waits for the device.

    It moves a model's parameters into one buffer, `weights`, and makes their `.grad` views of
    another, `gradients`. Matrices come first and are decayed; biases and norms follow and are not.
    """

    def __init__(self, model: nn.Module, settings: OptimizerSettings) -> None:
        self.settings = settings
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        trained.sort(key=lambda entry: entry[1].ndim < 2)
        self._shapes = {name: parameter.shape for name, parameter in trained}

        self.weights = trained[0][1].new_zeros(sum(map(_room, self._shapes.values())))
        self.gradients = torch.zeros_like(self.weights)
        weights, gradients = self.by_name(self.weights), self.by_name(self.gradients)
        for name, parameter in trained:
            parameter.data = weights[name].copy_(parameter.detach())
            parameter.grad = gradients[name]
        self._mean, self._square = torch.zeros_like(self.weights), torch.zeros_like(self.weights)
        self._updates = torch.zeros((), device=self.weights.device)  # steps that were not skipped

        self._groups = self._group(is_matrices=True), self._group(is_matrices=False)

    def _group(self, is_matrices: bool) -> Group:
        sizes = [_room(s) for s in self._shapes.values() if (len(s) >= 2) == is_matrices]
        start = 0 if is_matrices else len(self.weights) - sum(sizes)
        part = slice(start, start + sum(sizes))
        moments = self._mean[part], self._square[part]
        return Group(self.weights[part], self.gradients[part], *moments, sizes, is_matrices)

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
        step = Step(lr, divisor, (~norm.isfinite()).float(), self._updates)
        for group in self._groups:
            RULES[self.settings.rule](group, step, self.settings)
        self._updates += 1 - step.skip
        return norm
