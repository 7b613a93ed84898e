"""Rows copied to the cache, so that they need not be filtered out of the data again."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Self

from snugfit.core.cache import cache_folder, cached, local_copy
from snugfit.core.files import file_digest, read_manifest, write_json
from snugfit.core.places import place_of
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.schema.rows import Row

_FORMAT = 1


@dataclass(frozen=True)
class CachedRows:
    folder: Path

    @classmethod
    def at(cls, address: str) -> Self:
        return cls(local_copy(place_of(address)))

    def count(self) -> int:
        with (self.folder / "rows.jsonl").open("rb") as lines:
            return sum(1 for _ in lines)

    def __iter__(self) -> Iterator[Row]:
        with (self.folder / "rows.jsonl").open(encoding="utf-8") as file:
            for line in file:
                yield row_from_json(json.loads(line))


def row_from_json(cells: Sequence[Any]) -> Row:
    return Row(tuple(cells[0]), *cells[1:])


def keep(rows: Labelled) -> CachedRows:
    """Copy one side of a split to the cache, unless it is there already."""

    def checked() -> Iterator[Row]:
        yield from rows
        rows.source.check_unchanged()

    return cache_rows(rows.fingerprint, checked())


def caching_held_out(rows: Labelled) -> Iterator[Row]:
    """Yield the training rows, and cache the held-out ones on the way to save `keep` a pass."""
    with TemporaryFile("w+", encoding="utf-8", dir=cache_folder()) as rest:
        for row, is_held in rows.both_sides():
            if is_held:
                rest.write(json.dumps(row) + "\n")
            else:
                yield row
        rows.source.check_unchanged()
        rest.seek(0)
        held_out = replace(rows, is_held_out=True)
        cache_rows(held_out.fingerprint, map(row_from_json, map(json.loads, rest)))


def cache_rows(key: str, rows: Iterable[Row]) -> CachedRows:
    """Cache rows under `key`, which must identify them. They are read only on a cache miss."""

    def load(folder: Path) -> CachedRows | None:
        manifest, path = read_manifest(folder / "rows.json", _FORMAT), folder / "rows.jsonl"
        whole = manifest and path.is_file() and file_digest(path) == manifest["sha256"]
        return CachedRows(folder) if whole else None

    def build(folder: Path) -> None:
        folder.mkdir()
        with (folder / "rows.jsonl").open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
        digest = file_digest(folder / "rows.jsonl")
        write_json(folder / "rows.json", {"format": _FORMAT, "sha256": digest})

    return cached(f"rows/{_FORMAT}-{key}", load, build)
