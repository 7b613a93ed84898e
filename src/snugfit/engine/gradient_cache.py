"""The backward pass of a loss that spans the global batch (GradCache, Gao et al. 2021).

Every text is embedded, the loss gives each vector its gradient, and then each micro-batch runs
again to pass that gradient on. So only vectors are held for the whole batch, and no activations.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from snugfit.core.examples import Examples, Indices
from snugfit.core.seeds import derive_seed
from snugfit.engine.micro_batches import cut_by_tokens, in_micro_batches
from snugfit.engine.reducer import GradientReducer
from snugfit.tasks.task import Contrastive

if TYPE_CHECKING:
    from snugfit.engine.learner import Learner

# A CPU's micro-batches are sized for its caches, not its memory. So a batch within both these
# limits keeps all its activations and runs once. CUDA graphs let only one pass await its backward.
_KEPT_MICRO_BATCHES, _KEPT_TOKENS = 4, 8192
_REPEATED_TOKENS = 1024  # in a larger batch's micro-batches: about as many as 32 short pairs have


def cached_backward(learner: Learner, task: Contrastive, examples: Examples, seed: int) -> Tensor:
    """Do what `Learner.backward` does, for a contrastive task."""
    device, optimizer, comm = learner.device, learner.optimizer, learner.optimizer.comm
    texts, labels = task.split(examples)
    shares = comm.all_gather(labels | {"texts": np.arange(len(texts))})
    first = sum(len(share["texts"]) for share in shares[: comm.rank])
    total = sum(len(share["texts"]) for share in shares)
    targets = device.put(task.targets({k: np.concatenate([x[k] for x in shares]) for k in labels}))
    reducer, shared = GradientReducer(optimizer), list[Tensor]()
    is_cpu = device.where.type == "cpu"

    def keeps_all() -> bool:
        room = min(_KEPT_MICRO_BATCHES * device.micro_batch_tokens, _KEPT_TOKENS)
        return is_cpu and texts.tokens <= room

    def cut(texts: Examples, limit: int) -> list[Indices]:
        limit = min(limit, _REPEATED_TOKENS) if is_cpu and not keeps_all() else limit
        return cut_by_tokens(texts["tokens"].lengths, limit)

    def embed(micro_batches: list[Indices], index: int) -> Tensor:
        """Both passes record gradients, so that they run the same kernels and draw alike."""
        part = texts.take(micro_batches[index])
        device.seed(derive_seed(seed, comm.rank, index))
        batch = device.put(task.collate(part), part.tokens <= learner.bucket_tokens)
        with device.autocast():
            return task.outputs(learner.model, batch)

    def all_vectors(parts: list[Tensor], places: Tensor) -> Tensor:
        if shared:  # in a retry for lack of memory, which the other workers do not join
            return shared[0]
        vectors = optimizer.gradients.new_zeros(total, task.width)
        if parts:
            vectors.index_copy_(0, places, torch.cat([part.detach() for part in parts]))
        comm.all_reduce_async(vectors)()
        shared.extend([vectors] * (comm.size > 1))
        return vectors

    def accumulate(micro_batches: list[Indices]) -> Tensor:
        reducer.stash_reduced()
        optimizer.gradients.zero_()
        count = len(micro_batches)
        parts = [embed(micro_batches, n).detach() for n in range(0 if keeps_all() else count - 1)]
        parts += [embed(micro_batches, n) for n in range(len(parts), count)]

        none = torch.zeros(0, dtype=torch.int64, device=device.where)
        places: Any = device.put(first + np.concatenate(micro_batches)) if count else none
        vectors = all_vectors(parts, places).detach().requires_grad_()
        loss = task.loss(vectors, targets)
        scaled = loss * optimizer.loss_scale.factor if optimizer.loss_scale else loss
        gradients = torch.autograd.grad(scaled, vectors)[0][places].split([*map(len, parts)])

        for index in reversed(range(count)):
            part = parts.pop()
            part = part if part.requires_grad else embed(micro_batches, index)
            (Tensor.backward if index else reducer.last_backward)((part * gradients[index]).sum())
            del part  # no autograd graph may be alive when a CUDA graph is recorded
        return loss.detach()

    loss = in_micro_batches(texts, device, accumulate, cut)
    reducer.finish()
    return loss
