"""The batch plan: which rows make up the global batch of any step."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

from snugfit.core.examples import Indices
from snugfit.core.seeds import derive_seed, permute

# Ordering one batch costs nearly as much as ordering this many rows, and as a whole GPU step.
_PAGE_ROWS = 1024


@dataclass(frozen=True)
class BatchPlan:
    """A pure function from step to rows. Each row comes once an epoch, in a new order each time.

    A pool is many runs, each of about a shard, from all over the store. Blocks of neighbouring
    rows are shuffled within a pool, and rows within a window of many blocks. So only one pool need
    be on the local disk and one window in the page cache, and a file sorted by label still mixes.
    A store smaller than a window is shuffled outright.
    """

    rows: int
    batch_size: int
    seed: int
    block_rows: int = 64
    window_blocks: int = 4096
    run_blocks: int = 1024
    pool_runs: int = 128

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    def batch(self, step: int) -> Indices:
        """Return the rows of a step, counted from 0. An epoch's last batch may be short."""
        epoch, index = divmod(step, self.steps_per_epoch)
        start = index * self.batch_size
        return self._rows_at(start, min(start + self.batch_size, self.rows), epoch)

    def stretch(self, start: int, stop: int) -> Iterator[tuple[int, Indices]]:
        """Yield (epoch, rows) for positions [start, stop) of all the epochs laid end to end."""
        for epoch in range(start // self.rows, (stop - 1) // self.rows + 1):
            first = epoch * self.rows
            yield epoch, self._rows_at(max(start - first, 0), min(stop - first, self.rows), epoch)

    def _rows_at(self, start: int, stop: int, epoch: int) -> Indices:
        if stop - start > _PAGE_ROWS:
            return self._order(np.arange(start, stop), epoch)
        first = start - start % _PAGE_ROWS
        pages = [_page(self, at, epoch) for at in range(first, max(stop, first + 1), _PAGE_ROWS)]
        return np.concatenate(pages)[start - first : stop - first]

    def _order(self, places: Indices, epoch: int) -> Indices:
        key, block = partial(derive_seed, self.seed), self.block_rows
        run = self.run_blocks * block
        pool = self.pool_runs * run
        places = self._shuffle(places, 1, self.window_blocks * block, partial(key, "rows", epoch))
        places = self._shuffle(places, block, pool, lambda index: key("blocks", epoch) + index)
        return places if self.rows < 2 * pool else self._scatter(places, run, key("runs", epoch))

    def _scatter(self, places: Indices, run: int, seed: int) -> Indices:
        """Stride through the runs by the golden ratio, so that any few are evenly spread."""
        count = self.rows // run
        strides = itertools.count(round(count * 0.618034))
        stride = next(n for n in strides if math.gcd(n, count) == 1)
        runs, within = np.divmod(places, run)
        return np.where(runs < count, (runs * stride + seed % count) % count, runs) * run + within

    def _shuffle(
        self, places: Indices, unit: int, span: int, seed_of: Callable[[int], int]
    ) -> Indices:
        """Shuffle units of so many rows within each span. A short last unit stays where it is."""
        # The last span takes in the remainder, which alone could be too few units to mix.
        last = max(self.rows // span - 1, 0)
        in_whole_unit = places < self.rows - self.rows % unit
        spans = np.where(in_whole_unit, np.minimum(places // span, last), -1)
        shuffled = places.copy()
        for index in np.unique(spans[spans >= 0]).tolist():
            start, inside = index * span, spans == index
            count = (self.rows - start if index == last else span) // unit
            units, within = np.divmod(places[inside] - start, unit)
            shuffled[inside] = start + permute(units, count, seed_of(index)) * unit + within
        return shuffled


@lru_cache(maxsize=2)
def _page(plan: BatchPlan, start: int, epoch: int) -> Indices:
    return plan._order(np.arange(start, min(start + _PAGE_ROWS, plan.rows)), epoch)


def sample_rows(rows: int, size: int, seed: int) -> Indices:
    """Sample up to `size` distinct rows from all over a store, in ascending order."""
    return np.sort(permute(np.arange(min(size, rows)), rows, derive_seed(seed, "sample")))
