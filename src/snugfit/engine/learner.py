"""A model with its task and optimizer: one training step."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from snugfit.core.examples import Examples, Indices
from snugfit.engine.device import Device
from snugfit.engine.gradient_cache import cached_backward
from snugfit.engine.micro_batches import in_micro_batches
from snugfit.engine.optim.optimizer import Optimizer
from snugfit.engine.reducer import GradientReducer
from snugfit.tasks.task import Contrastive, Task


@dataclass(frozen=True)
class Learner:
    """A model, its task and its optimizer, which together take training steps.

    `examples` is always this worker's share of the global batch, and may be empty.

    Attributes:
        bucket_tokens: Micro-batches up to this size get one of few shapes, for CUDA graphs.
    """

    model: nn.Module
    task: Task
    optimizer: Optimizer
    device: Device
    bucket_tokens: int = 0

    def step(self, examples: Examples, lr: float, seed: int) -> Tensor:
        """Take one step, and return [loss, gradient norm, loss scale used] on the device."""
        loss, scale = self.backward(examples, seed), self.optimizer.loss_scale
        factor = scale.factor.clone() if scale else torch.ones_like(loss)
        return torch.stack([loss, self.optimizer.step(lr), factor])

    def backward(self, examples: Examples, seed: int) -> Tensor:
        """Leave the gradient of the global batch's loss in the optimizer, and return that loss."""
        if not self.model.training:
            self.model.train()
        if isinstance(self.task, Contrastive):
            return cached_backward(self, self.task, examples, seed)
        comm, scale = self.optimizer.comm, self.optimizer.loss_scale
        # Each term is a mean over the whole batch, however that is cut up.
        own = self.task.counts(examples)
        counts = dict(zip(own, comm.all_reduce_sum(list(own.values())), strict=True))
        reducer = GradientReducer(self.optimizer)

        def backward(part: Examples, is_last: bool) -> Tensor:
            batch = self.device.put(self.task.collate(part), part.tokens <= self.bucket_tokens)
            with self.device.autocast():
                terms = self.task.losses(self.model, batch)
            loss = torch.stack([terms[name] / (counts[name] or 1) for name in terms]).sum()
            run = reducer.last_backward if is_last else Tensor.backward
            run(loss * scale.factor if scale else loss)
            # Nothing of this pass's autograd graph may be alive when a CUDA graph is recorded.
            return loss.detach()

        def accumulate(micro_batches: list[Indices]) -> Tensor:
            reducer.stash_reduced()
            # For dropout, so that a checkpoint needs no random state.
            self.device.seed(seed + comm.rank)
            total = self.optimizer.gradients.zero_().new_zeros(())
            for rows in micro_batches:
                total += backward(examples.take(rows), rows is micro_batches[-1])
            return total

        loss = in_micro_batches(examples, self.device, accumulate)
        reducer.finish()
        comm.all_reduce_async(loss)()
        return loss
