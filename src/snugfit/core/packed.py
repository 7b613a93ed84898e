"""Packed (padding-free) batches, with every index of a forward pass computed on the host."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from snugfit.core.examples import Indices, Ragged, offsets_of, positions_in

# A numpy array while a batch is built, and a tensor once the engine has moved it to the device.
Array: TypeAlias = Any


class Grouping(NamedTuple):
    """The cost model that decides between padding a sequence and starting a new length group."""

    work: Callable[[int, int], int]  # one sequence's cost, from its numbers of queries and keys
    cost: int  # the overhead of one more group, in the same units
    width: Callable[[int], int]  # a group's padded length, from its longest sequence


_ON_CPU = Grouping(int.__mul__, 2048, int)


@dataclass(frozen=True)
class Padding:
    """The map from packed queries, or keys, to one padded rectangle of slots per length group.

    Attributes:
        shapes: (sequences, width) of each group. Their slots lie end to end.
        sources: [slots]. The token that fills each slot; padding holds an arbitrary one.
        real: [slots]. False for padding.
        positions: [slots]. That token's place in its sequence.
        slots: [tokens]. Where each token went.
        offsets: [sequences + 1]. Where each one's tokens begin, for kernels that need no padding.
        padded: Whether each group holds any padding.
        consecutive: Whether every sequence's positions are 0, 1, 2 and so on.
    """

    shapes: tuple[tuple[int, int], ...]
    sources: Array
    real: Array
    positions: Array
    slots: Array
    offsets: Array
    padded: tuple[bool, ...]
    consecutive: bool


@dataclass(frozen=True)
class Layout:
    """An attention layout: the queries of sequence i attend only to the keys of sequence i."""

    queries: Padding
    keys: Padding
    symmetric: bool  # the queries are the keys


@dataclass(frozen=True)
class Packed:
    """A batch of sequences with no padding between them.

    Attributes:
        tokens: [tokens]. Sequence i is tokens[offsets[i]:offsets[i + 1]] and is never empty.
        segments: [tokens]. Which text of a pair a token is from; None if the model has no use
            for that.
        positions: [tokens]. Each token's place in its sequence, from 0.
        offsets: [sequences + 1].
        lengths: Those of the sequences. Plain integers, so that they stay on the host.
        layout: Every token attending to its own sequence.
        reads: [outputs]. The tokens whose final states the task reads.
        read_layout: Only those tokens attending, which is all that the last layer needs.
        bucketed: The same sequences and then filler, in one of few shapes; or None.
    """

    tokens: Array
    segments: Array | None
    positions: Array
    offsets: Array
    lengths: tuple[int, ...]
    layout: Layout
    reads: Array
    read_layout: Layout
    bucketed: Self | None = None


@dataclass(frozen=True)
class PackedPair:
    """An encoder-decoder batch: target i attends to itself, and cross-attends to source i."""

    source: Packed
    target: Packed
    cross_layout: Layout
    bucketed: Self | None = None

    @property
    def reads(self) -> Array:
        return self.target.reads


def pack(
    tokens: Ragged,
    segments: Ragged | None = None,
    reads: Ragged | None = None,
    *,
    grouping: Grouping = _ON_CPU,
) -> Packed:
    """Pack sequences, which is cheapest when they come sorted by length.

    `reads` holds, for each sequence, the positions whose final states are wanted; None means all.
    """
    everywhere = Ragged(positions_in(tokens.offsets), tokens.offsets)
    reads = everywhere if reads is None else reads
    layout = attention_layout(everywhere, everywhere, grouping)
    read_layout = layout if reads is everywhere else attention_layout(reads, everywhere, grouping)
    return Packed(
        tokens=tokens.values.astype(np.int64),
        segments=None if segments is None else segments.values.astype(np.int64),
        positions=everywhere.values,
        offsets=tokens.offsets,
        lengths=tuple(tokens.lengths.tolist()),
        layout=layout,
        reads=np.repeat(tokens.offsets[:-1], reads.lengths) + reads.values,
        read_layout=read_layout,
    )


def pack_pair(sources: Ragged, targets: Ragged, start: int) -> PackedPair:
    """Pack an encoder-decoder batch, shifting each target right to begin with `start`."""
    shifted = np.roll(targets.values, 1)
    shifted[targets.offsets[:-1]] = start
    return join_pair(pack(sources), pack(Ragged(shifted, targets.offsets)))


def join_pair(source: Packed, target: Packed, grouping: Grouping = _ON_CPU) -> PackedPair:
    queries, keys = (Ragged(side.positions, side.offsets) for side in (target, source))
    return PackedPair(source, target, attention_layout(queries, keys, grouping))


def attention_layout(queries: Ragged, keys: Ragged, grouping: Grouping = _ON_CPU) -> Layout:
    """Lay out attention between two sets of positions, each with one row per sequence."""
    groups = _group_sizes(queries.lengths.tolist(), keys.lengths.tolist(), grouping)
    key_padding = _padding(keys, groups, grouping)
    same = queries is keys
    return Layout(key_padding if same else _padding(queries, groups, grouping), key_padding, same)


def _group_sizes(query_lengths: list[int], key_lengths: list[int], grouping: Grouping) -> Indices:
    """Put neighbours in one group until padding them costs more than starting another."""
    sizes, work = [0], grouping.work
    height = width = needed = 0
    for queries, keys in zip(query_lengths, key_lengths, strict=True):
        height, width, needed = max(height, queries), max(width, keys), needed + work(queries, keys)
        if (sizes[-1] + 1) * work(height, width) - needed > max(grouping.cost, needed // 4):
            sizes.append(0)
            height, width, needed = queries, keys, work(queries, keys)
        sizes[-1] += 1
    return np.array(sizes)


def _padding(positions: Ragged, groups: Indices, grouping: Grouping) -> Padding:
    lengths = positions.lengths
    firsts = offsets_of(groups)[:-1]
    longest = np.maximum.reduceat(lengths, firsts).tolist()
    group_widths = np.array([grouping.width(length) for length in longest])
    widths = np.repeat(group_widths, groups)
    columns = positions_in(offsets_of(widths))
    real = columns < np.repeat(lengths, widths)
    sources = (np.repeat(positions.offsets[:-1], widths) + columns) * real
    return Padding(
        shapes=tuple(zip(groups.tolist(), group_widths.tolist(), strict=True)),
        sources=sources,
        real=real,
        positions=np.append(positions.values, 0)[sources].astype(np.int64),
        slots=np.flatnonzero(real),
        offsets=positions.offsets.astype(np.int64),
        padded=tuple((np.minimum.reduceat(lengths, firsts) < group_widths).tolist()),
        consecutive=np.array_equal(positions.values, positions_in(positions.offsets)),
    )
