"""A corpus as numbered windows of tokens, each found by arithmetic rather than an index."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from snugfit.core.examples import Indices, Ragged, offsets_of
from snugfit.data.corpus.store import Corpus

_STRETCH_TOKENS = 2048
_MOST_STRETCHES = 256


@dataclass(frozen=True)
class Spans:
    """Ranges of a corpus, each the positions [start, end) of one shard."""

    shards: Indices
    starts: Indices
    ends: Indices

    @classmethod
    def between(cls, sizes: Indices, starts: Indices, ends: Indices) -> Self:
        """Split sorted, disjoint ranges of the concatenated shards at the shards' edges."""
        edges = offsets_of(sizes)
        cuts = np.unique(np.concatenate([edges, starts, ends]))
        first, stop = cuts[:-1], cuts[1:]
        inside = np.searchsorted(starts, first, "right") > np.searchsorted(ends, first, "right")
        first, stop = first[inside], stop[inside]
        shards = np.searchsorted(edges, first, side="right") - 1
        return cls(shards, first - edges[shards], stop - edges[shards])


def hold_out(corpus: Corpus, share: float) -> tuple[Spans, Spans]:
    """Split a corpus into training spans and validation spans, which are evenly spread.

    They do not depend on the length of the windows, so that no phase trains on what another scores.
    """
    total = int(corpus.sizes.sum())
    held_out = round(share * total)
    count = min(max(held_out // _STRETCH_TOKENS, 1), _MOST_STRETCHES) if held_out else 0
    ends = np.arange(1, count + 1) * total // max(count, 1)
    starts = ends - held_out // max(count, 1)
    others = np.append(0, ends), np.append(starts, total)
    return Spans.between(corpus.sizes, *others), Spans.between(corpus.sizes, starts, ends)


class Windows:
    """Windows that cover the spans exactly, each of at most `size` places.

    With `slack`, they are that much shorter on average, and an edge moves back by up to as much to
    where a sentence starts. Without, all are full but the last one or two of each span.
    """

    def __init__(self, corpus: Corpus, spans: Spans, size: int, slack: int = 0) -> None:
        self.corpus, self.size = corpus, size
        self._spans, self._slack, self._stride = spans, slack, size - slack
        self._firsts = offsets_of(-((spans.starts - spans.ends) // self._stride))

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def find(self, windows: Indices) -> Spans:
        span = np.searchsorted(self._firsts, windows, side="right") - 1
        number = windows - self._firsts[span]
        starts, ends = self._edges(span, number), self._edges(span, number + 1)
        return Spans(self._spans.shards[span], starts, ends)

    def take(self, windows: Indices) -> Ragged:
        found = self.find(windows)
        bounds = zip(found.shards.tolist(), found.starts.tolist(), found.ends.tolist(), strict=True)
        return Ragged.from_arrays([self.corpus.read(*bound) for bound in bounds], np.int32)

    def in_shard(self, shard: int) -> tuple[int, int]:
        """Return the index of the first window in a shard, and of the one after its last."""
        first, stop = self._firsts[np.searchsorted(self._spans.shards, [shard, shard + 1])]
        return int(first), int(stop)

    def _edges(self, span: Indices, number: Indices) -> Indices:
        """Return where window `number` of each span starts, or the span's end if there is none."""
        start, end = self._spans.starts[span], self._spans.ends[span]
        edges = np.minimum(start + number * self._stride, end)
        inner = (number > 0) & (edges < end)
        # A last window takes from the one before, rather than be only a few tokens long.
        edges[inner] = np.minimum(edges, end - self._stride // 2)[inner]
        if self._slack:
            shards = self._spans.shards[span]
            for row in np.flatnonzero(inner).tolist():
                edge = int(edges[row])
                near = self.corpus.sentence_starts(int(shards[row]), edge - self._slack, edge + 1)
                edges[row] = near[-1] if len(near) else edge
        return edges
