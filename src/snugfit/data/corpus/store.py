"""A corpus on disk: its manifest, and random access to its shards."""

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.core.errors import UserError
from snugfit.core.examples import Examples, Indices
from snugfit.core.files import read_manifest
from snugfit.data.arrow import OPEN_SHARDS, map_shard

FORMAT = 1
MANIFEST, SHARDS = "corpus.json", "shards"


def read_corpus_manifest(folder: Path) -> dict[str, Any] | None:
    return read_manifest(folder / MANIFEST, FORMAT)


class Corpus:
    """Opening one reads its manifest alone.

    A shard's "tokens" are its documents end to end, each followed by one separator. A place is an
    index into them.

    Attributes:
        tokens: Of text, so without the separators.
        sizes: [shards]. How many places each has.
    """

    def __init__(self, folder: Path) -> None:
        manifest = read_corpus_manifest(folder)
        if manifest is None:
            raise UserError(
                f"{folder} is not a token store. Make one: snugfit prepare TEXT --out STORE"
            )
        if not manifest["shards"]:
            raise UserError(f"The store {folder} is not finished. Run its prepare command again.")
        self.folder = folder
        self.fingerprint: str = manifest["fingerprint"]
        self.documents: int = manifest["documents"]
        self.sentences: int = manifest["sentences"]
        self.tokens: int = manifest["tokens"]
        self._entries: list[dict[str, Any]] = manifest["shards"]
        self.sizes = np.array([entry["places"] for entry in self._entries], np.int64)
        self.shard = lru_cache(OPEN_SHARDS)(self._map)

    def shard_path(self, index: int) -> Path:
        """The local file that holds a shard. Every read goes through here."""
        return Path(self._checked(self._entries[index]))

    def check_whole(self) -> None:
        """Find a lost shard now, rather than on the day that a run reaches it."""
        for entry in self._entries:
            self._checked(entry)

    def _checked(self, entry: dict[str, Any]) -> str:
        path = f"{self.folder}/{SHARDS}/{entry['file']}"  # a Path would cost more than the stat
        with suppress(OSError):
            if os.stat(path).st_size == entry["bytes"]:  # noqa: PTH116
                return path
        raise UserError(
            f"{path} is missing or damaged. Copy it again, or run the store's prepare command "
            "again, which makes only what is lacking."
        )

    def _map(self, index: int) -> Examples:
        return map_shard(self.shard_path(index))

    def sentence_starts(self, shard: int, start: int, end: int) -> Indices:
        """The places in [start, end) where a sentence starts, in order."""
        examples = self.shard(shard)
        documents, sentences = examples["tokens"].offsets, examples["sentences"]
        first, stop = np.searchsorted(documents, [start + 1, end]).tolist()
        edges = sentences.offsets[first - 1 : stop + 1]
        shifts = np.repeat(documents[first - 1 : stop], np.diff(edges))
        places = sentences.values[edges[0] : edges[-1]] + shifts
        return places[slice(*np.searchsorted(places, [start, end]))]

    def document_at(self, shard: int, places: Any) -> Any:
        return np.searchsorted(self.shard(shard)["tokens"].offsets, places, side="right") - 1

    def read(self, shard: int, start: int, end: int) -> Indices:
        return self.shard(shard)["tokens"].values[start:end]
