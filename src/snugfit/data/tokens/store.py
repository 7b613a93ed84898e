"""The token store: immutable, memory-mapped Arrow shards, committed by a manifest."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from snugfit.core.errors import UserError
from snugfit.core.examples import Examples, Indices, offsets_of
from snugfit.core.files import read_manifest, write_json
from snugfit.core.places import StoragePath, file_sizes
from snugfit.data.tokens.arrow import write_shard
from snugfit.data.tokens.batching import in_batches
from snugfit.data.tokens.shard_cache import local_shard, shard_opener

FORMAT = 1
_MANIFEST = "manifest.json"
_SHARD_TOKENS = 1 << 22  # a shard is built in memory


class Store:
    """Random access to encoded rows, in memory that does not grow with their number."""

    def __init__(self, folder: StoragePath, manifest: dict[str, Any]) -> None:
        self.folder = folder
        self.tokens: int = sum(shard["tokens"] for shard in manifest["shards"])
        self.fingerprint: str = manifest["fingerprint"]
        self.cut_rows: int = manifest["cut_rows"]
        self.vocabulary: Indices = np.array(manifest["vocabulary"], np.int64)  # the ids that occur
        self._files = [(shard["file"], shard["bytes"]) for shard in manifest["shards"]]
        self._starts = offsets_of(np.array([shard["rows"] for shard in manifest["shards"]]))
        self._shard = shard_opener(folder, self.shard_path)

    @classmethod
    def open(cls, folder: StoragePath) -> Self | None:
        """Open a store, or return None unless the folder holds a complete one."""
        manifest = read_manifest(folder / _MANIFEST, FORMAT)
        if manifest is None:
            return None
        sizes = file_sizes(folder)
        whole = all(sizes.get(shard["file"]) == shard["bytes"] for shard in manifest["shards"])
        return cls(folder, manifest) if whole else None

    @classmethod
    def at(cls, folder: StoragePath) -> Self:
        """Open a store that was complete a moment ago, or raise a UserError."""
        if (store := cls.open(folder)) is None:
            raise UserError(f"{folder} has gone since it was made. Run the same command again.")
        return store

    def __len__(self) -> int:
        return int(self._starts[-1])

    def shard_path(self, index: int) -> Path:
        """Return the local file that holds a shard. Every read goes through here."""
        name, size = self._files[index]
        return local_shard(self.folder / name, size)

    def take(self, rows: Indices) -> Examples:
        """Read these rows, in this order."""
        shards = np.searchsorted(self._starts, rows, side="right") - 1
        parts = [
            self._shard(index).take(rows[shards == index] - self._starts[index])
            for index in np.unique(shards).tolist()
        ]
        if len(parts) == 1:
            return parts[0]
        return Examples.join(parts).take(np.argsort(np.argsort(shards, kind="stable")))

    def chunks(self, rows: Indices | None = None, size: int = 1024) -> Iterator[Examples]:
        """Yield these rows, or else all rows, `size` at a time."""
        total = len(self if rows is None else rows)
        for start in range(0, total, size):
            places = np.arange(start, min(start + size, total))
            yield self.take(places if rows is None else rows[places])


def write_store(
    folder: Path, chunks: Iterable[Examples], key: str, shard_tokens: int = _SHARD_TOKENS
) -> None:
    """Write rows as a new store. `key` is the fingerprint of what they were made from."""
    folder.mkdir(parents=True)
    shards: list[dict[str, Any]] = []
    vocabulary = np.zeros(0, np.int64)
    cut_rows = 0
    for examples in map(Examples.join, in_batches(chunks, shard_tokens, lambda x: x.tokens)):
        path = folder / f"{len(shards):06d}.arrow"
        write_shard(path, examples)
        sizes = {"rows": len(examples), "tokens": examples.tokens, "bytes": path.stat().st_size}
        shards.append({"file": path.name, **sizes})
        vocabulary = np.union1d(vocabulary, np.flatnonzero(np.bincount(examples["tokens"].values)))
        if "cut" in examples.columns:
            cut_rows += int(examples["cut"].values.sum())
    summary = {"cut_rows": cut_rows, "shards": shards, "vocabulary": vocabulary.tolist()}
    write_json(folder / _MANIFEST, {"format": FORMAT, "fingerprint": key, **summary})
