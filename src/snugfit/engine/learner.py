"""A model with its task and optimizer: one training step."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from snugfit.core.examples import Examples, Indices
from snugfit.engine.device import Device
from snugfit.engine.micro_batches import in_micro_batches
from snugfit.engine.optimizer import Optimizer
from snugfit.tasks.task import Task


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    task: Task
    optimizer: Optimizer
    device: Device

    def step(self, examples: Examples, lr: float, seed: int) -> Tensor:
        """Learn from one global batch. Returns [loss, gradient norm], still on the device."""
        loss = self.backward(examples, seed)
        return torch.stack([loss, self.optimizer.step(lr)])

    def backward(self, examples: Examples, seed: int) -> Tensor:
        """Leave the gradient of the batch's loss in the optimizer, and return that loss."""
        # Each term is a mean over the whole batch, however that is cut up.
        counts = self.task.counts(examples)
        if not self.model.training:
            self.model.train()

        def accumulate(micro_batches: list[Indices]) -> Tensor:
            torch.manual_seed(seed)  # for dropout, so that a checkpoint needs no random state
            total = self.optimizer.gradients.zero_().new_zeros(())
            for rows in micro_batches:
                batch = self.device.put(self.task.collate(examples.take(rows)))
                with self.device.autocast():
                    terms = self.task.losses(self.model, batch)
                loss = torch.stack([terms[name] / (counts[name] or 1) for name in terms]).sum()
                loss.backward()
                total += loss.detach()
            return total

        return in_micro_batches(examples, self.device, accumulate)
