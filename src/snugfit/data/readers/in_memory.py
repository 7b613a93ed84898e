"""Rows that come as Python objects: a list of dicts, a DataFrame or a `datasets.Dataset`."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from snugfit.core.errors import UserError
from snugfit.data.files.file_table import Record, as_record, check_width, keys_of, with_class_names

_CHUNK_CELLS = 1 << 22


@dataclass(frozen=True)
class InMemory:
    rows: Callable[[], Iterable[Any]]
    name = "the data"
    format = "in memory"

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return keys_of(self.name, self.records())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, record in self.records():
            digest.update(json.dumps(record, default=_json_default).encode())
        return digest.hexdigest()

    def place(self, number: int) -> str:
        return f"{self.name}, row {number}"

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, row in enumerate(self.rows(), 1):
            if (record := as_record(row)) is None:
                raise UserError(
                    f"{self.place(number)}: expected a dict such as "
                    f'{{"text": "...", "label": "..."}}, found a {type(row).__name__}.'
                )
            yield number, {str(key): value for key, value in record.items()}


def _json_default(value: Any) -> Any:
    """Return a JSON stand-in for a value. A repr would not do, as it may show a memory address."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def python_rows(data: Any) -> Iterator[Any]:
    if hasattr(data, "itertuples"):  # a DataFrame, whose missing values take several forms
        columns = list(data.columns)
        check_width(InMemory.name, len(columns))
        step = min(4096, _CHUNK_CELLS // max(len(columns), 1))
        for start in range(0, len(data), step):
            part = data.iloc[start : start + step]
            cells = part.to_numpy(dtype=object, copy=True)
            cells[part.isna().to_numpy(dtype=bool)] = None
            yield from (dict(zip(columns, row, strict=True)) for row in cells.tolist())
        return
    features = getattr(data, "features", None) or {}  # of a datasets.Dataset
    items = {key: getattr(feature, "feature", feature) for key, feature in features.items()}
    names = {key: item.names for key, item in items.items() if hasattr(item, "names")}
    for row in data:
        yield with_class_names(row, names) if names else row
