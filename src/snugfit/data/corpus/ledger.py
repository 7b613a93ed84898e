"""The record of what a corpus already holds, and the only code that changes it.

Each shard carries receipts for the stretches of source that it was made from, and appears whole or
not at all. So the shards on disk are the record of progress, and there is no journal to keep in
step with them. A shard holds either whole files or one stretch of one file.

A store may be handed to others, so it keeps an alias in place of a source's address. In memory,
an alias is turned back into the address if the caller names that.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

import numpy as np

from snugfit.core.examples import Examples
from snugfit.core.files import PARTIAL, atomic_write, fingerprint, remove, write_json, writing
from snugfit.core.places import StoragePath, file_sizes, move
from snugfit.data.corpus.store import FORMAT, MANIFEST, SHARDS, read_corpus_manifest
from snugfit.data.tokens.arrow import map_shard, read_note, write_shard
from snugfit.data.tokens.shard_cache import local_shard


@dataclass(frozen=True)
class Counts:
    documents: int = 0
    tokens: int = 0
    divided: int = 0  # times that a very long document was cut in two
    skipped: dict[str, int] = field(default_factory=dict)  # by reason
    first_skipped: dict[str, int] = field(default_factory=dict)  # the line, by reason

    def __add__(self, later: Self) -> "Counts":
        reasons = self.skipped | later.skipped
        return Counts(
            self.documents + later.documents,
            self.tokens + later.tokens,
            self.divided + later.divided,
            {why: self.skipped.get(why, 0) + later.skipped.get(why, 0) for why in reasons},
            later.first_skipped | self.first_skipped,
        )


@dataclass(frozen=True)
class Receipt:
    """The record that a shard holds blocks [start, stop) of one source file."""

    address: str  # or its alias
    stamp: str  # a hash of the file's metadata and of how it was read
    opening: str  # a hash of its name, size and first bytes
    format: str
    start: int = 0
    stop: int = 0
    last: bool = False  # whether the file ends here
    counts: Counts = field(default_factory=Counts)


@dataclass(frozen=True)
class Shard:
    file: str
    receipts: tuple[Receipt, ...]
    sentences: int


class Ledger:
    """The index of a corpus's shards. The caller holds the folder's lock; threads may share it."""

    def __init__(
        self, folder: StoragePath, settings: dict[str, Any], addresses: Iterable[str] = ()
    ) -> None:
        self.folder, self._settings = folder, settings
        self._shards: dict[str, Shard] = {}
        known = {_alias(address): address for address in addresses}
        with writing(folder):
            for path in sorted((folder / SHARDS).glob("*")):
                if (shard := _read_shard(path)) is not None:
                    self._shards[shard.file] = shard
                elif path.suffix in (PARTIAL, ".arrow"):
                    remove(path)
        for receipt in (each for shard in self._shards.values() for each in shard.receipts):
            if not is_alias(receipt.address):  # as the first release wrote them
                known[_alias(receipt.address)] = receipt.address
        for file, shard in self._shards.items():
            receipts = (replace(r, address=known.get(r.address, r.address)) for r in shard.receipts)
            self._shards[file] = replace(shard, receipts=tuple(receipts))
        order = _in_order((read_corpus_manifest(folder) or {}).get("sources", ()), known)
        self._ranks = {address: rank for rank, address in enumerate(order)}
        self._drop_after_gaps()

    @property
    def shards(self) -> list[Shard]:
        """The shards, in an order that does not depend on when each was made."""
        return sorted(self._shards.values(), key=lambda shard: self._place(shard.receipts[0]))

    def _place(self, receipt: Receipt) -> tuple[int, str, int]:
        return self._ranks.get(receipt.address, len(self._ranks)), receipt.address, receipt.start

    def sources(self) -> dict[str, Receipt]:
        """Return one merged receipt for each source, by address."""
        merged: dict[str, Receipt] = {}
        for receipt in (receipt for shard in self.shards for receipt in shard.receipts):
            before = merged.get(receipt.address)
            counts = before.counts + receipt.counts if before else receipt.counts
            merged[receipt.address] = replace(receipt, start=0, counts=counts)
        return {receipt.address: receipt for receipt in sorted(merged.values(), key=self._place)}

    def rows(self, shard: Shard) -> Examples:
        place = self.folder / SHARDS / shard.file
        return map_shard(local_shard(place, place.stat().st_size))

    def commit(self, receipts: Sequence[Receipt], rows: Examples) -> None:
        content = hashlib.sha256()
        for name in ("tokens", "sentences"):
            content.update(rows[name].values.data)
            content.update(rows[name].offsets.data)
        stored = tuple(replace(receipt, address=_alias(receipt.address)) for receipt in receipts)
        origin = fingerprint([(receipt.address, receipt.start) for receipt in stored])
        file = f"{content.hexdigest()[:16]}-{origin[:12]}.arrow"
        shard = Shard(file, tuple(receipts), len(rows["sentences"].values))
        with atomic_write(self.folder / SHARDS / file) as aside:
            write_shard(aside, rows, asdict(replace(shard, receipts=stored)))
        self._shards[file] = shard

    def drop(self, addresses: Collection[str]) -> None:
        """Remove these sources, and keep the others that share a shard with them."""
        for shard in reversed(self.shards):
            keeps = [receipt.address not in addresses for receipt in shard.receipts]
            if all(keeps):
                continue
            kept = [receipt for receipt, keep in zip(shard.receipts, keeps, strict=True) if keep]
            if kept:
                sizes = [receipt.counts.documents for receipt in shard.receipts]
                self.commit(kept, self.rows(shard).take(np.flatnonzero(np.repeat(keeps, sizes))))
            self._remove(shard)

    def take_from(self, other: Self) -> None:
        """Move the whole sources of another ledger into this one, in place of their old text."""
        whole = {address for address, receipt in other.sources().items() if receipt.last}
        self.drop(whole)
        for shard in other.shards:
            if shard.receipts[0].address in whole:
                with writing(self.folder):
                    move(other.folder / SHARDS / shard.file, self.folder / SHARDS / shard.file)
                self._shards[shard.file] = shard

    def _drop_after_gaps(self) -> None:
        """Remove shards until each source has one unbroken run of blocks, held once.

        A gap is a lost shard. A repeat is what `drop` leaves if it is killed half way.
        """
        reached: dict[str, int] = defaultdict(int)
        for shard in sorted(self.shards, key=lambda shard: len(shard.receipts)):
            if all(receipt.start == reached[receipt.address] for receipt in shard.receipts):
                reached.update({receipt.address: receipt.stop for receipt in shard.receipts})
            else:
                self._remove(shard)

    def _remove(self, shard: Shard) -> None:
        with writing(self.folder):
            remove(self.folder / SHARDS / shard.file)
        del self._shards[shard.file]

    def publish(self) -> None:
        """Write the manifest, which lists the shards of the sources that were read to the end."""
        whole = {address for address, receipt in self.sources().items() if receipt.last}
        entries: list[dict[str, Any]] = []
        total, sentences, sizes = Counts(), 0, file_sizes(self.folder / SHARDS)
        for shard in self.shards:
            counts = sum((receipt.counts for receipt in shard.receipts), Counts())
            if counts.documents and shard.receipts[0].address in whole:
                places = counts.tokens + counts.documents
                entries.append({"file": shard.file, "places": places, "bytes": sizes[shard.file]})
                total, sentences = total + counts, sentences + shard.sentences
        manifest = {
            "format": FORMAT,
            "settings": self._settings,
            "fingerprint": fingerprint([entry["file"].split("-")[0] for entry in entries]),
            "documents": total.documents,
            "sentences": sentences,
            "tokens": total.tokens,
            "sources": list(map(_alias, self.sources())),
            "shards": entries,
        }
        write_json(self.folder / MANIFEST, manifest)


def is_alias(address: str) -> bool:
    return "/" not in address


def _alias(address: str) -> str:
    """Return a source's file name and a hash of its address. A URL's query may hold a secret."""
    name = address.partition("?")[0].rpartition("/")[2].rpartition("@")[2]
    return address if is_alias(address) else f"{name}#{fingerprint(address)[:12]}"


def _in_order(listed: Sequence[str], known: Mapping[str, str]) -> list[str]:
    """Put new sources among the `listed` aliases: by address, as far as the addresses are known."""
    order, new = [], deque(sorted(known[alias] for alias in known.keys() - set(listed)))
    for alias in listed:
        while new and alias in known and new[0] < known[alias]:
            order.append(new.popleft())
        order.append(known.get(alias, alias))
    return [*order, *new]


def _read_shard(path: StoragePath) -> Shard | None:
    note = read_note(path)
    if note is None or note["file"] != path.name:
        return None
    receipts = (Receipt(**r | {"counts": Counts(**r["counts"])}) for r in note["receipts"])
    return Shard(path.name, tuple(receipts), note["sentences"])
