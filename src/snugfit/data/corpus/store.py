"""A corpus on disk: its manifest, and random access to its shards."""

from pathlib import Path
from typing import Any

import numpy as np

from snugfit.core.cache import hold
from snugfit.core.errors import UserError
from snugfit.core.examples import Indices
from snugfit.core.files import read_manifest
from snugfit.core.places import StoragePath, file_sizes
from snugfit.data.tokens.shard_cache import local_shard, shard_opener

FORMAT = 1
MANIFEST, SHARDS = "corpus.json", "shards"


def read_corpus_manifest(folder: StoragePath) -> dict[str, Any] | None:
    return read_manifest(folder / MANIFEST, FORMAT)


class Corpus:
    """A read-only token store of documents. Opening one reads only its manifest.

    A shard's "tokens" are its documents end to end, each followed by one separator. A place is an
    index into them.

    Attributes:
        tokens: The number of tokens of text, without the separators.
        sizes: [shards]. How many places each has.
    """

    def __init__(self, folder: StoragePath) -> None:
        hold(folder)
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
        self.shard = shard_opener(folder, self.shard_path)

    def shard_path(self, index: int) -> Path:
        """Return the local file that holds a shard. Every read goes through here."""
        entry = self._entries[index]
        path = local_shard(self.folder / SHARDS / entry["file"], entry["bytes"])
        self._check(entry, path.stat().st_size if path.exists() else None)
        return path

    def check_whole(self) -> None:
        """Check every shard's size, to find a lost one before a run reaches it."""
        sizes = file_sizes(self.folder / SHARDS)
        for entry in self._entries:
            self._check(entry, sizes.get(entry["file"]))

    def _check(self, entry: dict[str, Any], size: int | None) -> None:
        if size != entry["bytes"]:
            raise UserError(
                f"{self.folder / SHARDS / entry['file']} is missing or damaged. Copy it again, or "
                "run the store's prepare command again, which makes only what is lacking."
            )

    def sentence_starts(self, shard: int, start: int, end: int) -> Indices:
        """Return the positions in [start, end) where a sentence starts, in order."""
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
