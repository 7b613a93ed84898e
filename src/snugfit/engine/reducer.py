"""The gradient all-reduce, once a step, overlapped with the last backward pass."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import Tensor

from snugfit.engine.optim.optimizer import Optimizer

BUCKET_VALUES = 1 << 22


class GradientReducer:
    """One step's all-reduce. Every worker sends the same buckets in order, whatever its rows."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._comm, self._buckets = optimizer.comm, optimizer.buckets(BUCKET_VALUES)
        self._waits: list[Callable[[], None]] = []
        self._summed: list[Tensor] = []

    def last_backward(self, loss: Tensor) -> None:
        """Run `loss.backward()`, reducing each bucket once it and those before it are final.

        Gradients that are added in place bypass a parameter's own hooks. Its node in the graph
        still runs, and only after every operation that uses it.
        """
        if self._comm.size == 1:
            loss.backward()
            return
        nodes = {id(node.variable): node for node in _graph(loss) if hasattr(node, "variable")}
        open_ = [{id(p) for p in parameters} & nodes.keys() for _, parameters in self._buckets]

        def finished(waiting: set[int], parameter: int, *_: Any) -> None:
            waiting.discard(parameter)
            while len(self._waits) < len(open_) and not open_[len(self._waits)]:
                self._send_next()

        hooks = [nodes[p].register_hook(partial(finished, each, p)) for each in open_ for p in each]
        try:
            loss.backward()
        finally:
            for hook in hooks:
                hook.remove()

    def stash_reduced(self) -> None:
        """Copy reduced buckets to the host before an out-of-memory retry: none is sent twice."""
        for index in range(len(self._summed), len(self._waits)):
            self._waits[index]()
            self._summed.append(self._buckets[index][0].to("cpu", copy=True))

    def finish(self) -> None:
        while len(self._waits) < len(self._buckets):
            self._send_next()
        for wait in self._waits:
            wait()
        for (gradients, _), summed in zip(self._buckets, self._summed, strict=False):
            gradients.copy_(summed)

    def _send_next(self) -> None:
        self._waits.append(self._comm.all_reduce_async(self._buckets[len(self._waits)][0]))


def _graph(loss: Tensor) -> Iterator[Any]:
    seen: set[Any] = set()
    unseen: list[Any] = [loss.grad_fn]
    while unseen:
        if (node := unseen.pop()) is not None and node not in seen:
            seen.add(node)
            unseen.extend(before for before, _ in node.next_functions)
            yield node
