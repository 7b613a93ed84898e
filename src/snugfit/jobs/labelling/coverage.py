"""Choosing rows that stand for many others: greedy facility location, weighted by uncertainty."""

import heapq
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NEIGHBOURS = 128  # the most rows that one can stand for
_BLOCK_NUMBERS = 1 << 22


def covering(vectors: NDArray[Any], weights: NDArray[Any], count: int) -> list[int]:
    """Pick rows one by one, each adding most to the weighted cosines of all to their nearest pick.

    A row's gain can only fall as others are picked, so it is computed again only when it comes to
    the top (Minoux 1978, "lazy greedy").
    """
    nearest, cosines = _neighbours(vectors)
    covered, picks = np.zeros(len(vectors), np.float32), list[int]()

    def entry(row: int) -> tuple[float, int]:
        gains = np.maximum(cosines[row] - covered[nearest[row]], 0)
        return -float(gains @ weights[nearest[row]]), row

    heap = sorted(map(entry, range(len(vectors))))
    while heap and len(picks) < count:
        fresh = entry(row := heapq.heappop(heap)[1])
        if heap and fresh > heap[0]:
            heapq.heappush(heap, fresh)
        else:
            picks.append(row)
            covered[nearest[row]] = np.maximum(covered[nearest[row]], cosines[row])
    return picks


def _neighbours(vectors: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each row's nearest rows, itself included, and their cosines once centred."""
    units = vectors - vectors.mean(0)
    units /= np.maximum(np.linalg.norm(units, axis=1, keepdims=True), 1e-12)
    size, step = min(_NEIGHBOURS, len(units)), max(_BLOCK_NUMBERS // len(units), 1)
    nearest, cosines = [], []
    for start in range(0, len(units), step):
        block = units[start : start + step] @ units.T
        nearest.append(np.argpartition(block, -size)[:, -size:].copy())
        cosines.append(np.take_along_axis(block, nearest[-1], 1))
    return np.concatenate(nearest), np.concatenate(cosines)
