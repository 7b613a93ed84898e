"""Parquet and Arrow files as tables, which is how Hugging Face's libraries keep data sets."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from snugfit.core.errors import UserError, first_line
from snugfit.data.files.file_table import KeyedTable, Record, with_class_names
from snugfit.data.files.text_file import TextFile


@contextmanager
def open_for_arrow(file: TextFile, *errors: type[Exception]) -> Iterator[BinaryIO]:
    """Open a file as bytes, and report pyarrow's errors and these `errors` as a damaged file."""
    from pyarrow import ArrowException

    caught = ArrowException, *errors
    try:
        with file.opened() as stored:
            yield stored
    except caught as error:
        raise UserError(
            f"Cannot read {file.name}: {first_line(error)}.\nCheck that the file is whole."
        ) from error


class Parquet(KeyedTable):
    format = "Parquet"
    unit = "row"

    def records(self) -> Iterator[tuple[int, Record]]:
        with open_for_arrow(self.file, ValueError, IndexError) as stored:
            schema, batches = self._read(stored)
            names = _class_names(schema.metadata or {})
            parts = (b.slice(at, 1024) for b in batches for at in range(0, len(b), 1024))
            rows = (row for part in parts for row in part.to_pylist())
            for number, row in enumerate(rows, 1):
                yield number, with_class_names(row, names)

    def _read(self, stored: BinaryIO) -> tuple[Any, Iterator[Any]]:
        from snugfit.data.readers.record_batches import open_parquet, parquet_batches

        return open_parquet(self.file, stored).schema_arrow, parquet_batches(self.file, stored)


class Arrow(Parquet):
    format = "Arrow"

    def _read(self, stored: BinaryIO) -> tuple[Any, Iterator[Any]]:
        from pyarrow import ipc

        from snugfit.data.readers.record_batches import bounded

        stored.seek(8 if stored.read(6) == b"ARROW1" else 0)  # a file is a stream with a frame
        reader = ipc.open_stream(stored)
        return reader.schema, bounded(self.file, reader)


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
