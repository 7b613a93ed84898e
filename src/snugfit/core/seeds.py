"""Randomness as a pure function of a key, so that there is no random state to save or replay."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices, offsets_of, positions_in

Keys = NDArray[np.uint64]  # one random key for each row, which seeds every draw for that row
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def derive_seed(*key: int | str) -> int:
    """Hash a key into a 63-bit seed. Unlike with a sum, (1, 2) and (2, 1) are unrelated."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def row_keys(seed: int, rows: Indices) -> Keys:
    return _mix(np.uint64(derive_seed(seed)) + rows.astype(np.uint64) * _GOLDEN)


def draw(keys: Keys, purpose: str, counts: Indices) -> Indices:
    """Draw counts[i] random 63-bit integers for each key i, concatenated."""
    starts = np.repeat(_mix(keys ^ np.uint64(derive_seed(purpose))), counts)
    numbers = _mix(starts + positions_in(offsets_of(counts)).astype(np.uint64) * _GOLDEN)
    return (numbers >> np.uint64(1)).astype(np.int64)


def shuffled_within_rows(keys: Keys, purpose: str, counts: Indices) -> Indices:
    """Return indices that shuffle each row of a ragged array with these row lengths."""
    rows = np.repeat(np.arange(len(counts)), counts)
    return np.argsort(rows << 40 | draw(keys, purpose, counts) >> 23, kind="stable")


def permute(indices: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Map `indices` through a random permutation of range(size), without building it.

    A Feistel network permutes the next power of four; values that land past `size` go through it
    again until they fall inside ("cycle walking"), which keeps it one-to-one.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(derive_seed(seed, turn)) for turn in range(6)]
    values = indices.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & low_bits
        for key in keys:
            left, right = right, left ^ (_mix(right + key) & low_bits)
        values[outside] = (left << half) | right
        outside = values >= size
    return values.astype(np.int64)


def _mix(x: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply the SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
