"""Collective operations between a run's workers. With one worker, each does nothing."""

import heapq
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist
from torch import Tensor

from snugfit.core.errors import LostWorker, first_line
from snugfit.core.examples import Indices
from snugfit.tasks.task import Arrays

TIMEOUT = timedelta(minutes=30)  # rank 0 may be uploading a checkpoint


@dataclass(frozen=True)
class Communicator:
    """One worker's handle on the process groups.

    Every worker must make the same calls in the same order. Only rank 0 writes.

    Attributes:
        signals: Receives a request to stop from whatever launched the workers.
    """

    rank: int = 0
    size: int = 1
    host_group: Any = None
    gpu_group: Any = None
    signals: list[int] = field(default_factory=list)

    @classmethod
    def form(cls, device: str, timeout: timedelta = TIMEOUT) -> Self:
        """Create the groups from the processes that have joined `torch.distributed`."""
        with _as_lost_worker():
            host, gpu = dist.new_group(backend="gloo", timeout=timeout), None
            if device.startswith("cuda"):
                torch.cuda.set_device(device)
                gpu = dist.new_group(backend="nccl", timeout=timeout)
        return cls(dist.get_rank(), dist.get_world_size(), host, gpu)

    def close(self) -> None:
        """Destroy the groups once every worker has finished with them, and join their threads.

        A gloo thread that frees its last tensor while Python exits aborts the process.
        """
        self.barrier()
        for name in ("gpu_group", "host_group"):
            if getattr(self, name) is not None:
                dist.destroy_process_group(getattr(self, name))
                object.__setattr__(self, name, None)  # the threads end with the last reference

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def local_indices(self, lengths: Indices) -> Indices:
        """Return this rank's rows of the global batch, ascending and possibly none.

        Rows go, longest first, to the rank with the fewest tokens so far.
        """
        if self.size == 1:
            return np.arange(len(lengths))
        loads, own = [(0, rank) for rank in range(self.size)], []
        order = np.argsort(-lengths, kind="stable")
        for row, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + length, rank))
            if rank == self.rank:
                own.append(row)
        return np.array(sorted(own), np.int64)

    def all_reduce_sum(self, numbers: Sequence[float]) -> list[float]:
        """Sum each number over the workers. They pass between hosts, so no device waits."""
        if self.size == 1:
            return list(numbers)
        sums = torch.tensor(numbers, dtype=torch.float64)
        self.all_reduce_async(sums)()
        return sums.tolist()

    def barrier(self) -> None:
        self.all_reduce_sum([0])

    def all_reduce_async(self, tensor: Tensor) -> Callable[[], None]:
        """Begin to sum a tensor over the workers, in place. Call the result before reading it."""
        if self.size == 1:
            return lambda: None
        with _as_lost_worker():
            work = dist.all_reduce(tensor, group=self._group(tensor), async_op=True)
        return _as_lost_worker()(lambda: work.wait() and None)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        if self.size > 1 and tensor.numel():
            with _as_lost_worker():
                dist.broadcast(tensor, source, group=self._group(tensor))

    def send(self, tensor: Tensor, source: int, target: int) -> None:
        """Copy a CPU tensor from one worker to another. Only those two call it."""
        with _as_lost_worker():
            if self.rank == source:
                dist.send(tensor, target, group=self.host_group)
            else:
                dist.recv(tensor, source, group=self.host_group)

    def all_gather(self, arrays: Arrays) -> list[Arrays]:
        """Return every worker's arrays, by rank."""
        if self.size == 1:
            return [arrays]
        packed = safetensors.numpy.save({k: np.ascontiguousarray(x) for k, x in arrays.items()})
        return [safetensors.numpy.load(each) for each in self._gather_bytes(packed)]

    def all_gather_json(self, value: Any) -> list[Any]:
        if self.size == 1:
            return [value]
        return [json.loads(each) for each in self._gather_bytes(json.dumps(value).encode())]

    def broadcast_json(self, value: Any) -> Any:
        """Return rank 0's value, which must be one that JSON can hold."""
        return self.all_gather_json(value if self.is_main else None)[0]

    def _gather_bytes(self, own: bytes) -> list[bytes]:
        sizes = self.all_reduce_sum([len(own) * (rank == self.rank) for rank in range(self.size)])
        parts = [torch.empty(int(max(sizes)), dtype=torch.uint8) for _ in sizes]
        padded = torch.frombuffer(bytearray(own.ljust(len(parts[0]))), dtype=torch.uint8)
        with _as_lost_worker():
            dist.all_gather(parts, padded, group=self.host_group)
        return [part[: int(n)].numpy().tobytes() for part, n in zip(parts, sizes, strict=True)]

    def _group(self, tensor: Tensor) -> Any:
        return self.gpu_group if tensor.is_cuda else self.host_group


SINGLE_PROCESS = Communicator()


@contextmanager
def _as_lost_worker() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise LostWorker(f"Lost touch with another worker: {first_line(error)}.") from error
