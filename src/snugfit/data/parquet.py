"""Parquet files as tables, which is how the Hugging Face Hub keeps data sets."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from snugfit.core.errors import UserError, first_line
from snugfit.data.file_table import FileTable, Record, keys_of, with_class_names


class Parquet(FileTable):
    format = "Parquet"

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return keys_of(self.records())

    def place(self, number: int) -> str:
        return f"{self.name}, row {number}"

    def records(self) -> Iterator[tuple[int, Record]]:
        from pyarrow import ArrowException, parquet

        try:
            with self.file.opened() as stored:
                reader = parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False)
                names = _class_names(reader.schema_arrow.metadata or {})
                rows = (row for batch in reader.iter_batches(1024) for row in batch.to_pylist())
                for number, row in enumerate(rows, 1):
                    yield number, with_class_names(row, names)
        except (ArrowException, ValueError, IndexError) as error:
            raise UserError(
                f"Cannot read {self.name}: {first_line(error)}.\nCheck that the file is whole."
            ) from error


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, list[str]]:
    def names(feature: Any) -> Any:
        if isinstance(feature, list):
            return names(feature[0])
        if not isinstance(feature, dict):
            return None
        is_classes = feature.get("_type") == "ClassLabel"
        return feature.get("names") if is_classes else names(feature.get("feature"))

    features = json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
    return {key: found for key, feature in features.items() if (found := names(feature))}
