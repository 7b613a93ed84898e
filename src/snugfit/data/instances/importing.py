"""Importing HDF5 and LDDL shards as token stores, since neither format can read a single row."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from snugfit.core.cache import cached
from snugfit.core.console import progress
from snugfit.core.errors import UserError
from snugfit.core.examples import Examples
from snugfit.core.files import fingerprint
from snugfit.data.files.text_file import TextFile
from snugfit.data.instances import hdf5, lddl
from snugfit.data.raw.sources import stamp
from snugfit.data.tokens.store import FORMAT, Store, write_store

_HDF5, _PARQUET = re.compile(r"\.(hdf5|h5)$"), re.compile(r"\.parquet(_\d+)?$")


def instance_files(files: Sequence[TextFile]) -> list[TextFile]:
    """Select the files that are HDF5 or LDDL shards. A Parquet file may also be raw text."""
    tables = [file for file in files if _PARQUET.search(file.path)]
    found = [file for file in files if _HDF5.search(file.path)]
    return found + tables if tables and lddl.is_lddl(tables[0]) else found


def by_length(files: Sequence[TextFile]) -> dict[int, list[TextFile]]:
    """Group files by sequence length, which is that of the longest row in their folder."""
    folders: dict[PurePosixPath, list[TextFile]] = defaultdict(list)
    groups: dict[int, list[TextFile]] = defaultdict(list)
    for file in files:
        folders[PurePosixPath(file.path).parent].append(file)
    for inside in folders.values():
        measure = hdf5.hdf5_length if _HDF5.search(inside[0].path) else lddl.lddl_length
        groups[max(map(measure, inside))] += inside
    return dict(sorted(groups.items()))


def is_held_out(file: TextFile) -> bool:
    """Whether a file is a test shard, which NVIDIA names CORPUS_test_N.hdf5."""
    return bool(re.search(r"(^|[_-])test[_-]", PurePosixPath(file.path).name))


def import_instances(files: Sequence[TextFile], tokenizer: Any) -> Store:
    ids, start, end = tokenizer.get_vocab(), tokenizer.cls_token_id, tokenizer.sep_token_id

    def chunks() -> Iterator[Examples]:
        names: set[str] = set()
        with progress("Importing shards", len(files), "files") as advance:
            for file in files:
                is_hdf5 = _HDF5.search(file.path)
                parts = hdf5.read_hdf5(file) if is_hdf5 else lddl.read_lddl(file, ids, start, end)
                for examples in parts:
                    names = names or set(examples.columns)
                    if names != set(examples.columns):
                        raise UserError(
                            f"Only one of {files[0].name} and {file.name} holds masks. "
                            "Train on one kind."
                        )
                    _check(file, examples, len(tokenizer), start)
                    yield examples
                advance(1)

    def build(path: Path) -> None:
        write_store(path, chunks(), fingerprint([file.digest() for file in files]))

    key = fingerprint([(file.address, stamp(file)) for file in files], ids)
    return cached(f"stores/{FORMAT}-{key}", Store.open, build)


def _check(file: TextFile, examples: Examples, tokens: int, start: int) -> None:
    rows = examples["tokens"]
    broken = not rows.lengths.all() or examples["segments"].values.max(initial=0) > 1
    ids = rows.values
    if "targets" in examples.columns:
        positions, targets = examples["positions"], examples["targets"]
        broken |= not np.array_equal(positions.offsets, targets.offsets)
        broken |= bool((positions.values >= np.repeat(rows.lengths, positions.lengths)).any())
        ids = np.concatenate([ids, targets.values])
    if broken or ids.min() < 0 or examples["pair"].values.max() > 1:
        raise UserError(f"{file.name} has rows whose parts do not agree. Make it again.")
    if ids.max() >= tokens or (rows.values[rows.offsets[:-1]] != start).any():
        raise UserError(
            f"{file.name} was made with another tokenizer: its rows start with token {ids[0]} and "
            f"hold tokens up to {ids.max():,}, where this one starts with {start} and has "
            f"{tokens:,}.\nPass the right one as --tokenizer, with a model that knows it."
        )
