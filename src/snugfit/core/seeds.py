"""Randomness as a pure function of a key, so that there is no random state to save or replay."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def derive_seed(*key: int | str) -> int:
    """A 63-bit seed. Hashed rather than added, so (1, 2) and (2, 1) have nothing in common."""
    digest = hashlib.blake2b("/".join(map(str, key)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def permute(indices: NDArray[np.int64], size: int, seed: int) -> NDArray[np.int64]:
    """Where a random permutation of range(size) sends `indices`, without building it.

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
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
