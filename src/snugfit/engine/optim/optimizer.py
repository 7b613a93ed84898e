"""The optimizer, which keeps the weights, gradients and moments in flat buffers."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor, nn

from snugfit.engine.communicator import SINGLE_PROCESS, Communicator
from snugfit.engine.optim.loss_scale import LossScale
from snugfit.engine.optim.updates import RULES, OptimizerSettings, ParamGroup, Step, Update

_LINE = 16  # values. Each parameter starts on a cache line, which the matrix kernels count on.
_LONGEST_DOT = 1 << 30  # cuBLAS counts elements in 32 bits


def _padded_size(shape: torch.Size) -> int:
    return shape.numel() + -shape.numel() % _LINE


class Optimizer:
    """An optimizer that clips as `clip_grad_norm_` does, and never synchronises with the device.

    It moves a model's parameters into one buffer, `weights`, and makes their `.grad` views of
    another, `gradients`. Matrices come first and are decayed; biases and norms follow and are not.

    If it is sharded (ZeRO stage 1), each worker has the moments of one slice of the buffer, updates
    that slice, and broadcasts the new weights.
    """

    def __init__(
        self, model: nn.Module, settings: OptimizerSettings, comm: Communicator = SINGLE_PROCESS
    ) -> None:
        self.settings, self.comm = settings, comm
        trained = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
        self._parameters = dict(sorted(trained, key=lambda entry: entry[1].ndim < 2))
        self._edges = [0, *accumulate(_padded_size(p.shape) for p in self._parameters.values())]
        self._matrices = sum(parameter.ndim >= 2 for _, parameter in trained)

        self.weights = trained[0][1].new_zeros(self._edges[-1])
        self.gradients = torch.zeros_like(self.weights)
        weights, gradients = self.by_name(self.weights), self.by_name(self.gradients)
        for name, parameter in trained:
            parameter.data = weights[name].copy_(parameter.detach())
            parameter.grad = gradients[name]

        self._shards = self._split_shards() if settings.sharded and comm.size > 1 else []
        own = self._shards[comm.rank] if self._shards else slice(0, len(self.weights))
        # Adam's exp_avg and exp_avg_sq, under the names that checkpoints store.
        self._moments = {kind: torch.zeros_like(self.weights[own]) for kind in ("mean", "square")}
        self._updates = torch.zeros((), device=self.weights.device)  # steps that were not skipped
        self.loss_scale = LossScale(self.weights.device) if settings.scales_loss else None
        self._groups = list(self._groups_in(own))

    def _split_shards(self) -> list[slice]:
        """Cut the buffer into equal shards; at the nearest tensors, if a rule needs them whole."""
        lines, workers = len(self.weights) // _LINE, self.comm.size
        cuts = [rank * lines // workers * _LINE for rank in range(workers + 1)]
        if any(self._update_of(name).rule != "adamw" for name in self._parameters):
            cuts = [min((abs(edge - cut), edge) for edge in self._edges)[1] for cut in cuts]
        return [slice(*ends) for ends in pairwise(cuts)]

    def _update_of(self, name: str) -> Update:
        return self.settings.overrides.get(name, Update(self.settings.rule))

    def _groups_in(self, own: slice) -> Iterator[ParamGroup]:
        """Group the neighbouring parameters of a shard that are updated alike."""
        edges = pairwise(min(max(edge, own.start), own.stop) for edge in self._edges)
        parts = [
            ((parameter.ndim >= 2, self._update_of(name)), start, stop - start, parameter.shape)
            for (name, parameter), (start, stop) in zip(
                self._parameters.items(), edges, strict=True
            )
            if start < stop
        ]
        for (is_matrices, update), run in groupby(parts, key=lambda part: part[0]):
            _, starts, sizes, shapes = map(list, zip(*run, strict=True))
            whole = slice(starts[0], starts[-1] + sizes[-1])
            in_shard = slice(whole.start - own.start, whole.stop - own.start)
            weights, gradients = self.weights[whole], self.gradients[whole]
            exp_avg, exp_avg_sq = (moment[in_shard] for moment in self._moments.values())
            buffers = weights, gradients, exp_avg, exp_avg_sq
            yield ParamGroup(*buffers, sizes, is_matrices, shapes, update)

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Split a buffer that is laid out like `weights` into a view for each parameter."""
        return {
            name: flat[start : start + parameter.numel()].view(parameter.shape)
            for (name, parameter), start in zip(self._parameters.items(), self._edges, strict=False)
        }

    def buckets(self, size: int) -> list[tuple[Tensor, list[nn.Parameter]]]:
        """Split `gradients` into (slice, parameters) buckets, in the order backward ends them."""
        parameters, cuts = list(self._parameters.values()), [self._matrices]
        for index in reversed(range(self._matrices)):
            if index == 0 or self._edges[cuts[-1]] - self._edges[index] >= size:
                cuts.append(index)
        # Every layer has biases or norms, so theirs is the last.
        spans = [*zip(cuts[1:], cuts, strict=False), (self._matrices, len(parameters))]
        return [
            (self.gradients[self._edges[first] : self._edges[stop]], parameters[first:stop])
            for first, stop in spans
            if first < stop
        ]

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        """Update the weights, unless the gradient's norm is not finite. Return that norm."""
        scale = self.loss_scale.factor if self.loss_scale else 1
        first, *others = (part.dot(part) for part in self.gradients.split(_LONGEST_DOT))
        norm = sum(others, first).sqrt() / scale
        limit = self.settings.max_grad_norm or float("inf")
        divisor = ((norm + 1e-6) / limit).clamp_min(1).float() * scale
        step = Step(lr, divisor, (~norm.isfinite()).float(), self._updates)
        for group in self._groups:
            RULES[group.update.rule](group, step, self.settings)
        for rank, shard in enumerate(self._shards):
            self.comm.broadcast(self.weights[shard], rank)
        self._updates += 1 - step.skip
        if self.loss_scale:
            self.loss_scale.update(step.skip)
        return norm

    def state(self) -> dict[str, Tensor]:
        """Gather a checkpoint's tensors on rank 0, under names that no layout affects."""
        return self._named({kind: self._gather(own) for kind, own in self._moments.items()})

    @contextmanager
    def restoring(self) -> Iterator[dict[str, Tensor]]:
        """Yield a `state` for rank 0 to fill, and afterwards send it to the other workers."""
        moments = {kind: self._gather(own) for kind, own in self._moments.items()}
        yield self._named(moments)
        for tensor in (self.weights, *self._scalars().values()):
            self.comm.broadcast(tensor)
        for kind, own in self._moments.items():
            self._scatter(moments[kind], own)

    def _scalars(self) -> dict[str, Tensor]:
        return {"updates": self._updates} | (self.loss_scale.state() if self.loss_scale else {})

    def _named(self, moments: dict[str, Tensor]) -> dict[str, Tensor]:
        buffers = {"weights": self.weights} | moments if self.comm.is_main else {}
        return self._scalars() | {
            f"{kind}/{name}": view
            for kind, flat in buffers.items()
            for name, view in self.by_name(flat).items()
        }

    def _gather(self, own: Tensor) -> Tensor:
        """Gather a whole moment on rank 0. If it is sharded, the result is a copy on the host."""
        if not self._shards:
            return own
        if not self.comm.is_main:
            self.comm.send(own.cpu(), self.comm.rank, 0)
            return own
        whole = torch.empty_like(self.weights, device="cpu")
        whole[self._shards[0]] = own
        for rank, shard in enumerate(self._shards[1:], 1):
            self.comm.send(whole[shard], rank, 0)
        return whole

    def _scatter(self, whole: Tensor, own: Tensor) -> None:
        if not self._shards:
            self.comm.broadcast(own)
        elif self.comm.is_main:
            own.copy_(whole[self._shards[0]])
            for rank, shard in enumerate(self._shards[1:], 1):
                self.comm.send(whole[shard], 0, rank)
        else:
            received = torch.empty_like(own, device="cpu")
            self.comm.send(received, 0, self.comm.rank)
            own.copy_(received)
