"""Rows that come as Python objects: a list of dicts, a DataFrame or a `datasets.Dataset`."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from snugfit.core.errors import UserError
from snugfit.data.files.file_table import Record, keys_of, with_class_names


@dataclass(frozen=True)
class InMemory:
    rows: Callable[[], Iterable[Any]]
    name = "the data"
    format = "in memory"

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return keys_of(self.records())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for _, record in self.records():
            digest.update(json.dumps(record, default=_json_default).encode())
        return digest.hexdigest()

    def place(self, number: int) -> str:
        return f"{self.name}, row {number}"

    def records(self) -> Iterator[tuple[int, Record]]:
        for number, row in enumerate(self.rows(), 1):
            if not isinstance(row, Mapping):
                raise UserError(
                    f"{self.place(number)}: expected a dict such as "
                    f'{{"text": "...", "label": "..."}}, found a {type(row).__name__}.'
                )
            yield number, {str(key): value for key, value in row.items()}


def _json_default(value: Any) -> Any:
    """Return a JSON stand-in for a value. A repr would not do, as it may show a memory address."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def python_rows(data: Any) -> Iterator[Any]:
    if hasattr(data, "itertuples"):  # a DataFrame, whose missing values take several forms
        for start in range(0, len(data), 4096):
            part = data.iloc[start : start + 4096]
            yield from part.astype(object).where(part.notna(), None).to_dict("records")
        return
    features = getattr(data, "features", None) or {}  # of a datasets.Dataset
    items = {key: getattr(feature, "feature", feature) for key, feature in features.items()}
    names = {key: item.names for key, item in items.items() if hasattr(item, "names")}
    for row in data:
        yield with_class_names(row, names) if names else row
