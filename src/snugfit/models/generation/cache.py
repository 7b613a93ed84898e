"""A decoder's cached keys and values, as numpy arrays or tensors, and the batches that fit."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices
from snugfit.core.packed import Array
from snugfit.models.generation.settings import Settings

# Slots come in blocks. That makes copies rare, and vector code then adds up a row's attention in
# the same order whatever its padding, which matters in int8, where a last bit can change a text.
_BLOCK = 16
# The cache for each token of a micro-batch: these bytes or, in a large model, these slots. For the
# usual 2,048 tokens that is 1 GiB, or about as much as the weights.
_BYTES_PER_TOKEN, _SLOTS_PER_TOKEN = 1 << 19, 6
_MOST_BEAMS = 256  # in a batch: a CPU gains nothing from more, and each needs room for its logits


class Shape(NamedTuple):
    layers: int
    heads: int
    head_width: int


class Cache:
    """Keys and values, as [layers, 2, rows, heads, slots, head width], that are updated in place.

    Attributes:
        source: Those of the sources, for cross-attention.
        source_mask: [rows, 1, 1, slots]. False for their padding.
        target: Those of the tokens read so far, in the first `used` slots.

    Args:
        lengths: Those of the sources.
        zeros: Makes an array of the given size.
        put: Turns a numpy array into one of that kind.
    """

    def __init__(
        self,
        lengths: Indices,
        shape: Shape,
        zeros: Callable[[tuple[int, ...]], Array],
        put: Callable[[Array], Array] = np.asarray,
    ) -> None:
        self.shape, self._zeros, self.rows, self.used = shape, zeros, len(lengths), 0
        self.source, self.target = self._allocate(int(lengths.max())), self._allocate(1)
        self.source_mask = put(np.arange(self.source.shape[4]) < lengths[:, None, None, None])

    def _allocate(self, slots: int) -> Array:
        layers, heads, width = self.shape
        return self._zeros((layers, 2, self.rows, heads, _whole(slots), width))

    def extend(self, count: int) -> slice:
        """Return the next `count` slots of `target`, which grows if it must."""
        start, self.used = self.used, self.used + count
        if self.used > self.target.shape[4]:
            earlier, self.target = self.target, self._allocate(_whole(self.used // count) * count)
            self.target[..., :start, :] = earlier[..., :start, :]
        return slice(start, self.used)

    def keep(self, wanted: NDArray[np.bool_]) -> Indices:
        """Drop the other rows, and return the former index of each that is left.

        The last rows move into the gaps, so that at most one row is copied for each that leaves.
        """
        self.rows = int(wanted.sum())
        kept, gaps = np.arange(self.rows), np.flatnonzero(~wanted[: self.rows])
        kept[gaps] = self.rows + np.flatnonzero(wanted[self.rows :])
        arrays = self.source, self.source_mask, self.target
        for array in arrays if len(gaps) else ():
            array[..., gaps, :, :, :] = array[..., kept[gaps], :, :, :]
        self.source, self.source_mask, self.target = (x[..., : self.rows, :, :, :] for x in arrays)
        return kept


def cpu_batches(lengths: Indices, tokens: int, shape: Shape, settings: Settings) -> list[Indices]:
    """Group rows, longest first, for a CPU whose micro-batches have this many `tokens`.

    A step reads all of the decoder's weights for one token of each row, so it needs far more rows
    than those hold. The cache keeps to its limit even if every row goes on to `max_new_tokens`.
    """
    beams, most = settings.num_beams, settings.max_new_tokens
    slots = tokens * max(_BYTES_PER_TOKEN // (2 * 4 * prod(shape)), _SLOTS_PER_TOKEN)
    order, batches = np.argsort(-lengths, kind="stable"), []
    while len(order):
        fitting = slots // (int(lengths[order[0]]) + beams * most)
        parts = -(-len(order) // max(min(fitting, _MOST_BEAMS // beams), 1))
        batch, order = np.split(order, [-(-len(order) // parts)])
        batches.append(batch)
    return batches


def _whole(slots: int) -> int:
    return slots + -slots % _BLOCK
