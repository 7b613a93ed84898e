"""The batch plan: which rows make up the global batch of any step."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snugfit.core.examples import Indices
from snugfit.core.seeds import derive_seed, permute


@dataclass(frozen=True)
class BatchPlan:
    """A pure function from step to rows. Each row comes once an epoch, in a new order each time.

    Blocks of neighbouring rows are shuffled over the whole store, then rows within a window of
    many blocks. So a disk reads runs, only one window need be in the page cache, and a file
    sorted by label still mixes. A store smaller than a window is shuffled outright.
    """

    rows: int
    batch_size: int
    seed: int
    block_rows: int = 64
    window_blocks: int = 4096

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    def batch(self, step: int) -> Indices:
        """The rows of step `step`, counted from 0. An epoch's last batch may be short."""
        epoch, index = divmod(step, self.steps_per_epoch)
        start = index * self.batch_size
        return self._order(np.arange(start, min(start + self.batch_size, self.rows)), epoch)

    def stretch(self, start: int, stop: int) -> Iterator[tuple[int, Indices]]:
        """Places [start, stop) of all the epochs end to end, as the rows from each epoch."""
        for epoch in range(start // self.rows, (stop - 1) // self.rows + 1):
            first = epoch * self.rows
            places = np.arange(max(start - first, 0), min(stop - first, self.rows))
            yield epoch, self._order(places, epoch)

    def _order(self, places: Indices, epoch: int) -> Indices:
        return self._shuffle_blocks(self._shuffle_windows(places, epoch), epoch)

    def _shuffle_windows(self, places: Indices, epoch: int) -> Indices:
        # The last window takes in the remainder, which alone could be too few blocks to mix.
        size = self.block_rows * self.window_blocks
        last = max(self.rows // size - 1, 0)
        windows = np.minimum(places // size, last)
        shuffled = np.empty_like(places)
        for window in np.unique(windows).tolist():
            start, inside = window * size, windows == window
            length = self.rows - start if window == last else size
            seed = derive_seed(self.seed, "rows", epoch, window)
            shuffled[inside] = start + permute(places[inside] - start, length, seed)
        return shuffled

    def _shuffle_blocks(self, places: Indices, epoch: int) -> Indices:
        whole_blocks = self.rows // self.block_rows  # a short last block stays where it is
        blocks, within = np.divmod(places, self.block_rows)
        moving = blocks < whole_blocks
        seed = derive_seed(self.seed, "blocks", epoch)
        blocks[moving] = permute(blocks[moving], whole_blocks, seed)
        return blocks * self.block_rows + within


def sample_rows(rows: int, size: int, seed: int) -> Indices:
    """Up to `size` different rows from all over a store, in ascending order."""
    return np.sort(permute(np.arange(min(size, rows)), rows, derive_seed(seed, "sample")))
