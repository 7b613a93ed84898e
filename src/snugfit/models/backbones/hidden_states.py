"""The outputs of an encoder's frozen layers, computed once for each sequence and kept on disk."""

import hashlib
import sqlite3
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.core.console import log
from snugfit.core.examples import Ragged
from snugfit.core.nests import map_leaves
from snugfit.core.packed import Packed, pack
from snugfit.models.backbones.layers import Layers

# An exclusive lock lets the write-ahead log work on a network drive too.
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS states (sequence BLOB PRIMARY KEY, hidden BLOB);
"""


class HiddenStates:
    """A map from a batch on the CPU to the pass that starts above the `depth` frozen layers.

    Those run without dropout, so a sequence's states follow from its tokens, which are the key.
    The warm start, training and validation thus share the states, and no task knows of them.

    Attributes:
        is_growing: Whether new states are stored. Once `most_bytes` are, the rest are recomputed.
    """

    def __init__(
        self, encode: Callable[..., Tensor], depth: int, file: Path, most_bytes: float
    ) -> None:
        self._encode, self._depth, self.is_growing = encode, depth, True
        self._database = sqlite3.connect(file)
        self._database.executescript(_SCHEMA)
        self._database.execute(f"PRAGMA max_page_count = {max(int(most_bytes) // 16384, 1)}")

    def __call__(self, batch: Packed) -> Layers:
        offsets = batch.offsets.numpy()
        inputs = [
            Ragged(x.numpy(), offsets) for x in (batch.tokens, batch.segments) if x is not None
        ]
        keys = [_key(*parts) for parts in zip(*(column.rows() for column in inputs), strict=True)]
        states = list(map(self._read, keys))
        if missing := [n for n, found in enumerate(states) if found is None]:
            computed = self._compute([column.take(np.array(missing)) for column in inputs])
            for n, row in zip(missing, computed, strict=True):
                states[n] = row.tobytes()
            self._write([(keys[n], states[n]) for n in missing])
        hidden = torch.frombuffer(bytearray().join(states), dtype=torch.float32)
        return Layers(self._depth, hidden=hidden.view(len(batch.tokens), -1))

    def close(self) -> None:
        self._database.close()

    @torch.no_grad()
    def _compute(self, inputs: list[Ragged]) -> list[np.ndarray]:
        batch = map_leaves(pack(*inputs), np.ndarray, torch.from_numpy)
        hidden = self._encode(batch, False, Layers(stop=self._depth))
        return Ragged(hidden.float().numpy(), inputs[0].offsets).rows()

    def _read(self, key: bytes) -> Any:
        found = self._database.execute("SELECT hidden FROM states WHERE sequence = ?", [key])
        return next(found, [None])[0]

    def _write(self, rows: list[tuple[bytes, bytes]]) -> None:
        if not self.is_growing:
            return
        try:
            with self._database:
                self._database.executemany("INSERT OR IGNORE INTO states VALUES (?, ?)", rows)
        except sqlite3.OperationalError:
            self.is_growing = False
            log.info(
                "The cache has no room for more outputs of the frozen layers, so the rest are "
                "computed each time. SNUGFIT_CACHE and SNUGFIT_CACHE_GB set its place and size."
            )


def _key(*inputs: np.ndarray) -> bytes:
    """Hash a sequence with the precision, since training may be in 16 bits and scoring not."""
    precision = b"16" if torch.is_autocast_enabled("cpu") else b"32"
    return hashlib.sha256(b"".join([precision, *(x.tobytes() for x in inputs)])).digest()
