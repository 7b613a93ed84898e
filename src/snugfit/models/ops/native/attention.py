"""A CPU attention kernel for packed sequences, unpadded. A task is one head of one sequence.

Scores exist for a block of queries at a time, and the backward pass works them out again.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from snugfit.core.packed import Layout
from snugfit.models.ops.native.compiler import kernel
from snugfit.models.ops.native.language import (
    INT,
    LANES,
    Value,
    Variable,
    first,
    least,
    loop,
    when,
    where,
)
from snugfit.models.ops.native.maths import Dropout, exp
from snugfit.models.ops.native.products import Matrix, multiply

_BLOCK = 96  # queries


class Native(NamedTuple):
    """The kernel, called as `Attention` is. Each sequence's key positions must be 0, 1, 2, ..."""

    queries: Tensor  # int64, [sequences + 1]: where each one's begin
    keys: Tensor
    starts: Tensor  # int64, [queries]: the place in `bias` of the distance to the first key
    bias: Tensor | None  # [heads or 1, distances]
    longest: int

    @classmethod
    def of(cls, layout: Layout, added: Callable[[Tensor], Tensor] | None) -> Self:
        queries, keys = layout.queries, layout.keys
        longest = max(width for _, width in queries.shapes + keys.shapes)
        bias = None if added is None else added(torch.arange(1 - longest, longest)).t()
        starts = longest - 1 - queries.positions[queries.slots]
        return cls(queries.offsets, keys.offsets, starts, bias, longest)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, rate: float) -> Tensor:
        heads = q.shape[1]
        bias = None if self.bias is None else self.bias.float().expand(heads, -1).contiguous()
        if k.shape[1] < heads:
            one_head = self._as_one_head(heads, bias)
            return one_head(q.flatten(0, 1)[:, None], k, v, scale, rate).view(q.shape)
        assert q.shape[1:] == k.shape[1:] == v.shape[1:]
        assert self.queries[-1] <= len(q)
        assert self.keys[-1] <= len(k) == len(v)
        tensors = (x.float().contiguous() for x in (q, k, v))
        return _Attend.apply(*tensors, bias, self, float(scale), Dropout.draw(rate)).to(q.dtype)

    def _as_one_head(self, heads: int, bias: Tensor | None) -> "Native":
        """Fold heads that share their keys into one head, each becoming one more query."""
        starts = self.starts[:, None] + torch.arange(heads) * (2 * self.longest - 1)
        bias = None if bias is None else bias.view(1, -1)
        return Native(self.queries * heads, self.keys, starts.flatten(), bias, self.longest)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, *settings: Any) -> Tensor:
        ctx.save_for_backward(q, k, v, bias)
        ctx.settings, out = settings, _like(q, settings[0].queries)
        _launch(_forward, [out], q, k, v, bias, *settings)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, bias), spans = ctx.saved_tensors, ctx.settings[0]
        grads = _like(q, spans.queries), _like(k, spans.keys), _like(v, spans.keys)
        wanted = ctx.needs_input_grad[3]
        sums = bias.new_zeros(len(spans.keys) - 1, *bias.shape) if wanted else q
        own = [grad.contiguous(), *grads, sums, int(wanted)]
        _launch(_backward, own, q, k, v, bias, *ctx.settings)
        return *grads, sums.sum(0) if wanted else None, None, None, None


def _like(x: Tensor, offsets: Tensor) -> Tensor:
    """Allocate a tensor like x, and zero its spare rows, which no task writes."""
    out = torch.empty_like(x)
    if (used := int(offsets[-1])) < len(x):
        out[used:] = 0
    return out


def _launch(work: Any, own: list[Any], q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> None:
    bias, spans, scale, dropout = settings
    room = spans.longest + -spans.longest % LANES + LANES  # so rows do not share cache sets
    scratch = q.new_empty(torch.get_num_threads(), 2, _BLOCK, room)
    table = (q, 0) if bias is None else (bias, bias.shape[1])
    common = q, k, v, *q.shape[1:], *spans[:3], *table, scratch, room, scale, *dropout
    work((len(spans.keys) - 1) * q.shape[1], *common, *own)


class _Head:
    """One task's view of a kernel's arguments. `own` holds those that only its kernel has."""

    def __init__(self, task: Value, thread: Value, *arguments: Value) -> None:
        self.q, self.k, self.v, self._heads, self._width, queries, keys, *rest = arguments
        self._starts, bias, self.distances, scratch, self._room, self.scale, *rest = rest
        self._dropout, self.own = Dropout(*rest[:3]), rest[3:]
        sequence, self._head = task // self._heads, task % self._heads
        self.first_query, self.end = ((queries + 2 * (sequence + n)).load(INT) for n in (0, 1))
        self._first_key = (keys + 2 * sequence).load(INT)
        self.keys = (keys + 2 * (sequence + 1)).load(INT) - self._first_key
        self._bias = bias + self._head * self.distances
        self._scratch = scratch + thread * (2 * _BLOCK) * self._room

    def blocks(self) -> Iterator[tuple[Value, Value]]:
        """Yield each block's first query and size; once even if empty, so gradients get set."""
        stop = where(self.end > self.first_query, self.end, self.end + 1)
        for start in loop(self.first_query, stop, _BLOCK):
            yield start, least(self.end - start, _BLOCK)

    def rows(self, x: Value, start: Value, count: Value) -> Matrix:
        place = x + (start * self._heads + self._head) * self._width
        return Matrix(place, count, self._width, self._heads * self._width)

    def of_keys(self, x: Value) -> Matrix:
        return self.rows(x, self._first_key, self.keys)

    def scratch(self, number: int, count: Value) -> Matrix:
        return Matrix(self._scratch + number * _BLOCK * self._room, count, self.keys, self._room)

    def mask(self, query: Value, column: Value) -> Value:
        return self._dropout.mask(query * self._heads + self._head, column)

    def first_distance(self, query: Value) -> Value:
        return (self._starts + 2 * query).load(INT)

    def exponentiate(self, row: Value, query: Value) -> Value:
        """Turn a row of q . k into unnormalised softmax weights in place, and return 1 / sum."""
        top, total = Variable(-1e30), Variable(0)
        for column in loop(0, self.keys, LANES):
            lanes, scores = self.keys - column, Variable((row + column).load() * self.scale)
            with when(self.distances > 0):
                scores.value += (self._bias + self.first_distance(query) + column).load_first(lanes)
            (row + column).store(real := where(first(lanes), scores.value, -torch.inf))
            top.value = where(real > top.value, real, top.value)
        highest = top.value.max()
        for column in loop(0, self.keys, LANES):
            (row + column).store(weights := exp((row + column).load() - highest))
            total.value += weights
        return 1 / total.value.sum()


@kernel
def _forward(task: Value, thread: Value, *arguments: Value) -> None:
    head = _Head(task, thread, *arguments)
    for start, count in head.blocks():
        weights = head.scratch(0, count)
        multiply(head.rows(head.q, start, count), head.of_keys(head.k).t, weights)
        for n in loop(0, count):
            factor = head.exponentiate(row := weights.start + n * weights.row, start + n)
            for column in loop(0, head.keys, LANES):
                (row + column).store((row + column).load() * factor * head.mask(start + n, column))
        multiply(weights, head.of_keys(head.v), head.rows(head.own[0], start, count))


@kernel
def _backward(task: Value, thread: Value, *arguments: Value) -> None:
    head = _Head(task, thread, *arguments)
    grad, q_grad, k_grad, v_grad, bias_grad, wanted = head.own
    for start, count in head.blocks():
        queries, seen = head.rows(head.q, start, count), head.rows(grad, start, count)
        weights, errors = head.scratch(0, count), head.scratch(1, count)
        multiply(queries, head.of_keys(head.k).t, weights)
        multiply(seen, head.of_keys(head.v).t, errors)
        for n in loop(0, count):
            row, error = weights.start + n * weights.row, errors.start + n * errors.row
            query = start + n
            factor, total = head.exponentiate(row, query), Variable(0)
            for column in loop(0, head.keys, LANES):
                kept = (row + column).load() * factor * head.mask(query, column)
                part = (error + column).load_first(head.keys - column) * kept
                (error + column).store(part)
                total.value += part
            mean = total.value.sum()
            for column in loop(0, head.keys, LANES):
                weight = (row + column).load() * factor
                score = (error + column).load() - weight * mean
                (row + column).store(weight * head.mask(query, column))
                (error + column).store(score * head.scale)
                with when(wanted > 0):
                    place = task * head.distances + head.first_distance(query) + column
                    (bias_grad + place).add_first(head.keys - column, score)
        multiply(errors, head.of_keys(head.k), head.rows(q_grad, start, count))
        multiply(errors.t, queries, head.of_keys(k_grad), add=start > head.first_query)
        multiply(weights.t, seen, head.of_keys(v_grad), add=start > head.first_query)
