"""Predictions to a file, a chunk at a time. The file appears only once it is whole."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from snugfit.core.errors import UserError
from snugfit.core.files import published

Chunks = Iterable[Sequence[Mapping[str, Any]]]

_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?$)[-+=@\t\r]")


def write_json_lines(file: TextIO, chunks: Chunks) -> None:
    for chunk in chunks:
        file.write("".join(json.dumps(row) + "\n" for row in chunk))
        file.flush()


def _jsonl(path: Path, chunks: Chunks) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_json_lines(file, chunks)


def _csv(path: Path, chunks: Chunks) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for index, chunk in enumerate(chunks):
            if index == 0:
                writer.writerow(chunk[0])
            writer.writerows(map(_harmless, row.values()) for row in chunk)


def _harmless(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return "'" + cell if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _parquet(path: Path, chunks: Chunks) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    tables = map(pa.Table.from_pylist, chunks)
    first = next(tables)
    with parquet.ParquetWriter(path, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)


_WRITERS: dict[str, Callable[[Path, Chunks], None]] = {
    ".jsonl": _jsonl,
    ".csv": _csv,
    ".parquet": _parquet,
}


def write_rows(path: Path, chunks: Chunks, overwrite: bool) -> int:
    """Write in the format that the extension names, and return the number of rows."""
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UserError(f"--out {path} must name a file that ends in {', '.join(_WRITERS)}.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} already exists. Choose another --out, or pass --overwrite.")
    rows = 0

    def counting() -> Chunks:
        nonlocal rows
        for chunk in chunks:
            rows += len(chunk)
            yield chunk

    with published(path) as aside:
        _WRITERS[path.suffix.lower()](aside, counting())
    return rows
