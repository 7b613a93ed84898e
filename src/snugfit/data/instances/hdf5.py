"""NVIDIA's HDF5 schema: six gzip-compressed datasets, padded with zeros."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from snugfit.core.errors import UserError, listed
from snugfit.core.examples import Examples, Indices, Ragged, offsets_of
from snugfit.data.files.text_file import TextFile

_TYPES = {
    "input_ids": "i4",
    "input_mask": "i1",
    "segment_ids": "i1",
    "masked_lm_positions": "i4",
    "masked_lm_ids": "i4",
    "next_sentence_labels": "i1",
}
CHUNK_ROWS = 1024


def write_hdf5(path: Path, chunks: Iterable[Examples], rows: int, length: int, most: int) -> None:
    """Write one shard, padding each row to `length` tokens and `most` masked positions."""
    with path.open("w+b") as stream, h5py.File(stream, "w") as file:
        start = 0
        for examples in chunks:
            tokens = examples["tokens"]
            arrays = (
                _padded(tokens, length),
                _filled(tokens.lengths, length),
                _padded(examples["segments"], length),
                _padded(examples["positions"], most),
                _padded(examples["targets"], most),
                examples["pair"].values,
            )
            for (name, dtype), values in zip(_TYPES.items(), arrays, strict=True):
                if start == 0:
                    shape, chunk = (rows, *values.shape[1:]), values.shape
                    file.create_dataset(name, shape, dtype, chunks=chunk, compression="gzip")
                file[name][start : start + len(examples)] = values.astype(dtype)
            start += len(examples)


def hdf5_length(file: TextFile) -> int:
    with _datasets(file) as datasets:
        return datasets["input_ids"].shape[1]


def read_hdf5(file: TextFile) -> Iterator[Examples]:
    with _datasets(file) as datasets:
        for start in range(0, len(datasets["input_ids"]), 8 * CHUNK_ROWS):
            ids, real, segments, positions, targets, labels = (
                datasets[name][start : start + 8 * CHUNK_ROWS] for name in _TYPES
            )
            lengths = np.count_nonzero(real, axis=1)
            counts = np.logical_and.accumulate(positions != 0, axis=1).sum(1)
            columns = {
                "tokens": _unpadded(ids.astype(np.int32), lengths),
                "segments": _unpadded(segments.astype(np.uint8), lengths),
                "positions": _unpadded(positions.astype(np.int32), counts),
                "targets": _unpadded(targets.astype(np.int32), counts),
                "pair": Ragged.from_scalars(labels.ravel().astype(np.uint8)),
            }
            yield Examples(columns)


@contextmanager
def _datasets(file: TextFile) -> Iterator[Any]:
    with file.opened() as stream, h5py.File(stream, "r") as datasets:
        if missing := [name for name in _TYPES if name not in datasets]:
            raise UserError(
                f"{file.name} is not a BERT shard in NVIDIA's schema: it has no {listed(missing)}. "
                "Leave it out, or make shards with snugfit shards."
            )
        yield datasets


def _filled(lengths: Indices, width: int) -> NDArray[np.bool_]:
    return np.arange(width) < lengths[:, None]


def _padded(rows: Ragged, width: int) -> NDArray[np.int32]:
    table = np.zeros((len(rows), width), np.int32)
    table[_filled(rows.lengths, width)] = rows.values
    return table


def _unpadded(table: NDArray[Any], lengths: Indices) -> Ragged:
    return Ragged(table[_filled(lengths, table.shape[1])], offsets_of(lengths))
