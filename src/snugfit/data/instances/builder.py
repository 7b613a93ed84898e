"""Building sentence pairs from documents as Google's BERT does, and NVIDIA's and LDDL's tools.

A pair holds only its segments' positions, so that pairs can be shuffled before any is read.
"""

import random
from array import array
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices, Ragged
from snugfit.core.seeds import derive_seed, row_keys
from snugfit.data.corpus.store import Corpus

# Each segment's shard, start and end; 1 if the second is random; and the tokens cut off to fit.
PAIR = np.dtype(
    [("a", np.uint32, 3), ("b", np.uint32, 3), ("random", np.uint32), ("cut", np.uint32)]
)
_TRIES = 10


@dataclass(frozen=True)
class PairBuilder:
    corpus: Corpus
    budget: int  # tokens of text in a pair
    short_share: float  # of documents that aim at a shorter, random length
    eval_share: float
    seed: int

    def pairs(self, shard: int, turn: int, held_out: bool) -> NDArray[np.void]:
        """Build pairs in one pass over a shard's held-out documents, or over its others."""
        rng = random.Random(derive_seed(self.seed, "pairs", self.budget, shard, turn, held_out))
        documents = self._documents(shard, held_out)
        made = array("I")
        for document in documents.tolist():
            for pair in self._pairs_of(shard, document, documents, held_out, rng):
                made.extend(pair)
        return np.array(made, np.uint32).view(PAIR)

    def _documents(self, shard: int, held_out: bool) -> Indices:
        numbers = np.arange(len(self.corpus.shard(shard)))
        keys = row_keys(derive_seed(self.seed, "held", shard), numbers)
        return numbers[(keys / 2.0**64 < self.eval_share) == held_out]

    def _edges(self, shard: int, document: int) -> list[int]:
        """Return where each of a document's sentences starts, and where the last ends."""
        start, end = self.corpus.shard(shard)["tokens"].offsets[document : document + 2].tolist()
        sentences = self.corpus.shard(shard)["sentences"]
        within = sentences.values[sentences.offsets[document] : sentences.offsets[document + 1]]
        return [*(within.astype(np.int64) + start).tolist(), end - 1]

    def _pairs_of(
        self, shard: int, document: int, documents: Indices, held_out: bool, rng: random.Random
    ) -> Iterator[tuple[int, ...]]:
        edges, first = self._edges(shard, document), 0
        target = rng.randint(2, self.budget) if rng.random() < self.short_share else self.budget
        while first < len(edges) - 1:
            stop = _edge_after(edges, first, target)
            middle = rng.randint(first + 1, max(stop - 1, first + 1))
            a, b = (shard, edges[first], edges[middle]), (shard, edges[middle], edges[stop])
            is_random = middle == stop or rng.random() < 0.5
            if is_random:
                other_shard, other = self._other(shard, document, documents, held_out, rng)
                start = rng.randrange(len(other) - 1)
                end = _edge_after(other, start, target - (a[2] - a[1]))
                b = other_shard, other[start], other[end]
            keep_a, keep_b = _fitted(a[2] - a[1], b[2] - b[1], self.budget)
            cut = a[2] - a[1] + b[2] - b[1] - keep_a - keep_b
            yield *_trimmed(*a, keep_a, rng), *_trimmed(*b, keep_b, rng), is_random, cut
            first = middle if is_random else stop  # sentences that were not used come again

    def _other(
        self, shard: int, document: int, documents: Indices, held_out: bool, rng: random.Random
    ) -> tuple[int, list[int]]:
        """Pick another document, from this shard if it has one; failing that, the same one."""
        found = shard, document
        for _ in range(_TRIES):
            if found != (shard, document):
                break
            if len(documents) > 1:
                found = shard, int(documents[rng.randrange(len(documents))])
            else:
                far = rng.randrange(len(self.corpus.sizes))
                if len(others := self._documents(far, held_out)):
                    found = far, int(others[rng.randrange(len(others))])
        return found[0], self._edges(*found)


def _edge_after(edges: list[int], first: int, tokens: int) -> int:
    """Return the edge where sentences from `first` on (at least one) reach `tokens`, or end."""
    return min(bisect_left(edges, edges[first] + tokens, first + 1), len(edges) - 1)


def _fitted(a: int, b: int, budget: int) -> tuple[int, int]:
    """Return the lengths after longest-first truncation. On a tie the second loses a token."""
    keep_a = min(a, max(budget - b, budget - budget // 2))
    return keep_a, min(b, budget - keep_a)


def _trimmed(shard: int, start: int, end: int, keep: int, rng: random.Random) -> tuple[int, ...]:
    """Trim a segment to `keep` tokens, dropping each from the front or the back at random."""
    start += rng.getrandbits(end - start - keep).bit_count()
    return shard, start, start + keep


def read_segments(corpus: Corpus, places: NDArray[np.uint32]) -> Ragged:
    return Ragged.from_arrays([corpus.read(*place) for place in places.tolist()], np.int32)
