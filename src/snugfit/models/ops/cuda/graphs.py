"""CUDA graphs, which replay a backbone's forward and backward pass without Python or launches.

One pair is recorded for each bucket of shapes (`core/bucketing.py`). The head, the loss and the
optimizer stay outside, so any task can use them.
"""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.core.console import log
from snugfit.core.errors import first_line
from snugfit.core.nests import leaves, map_leaves
from snugfit.core.packed import Layout, Packed, PackedPair
from snugfit.models.ops.cuda import gate

Batch = Packed | PackedPair

# Tokens times the model's width. By estimate, above it even an H100 has work to hide the launches.
_MOST_ACTIVATIONS = 1 << 23
# Recording runs the same Python as a plain pass, so a shape that has come this often repays it.
_PLAIN_PASSES = 2
_MOST_GRAPHS = 128


def are_allowed() -> bool:
    return os.environ.get("SNUGFIT_CUDA_GRAPHS") != "0"


def use_graphs(model: Any, at_any_size: bool) -> int:
    """Turn graphs on for a model on CUDA, once the optimizer has moved its parameters.

    Returns:
        The most tokens that a micro-batch should have to be bucketed; 0 if none should be.
    """
    if not model.is_packed or not are_allowed():
        return 0
    model.backbone.graphs = Graphs([p for p in model.parameters() if p.requires_grad])
    return 1 << 62 if at_any_size else _MOST_ACTIVATIONS // model.hf_model.config.hidden_size


@dataclass(frozen=True)
class _Recording:
    """Two graphs, and the tensors that they read and write."""

    forward: torch.cuda.CUDAGraph
    backward: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    states: Tensor
    grad: Tensor


class Graphs:
    """One model's CUDA graphs. They share a memory pool, so only one may await its backward."""

    def __init__(self, parameters: list[Any]) -> None:
        self._parameters = parameters
        self._seen: Counter[Hashable] = Counter()
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._is_recording = True
        self._activations = 0  # the most bytes that a plain pass has kept for its backward pass
        self.recordings: dict[Hashable, _Recording] = {}
        self.replays = 0

    def run(self, encode: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """Run `encode(batch)`, from a graph if its shape recurs. Dropout is the same either way."""
        shape = shape_of(batch)
        if self._is_recording and shape not in self.recordings:
            self._seen[shape] += 1
            if self._seen[shape] > _PLAIN_PASSES:
                self._try_to_record(shape, encode, batch)
        if (recording := self.recordings.get(shape)) is None:
            before, states = torch.cuda.memory_allocated(), encode(batch)
            self._activations = max(self._activations, torch.cuda.memory_allocated() - before)
            return states
        inputs = leaves(batch, Tensor)
        for dtype in {x.dtype for x in inputs}:  # one launch for each
            to, source = (
                [x for x in side if x.dtype == dtype] for side in (recording.inputs, inputs)
            )
            torch._foreach_copy_(to, source)
        self.replays += 1
        return _Replay.apply(self, recording, *self._parameters)

    def release(self) -> bool:
        """Drop every graph and stop recording. Return whether that has freed any memory."""
        had_any, self._is_recording = bool(self.recordings), False
        self.recordings.clear()
        return had_any

    def _try_to_record(self, shape: Hashable, encode: Callable[..., Tensor], batch: Batch) -> None:
        if len(self.recordings) >= _MOST_GRAPHS or not self._has_room():
            self._is_recording = False
            return
        try:
            recording = self._record(encode, batch)
            if not self.recordings:
                self._check(recording, encode, batch)
            self.recordings[shape] = recording
        except (RuntimeError, ArithmeticError) as error:
            log.warning(f"A CUDA graph cannot be recorded ({first_line(error)}). Going on without.")
            self.release()

    def _has_room(self) -> bool:
        """Check that memory suffices: graphs keep their activations, and eager passes need more."""
        needed = 3 * self._activations
        if torch.cuda.mem_get_info()[0] < needed:
            torch.cuda.empty_cache()  # which the allocator cannot do during a capture
        return torch.cuda.mem_get_info()[0] >= needed

    def _check(self, recording: _Recording, encode: Callable[..., Tensor], batch: Batch) -> None:
        """Compare a replay with an eager pass: the states, and the norm of each gradient."""
        where, buffers = recording.states.device, [p.grad for p in self._parameters]
        so_far, results = [buffer.clone() for buffer in buffers], []
        try:
            for run in (
                lambda: _Replay.apply(self, recording, *self._parameters),
                lambda: encode(batch),
            ):
                torch._foreach_zero_(buffers)
                with gate.keeping_random_state(where):
                    states = run()
                with torch.autocast(where.type, enabled=False):
                    states.backward(gate.wavy_like(states) / 64)  # small enough for fp16
                results.append((states.detach(), torch.stack(torch._foreach_norm(buffers))))
        finally:
            torch._foreach_copy_(buffers, so_far)
        for replayed, plain in zip(*results, strict=True):
            gate.assert_close(replayed, plain)

    def _record(self, encode: Callable[[Batch], Tensor], batch: Batch) -> _Recording:
        batch = map_leaves(batch, Tensor, Tensor.clone)
        kind = self._parameters[0].device.type
        dtype, is_half = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # A weight that autocast has cached would not be cast again in a replay.
        with (
            self._capturing() as forward,
            torch.autocast(kind, dtype, is_half, cache_enabled=False),
        ):
            states = encode(batch)
        with self._capturing() as backward, torch.autocast(kind, enabled=False):
            grad = torch.empty_like(states)
            states.backward(grad)  # into the optimizer's buffer, which stays where it is
        return _Recording(forward, backward, leaves(batch, Tensor), states.detach(), grad)

    @contextmanager
    def _capturing(self) -> Iterator[torch.cuda.CUDAGraph]:
        """Capture a graph, without the synchronisation and cache flush of `torch.cuda.graph`."""
        graph, outer = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        self._stream.wait_stream(outer)  # a capture resets the random state that replays read
        with torch.cuda.stream(self._stream), _refusing_to_wait():
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # NCCL has threads
            try:
                yield graph
            finally:
                graph.capture_end()
        outer.wait_stream(self._stream)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Make a device sync raise in Python. Within a capture, CUDA's own error is hard to undo."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def shape_of(batch: Batch) -> Hashable:
    """Return a batch's graph key: all that a forward pass reads of it on the host."""
    sides = (side for layout in leaves(batch, Layout) for side in (layout.queries, layout.keys))
    flags = tuple((side.shapes, side.padded, side.consecutive) for side in sides)
    return flags, tuple(x.shape for x in leaves(batch, Tensor | np.ndarray))


class _Replay(torch.autograd.Function):
    """A graph replay. It takes the parameters so that their hooks run once gradients are ready."""

    @staticmethod
    def forward(ctx: Any, graphs: Graphs, recording: _Recording, *_parameters: Tensor) -> Tensor:
        ctx.graphs, ctx.recording, ctx.replay = graphs, recording, graphs.replays
        recording.forward.replay()
        return recording.states.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, ...]:
        assert ctx.replay == ctx.graphs.replays, "a later pass has overwritten the activations"
        ctx.recording.grad.copy_(grad)
        ctx.recording.backward.replay()
        return (None,) * len(ctx.needs_input_grad)
