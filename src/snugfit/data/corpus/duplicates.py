"""Exact deduplication, with the documents' hashes in SQLite so that memory stays bounded."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Ragged
from snugfit.core.files import remove

_HASH_BYTES = 16
_SETUP = """
    PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -65536;
    CREATE TABLE seen (hash BLOB PRIMARY KEY) WITHOUT ROWID;
"""


def hashes_of(documents: list[bytes]) -> Ragged:
    joined = b"".join([hashlib.sha256(text).digest()[:_HASH_BYTES] for text in documents])
    return Ragged(np.frombuffer(joined, np.uint8), np.arange(len(documents) + 1) * _HASH_BYTES)


class HashIndex:
    """The set of hashes of the documents seen so far."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._insert = database.cursor().execute

    def add(self, rows: Examples) -> NDArray[np.bool_]:
        """Add each row's "hash", and return a mask of the rows that are new."""
        hashes = rows["hash"].values.view(f"V{_HASH_BYTES}").tolist()
        statement = "INSERT OR IGNORE INTO seen VALUES (?)"
        return np.array([self._insert(statement, (h,)).rowcount for h in hashes], bool)


@contextmanager
def scratch_index(path: Path) -> Iterator[HashIndex]:
    """Create a temporary index. It need not survive a crash, since the shards hold the hashes."""
    remove(path)
    try:
        with closing(sqlite3.connect(path, check_same_thread=False)) as database:
            database.executescript(_SETUP)
            yield HashIndex(database)
    except sqlite3.OperationalError as error:
        raise OSError(str(error)) from error
    finally:
        remove(path)
