"""Shape bucketing for accelerators, where a launch or a new shape costs more than padding."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from snugfit.core.examples import Indices, Ragged, offsets_of
from snugfit.core.packed import Grouping, Packed, PackedPair, join_pair, pack

_GROUP_COST = 8192  # wasted slots, of queries and keys together, that pay for one more group
_MOST_SLOTS = 32_768  # in a bucketed batch, unless half of them are real
_ROW_MULTIPLE = 8


def round_width(length: int) -> int:
    """Round up to 32, 48, 64, 96, 128, 192 and so on. An empty side stays empty."""
    step = max(_power_of_two(length) // 4, 16)
    return length and max(length + -length % step, 32)


_FEW_GROUPS = Grouping(int.__add__, _GROUP_COST, round_width)
_ONE_GROUP = Grouping(int.__add__, 1 << 62, round_width)


def regroup(batch: Packed | PackedPair) -> Packed | PackedPair:
    """Rebuild a batch's attention layouts with few length groups, of rounded widths."""
    return _packed(batch, _sides(batch), _FEW_GROUPS)


def bucket(batch: Packed | PackedPair) -> Packed | PackedPair:
    """Set `batch.bucketed`, or else `regroup` a batch that one long row would make all padding."""
    sides = _sides(batch)
    lengths = [side.lengths for side in sides]
    if not all(0 < len(x) * x.max() <= max(_MOST_SLOTS, 2 * x.sum()) for x in lengths):
        return regroup(batch)
    rows = max(_filler_rows(x) for x in lengths)
    bucketed: Any = _packed(batch, [_fill(side, rows) for side in sides], _ONE_GROUP)
    return replace(batch, bucketed=bucketed)


def _sides(batch: Packed | PackedPair) -> list[Ragged]:
    """List the tokens, then the decoder's tokens or the read positions (unless all are read)."""
    if isinstance(batch, PackedPair):
        return [*_sides(batch.source), *_sides(batch.target)]
    tokens = Ragged(batch.tokens, batch.offsets)
    if batch.read_layout.symmetric:
        return [tokens]
    return [tokens, Ragged(batch.positions[batch.reads], batch.read_layout.queries.offsets)]


def _packed(
    like: Packed | PackedPair, sides: list[Ragged], grouping: Grouping
) -> Packed | PackedPair:
    """Invert `_sides`, whose result may since have gained filler rows."""
    if isinstance(like, PackedPair):
        halves = zip((like.source, like.target), sides, strict=True)
        source, target = (cast(Packed, _packed(half, [side], grouping)) for half, side in halves)
        return join_pair(source, target, grouping)
    tokens, *reads = sides
    extend = partial(_extended, size=len(tokens.values))
    segments = None if like.segments is None else Ragged(extend(like.segments), tokens.offsets)
    packed = pack(tokens, segments, *reads, grouping=grouping)
    # A filler row may be longer than the model has positions for.
    return replace(packed, positions=extend(like.positions))


def _filler_rows(lengths: Indices) -> int:
    """Count the filler rows that hold the spare tokens of any batch in this one's bucket."""
    most = _token_step(int(lengths.sum())) + _ROW_MULTIPLE
    return -(-most // (round_width(int(lengths.max())) - 1))


def _fill(side: Ragged, rows: int) -> Ragged:
    """Append at least `rows` rows of zeros, none empty, so that every size is a bucket's."""
    tokens = len(side.values)
    spare = -tokens % _token_step(tokens) + rows + _ROW_MULTIPLE
    rows += -len(side) % _ROW_MULTIPLE
    lengths = (spare + np.arange(rows)) // rows
    offsets = np.concatenate([side.offsets[:-1], tokens + offsets_of(lengths)])
    return Ragged(_extended(side.values, tokens + spare), offsets)


def _extended(values: Indices, size: int) -> Indices:
    return np.concatenate([values, np.zeros(size - len(values), values.dtype)])


def _token_step(tokens: int) -> int:
    """Return the gap between bucket sizes: eight per doubling, so a large batch grows by <= 1/8."""
    return max(_power_of_two(tokens) // 16, 128)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
