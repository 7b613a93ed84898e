"""Tokenized examples as ragged numpy arrays, which stores hold and batches are cut from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

Indices = NDArray[np.int64]


def offsets_of(lengths: NDArray[Any]) -> Indices:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def positions_in(offsets: Indices) -> Indices:
    """Return each value's index within its own row: offsets [0, 2, 5] give [0, 1, 0, 1, 2]."""
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], np.diff(offsets))


@dataclass(frozen=True)
class Ragged:
    """Concatenated rows of varying length. Row i is values[offsets[i]:offsets[i + 1]]."""

    values: NDArray[Any]
    offsets: Indices

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[float]], dtype: DTypeLike) -> Self:
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return cls(np.fromiter(chain.from_iterable(rows), dtype, offsets[-1]), offsets)

    @classmethod
    def from_arrays(cls, rows: Sequence[NDArray[Any]], dtype: DTypeLike) -> Self:
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
        return cls(np.concatenate(rows).astype(dtype), offsets)

    @classmethod
    def from_scalars(cls, values: NDArray[Any]) -> Self:
        return cls(values, np.arange(len(values) + 1))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.values for part in parts]), offsets_of(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Indices:
        return np.diff(self.offsets)

    def rows(self) -> list[NDArray[Any]]:
        return [self.values[start:end] for start, end in pairwise(self.offsets.tolist())]

    def take(self, rows: Indices) -> Self:
        """Copy the given rows and read no others, since the arrays may be memory-mapped."""
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        offsets = offsets_of(lengths)
        return type(self)(self.values[np.repeat(starts, lengths) + positions_in(offsets)], offsets)


@dataclass(frozen=True)
class Examples:
    """Named columns with the same number of rows. "tokens" is always one; a task adds the rest."""

    columns: dict[str, Ragged]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls({name: Ragged.join([part[name] for part in parts]) for name in parts[0].columns})

    def __len__(self) -> int:
        return len(self["tokens"])

    def __getitem__(self, name: str) -> Ragged:
        return self.columns[name]

    @property
    def tokens(self) -> int:
        return len(self["tokens"].values)

    def take(self, rows: Indices) -> Self:
        return type(self)({name: column.take(rows) for name, column in self.columns.items()})


def side_by_side(*parts: Ragged | tuple[int, ...]) -> Ragged:
    """Concatenate the parts row by row. A tuple is repeated in every row."""
    rows = next(len(part) for part in parts if isinstance(part, Ragged))
    columns = [part if isinstance(part, Ragged) else _repeated(part, rows) for part in parts]
    order: Indices = np.arange(len(columns) * rows).reshape(len(columns), rows).T.ravel()
    pieces = Ragged.join(columns).take(order)
    return Ragged(pieces.values.astype(np.int32), pieces.offsets[:: len(columns)])


def _repeated(tokens: tuple[int, ...], rows: int) -> Ragged:
    values = np.tile(np.array(tokens, np.int32), rows)
    return Ragged(values, offsets_of(np.full(rows, len(tokens))))
