"""Inference and evaluation, one chunk of rows at a time."""

from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from snugfit.core.examples import Examples, Indices, Ragged, offsets_of
from snugfit.engine.communicator import SINGLE_PROCESS, Communicator
from snugfit.engine.device import Device
from snugfit.engine.micro_batches import Cut, in_micro_batches
from snugfit.tasks.task import MetricState, SelfSupervised, Supervised, Task, merged


@torch.no_grad()
def forward(
    compute: Callable[[Any], Tensor], task: Task, examples: Examples, device: Device
) -> Tensor:
    """Run `compute` on one micro-batch without gradients, leaving the result on the device."""
    with device.autocast():
        return compute(device.put(task.collate(examples)))


def infer(
    compute: Callable[[Any], Tensor],
    task: Task,
    examples: Examples,
    device: Device,
    cut: Cut | None = None,
) -> list[tuple[Indices, NDArray[Any]]]:
    """Run `compute` on each micro-batch, and return its row indices and outputs."""

    def run(micro_batches: list[Indices]) -> list[tuple[Indices, NDArray[Any]]]:
        outputs = [forward(compute, task, examples.take(rows), device) for rows in micro_batches]
        return [(r, o.cpu().numpy()) for r, o in zip(micro_batches, outputs, strict=True)]

    return in_micro_batches(examples, device, run, cut)


def outputs_in_order(
    model: nn.Module,
    task: Supervised,
    device: Device,
    examples: Examples,
    comm: Communicator = SINGLE_PROCESS,
) -> Ragged:
    """Return every example's outputs, with dropout off. Workers split the rows, then all-gather."""
    if model.training:
        model.eval()
    own = comm.local_indices(examples["tokens"].lengths)
    cut = partial(task.micro_batches, model)
    parts = infer(partial(task.outputs, model), task, examples.take(own), device, cut)
    order, values = joined(comm, [(own[rows], outputs) for rows, outputs in parts])
    return Ragged(values, offsets_of(task.sizes(examples)[order])).take(np.argsort(order))


def joined(comm: Communicator, parts: list[tuple[NDArray[Any], ...]]) -> list[NDArray[Any]]:
    """All-gather tuples of arrays, and concatenate the first arrays, the second, and so on."""
    own = {str(n): np.concatenate(arrays) for n, arrays in enumerate(zip(*parts, strict=True))}
    everyone = [arrays for arrays in comm.all_gather(own) if arrays]
    return [np.concatenate([arrays[name] for arrays in everyone]) for name in sorted(everyone[0])]


def evaluate(
    model: nn.Module,
    task: SelfSupervised,
    chunks: Iterable[Examples],
    device: Device,
    comm: Communicator = SINGLE_PROCESS,
) -> MetricState:
    """Score every row once, with dropout off, keeping no outputs beyond their chunk.

    `chunks` are this worker's own, and the metric state is that of all workers.
    """
    model.eval()
    total: MetricState = {}
    for chunk in chunks:
        for rows, outputs in infer(partial(task.outputs, model), task, chunk, device):
            total = merged(total, task.metric_state(outputs, chunk.take(rows)))
    return reduce(merged, comm.all_gather(total))
