"""Nearly equal texts with different labels, among any number of rows, by MinHash (Broder 1997)."""

import heapq
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.data.dataset.judgements import text_key
from snugfit.data.schema.rows import as_pair

LEAST_SIMILARITY = 0.8
_GRAM = 4  # characters
_BANDS, _BAND_HASHES = 8, 5  # a pair at that similarity shares a band 96 times in 100
_LONGEST = 20_000  # the characters of a text that are compared
_RNG = np.random.default_rng(0)
_GRAM_FACTORS = _RNG.integers(1 << 63, size=_GRAM, dtype=np.uint64)
_FACTORS = _RNG.integers(1 << 63, size=(_BANDS * _BAND_HASHES, 1), dtype=np.uint64) * 2 + 1
# Each row is compared with the first in its bucket, so the work stays linear in the rows.
_CANDIDATES = """
SELECT first, second, a.texts, b.texts FROM (
    SELECT DISTINCT first, place AS second FROM buckets JOIN (
        SELECT bucket, min(place) AS first FROM buckets GROUP BY bucket
        HAVING min(label) < max(label)
    ) USING (bucket)
) JOIN rows a ON a.place = first JOIN rows b ON b.place = second WHERE a.label != b.label
"""


class Pair(NamedTuple):
    similarity: float  # the Jaccard index of their character 4-grams; of pairs, the lower one
    first: int
    second: int


def conflicting_pairs(
    rows: Iterable[tuple[int, tuple[str, ...], str]], most: int
) -> tuple[list[Pair], int]:
    """Return the `most` alike pairs among rows of (place, texts, label), and how many there are."""
    count = 0

    def pairs(scratch: sqlite3.Connection) -> Iterator[Pair]:
        nonlocal count
        for first, second, *stored in scratch.execute(_CANDIDATES):
            if (alike := min(map(similarity, *map(json.loads, stored)))) >= LEAST_SIMILARITY:
                count += 1
                yield Pair(alike, first, second)

    with closing(sqlite3.connect("")) as scratch:
        scratch.execute("CREATE TABLE rows (place INTEGER PRIMARY KEY, texts, label)")
        scratch.execute("CREATE TABLE buckets (bucket, place, label)")
        for place, texts, label in rows:
            texts, key = tuple(text[:_LONGEST] for text in as_pair(texts)), text_key(label)
            scratch.execute("INSERT INTO rows VALUES (?, ?, ?)", (place, json.dumps(texts), key))
            entries = ((bucket, place, key) for bucket in _buckets(texts))
            scratch.executemany("INSERT INTO buckets VALUES (?, ?, ?)", entries)
        found = heapq.nsmallest(most, pairs(scratch), lambda x: (-x.similarity, x.first, x.second))
    return found, count


def similarity(one: str, other: str) -> float:
    grams = [set(_grams(text).tolist()) for text in (one, other)]
    return len(grams[0] & grams[1]) / len(grams[0] | grams[1])


def _grams(text: str) -> NDArray[Any]:
    """Hash each run of characters, whatever their case and spacing."""
    plain = " ".join(text.casefold().split()).ljust(_GRAM)
    codes = np.frombuffer(plain.encode("utf-32-le"), np.uint32).astype(np.uint64)
    hashes = np.correlate(codes, _GRAM_FACTORS)
    return hashes ^ (hashes >> 29)


def _buckets(texts: tuple[str, ...]) -> list[int]:
    """Return a hash for each band. That of a pair takes in both texts, so both must be alike."""
    bands = np.zeros(_BANDS, np.uint64)
    for text in texts:
        least = (_FACTORS * _grams(text)).min(1)
        bands = bands * _FACTORS[0] + least.reshape(_BANDS, -1).sum(1)
    return bands.view(np.int64).tolist()
