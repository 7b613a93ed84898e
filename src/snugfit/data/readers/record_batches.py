"""Reading Parquet and Arrow in batches of bounded size.

Both formats store a repeated value once, so neither a file's size nor a count of rows says how
much memory the rows will take. Sizes here are of decoded values, in bytes.
"""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import compute, parquet

from snugfit.core.errors import UserError
from snugfit.data.files.file_table import MOST_COLUMNS
from snugfit.data.files.text_file import TextFile

_LARGEST_ROW = 1 << 26
_BATCH_BYTES = 1 << 23
_FEWEST_ROWS, _MOST_ROWS = 8, 1024  # that are decoded at once
_VALUE_BYTES = 8  # the least that a value takes in Python, even a null


def open_parquet(file: TextFile, stored: BinaryIO, **options: Any) -> Any:
    # Without these two, a whole row group is read at once, and one may be gigabytes.
    reader = parquet.ParquetFile(stored, buffer_size=1 << 20, pre_buffer=False, **options)
    _check_columns(file, reader.metadata.num_columns)
    return reader


def parquet_batches(
    file: TextFile, stored: BinaryIO, columns: Collection[str] | None = None
) -> Iterator[Any]:
    """Yield these columns, or else all. A row group is measured before it is decoded."""
    table = open_parquet(file, stored).reader
    leaves = [n for n, path in enumerate(table.column_paths) if not columns or path[0] in columns]
    coded = open_parquet(file, stored, metadata=table.metadata, read_dictionary=leaves).reader
    widths = {n: max(table.metadata.schema.column(n).length, _VALUE_BYTES) for n in leaves}

    def batches() -> Iterator[Any]:
        total = 0
        for index in range(table.num_row_groups):
            group = table.metadata.row_group(index)
            chunks = {leaf: group.column(leaf) for leaf in leaves}
            size = sum(
                c.total_uncompressed_size + widths[n] * c.num_values for n, c in chunks.items()
            )
            _check_expansion(file, total := total + size)
            row_size = size / max(group.num_rows, 1)
            for leaf, chunk in chunks.items():
                repeats, in_a_row = _repeats(coded, index, leaf, chunk)
                total, row_size = total + repeats, row_size + in_a_row
            _check_expansion(file, total)
            rows = min(max(int(_BATCH_BYTES / (row_size + 1)), _FEWEST_ROWS), _MOST_ROWS)
            yield from table.iter_batches(rows, [index], leaves, use_threads=False)

    return bounded(file, batches())


def bounded(file: TextFile, batches: Iterable[Any]) -> Iterator[Any]:
    """Cut record batches into parts that are small as Python objects, or refuse the file."""
    total, rows = 0, 0
    for batch in batches:
        _check_columns(file, batch.num_columns)
        _check_expansion(file, total := total + (size := _size(batch)))
        for part, part_size in _halved(batch, size):
            rows += len(part)
            if part_size > _LARGEST_ROW:
                raise UserError(
                    f"{file.name}, row {rows}: it holds over {_LARGEST_ROW >> 20} MB. Split it, or "
                    "save the file without the columns that are not needed."
                )
            yield part


def _halved(batch: Any, size: int) -> Iterator[tuple[Any, int]]:
    if size <= _BATCH_BYTES or len(batch) <= 1:
        yield batch, size
        return
    for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
        yield from _halved(half, _size(half))


def _repeats(coded: Any, group: int, leaf: int, chunk: Any) -> tuple[int, float]:
    """Measure the texts that a column chunk takes from its dictionary, without copying them.

    Returns:
        Their total size, and their size in a row where rows are largest.
    """
    stored = chunk.total_uncompressed_size  # which no text is longer than
    if chunk.physical_type != "BYTE_ARRAY":
        return 0, 0
    if "DELTA_BYTE_ARRAY" in chunk.encodings:  # any text may repeat the one before it
        return 0, stored
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return 0, 0
    if stored * chunk.num_values <= 1 << 20:
        return 0, stored
    total, largest, entries = 0, 0.0, None
    for batch in coded.iter_batches(_MOST_ROWS, [group], [leaf], use_threads=False):
        size = _size(batch)
        total, largest = total + size, max(largest, size / len(batch))
        now = [len(x.dictionary) for x in _leaves(batch[0]) if isinstance(x, pa.DictionaryArray)]
        if entries not in (None, now):  # the writer's dictionary was full, and the rest is plain
            break
        entries = now
    return total, largest


def _size(batch: Any) -> int:
    return sum(_leaf_size(leaf) for column in batch.columns for leaf in _leaves(column))


def _leaves(array: Any) -> Iterator[Any]:
    """Yield the flat arrays that hold a nested array's values."""
    if isinstance(array, pa.ExtensionArray):
        yield from _leaves(array.storage)
    elif isinstance(array, pa.StructArray):
        for field in array.flatten():
            yield from _leaves(field)
    elif isinstance(array, pa.ListArray | pa.LargeListArray) and len(array):  # and maps
        offsets = array.offsets
        yield offsets[1:]
        yield from _leaves(array.values[offsets[0].as_py() : offsets[-1].as_py()])
    elif isinstance(array, pa.FixedSizeListArray):
        yield from _leaves(array.flatten())
    else:
        yield array


def _leaf_size(array: Any) -> int:
    least = _VALUE_BYTES * len(array)
    is_coded = isinstance(array, pa.DictionaryArray)
    values = array.dictionary if is_coded else array
    if values.type in (pa.string_view(), pa.binary_view()):  # a view starts with its length
        views = memoryview(values.buffers()[1] or b"").cast("B").cast("i")
        lengths = pa.array(views[4 * values.offset :: 4][: len(values)], pa.int32())
    elif values.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        lengths = compute.binary_length(values)
    else:
        return least if is_coded else max(array.nbytes, least)
    return least + (compute.sum(lengths.take(array.indices) if is_coded else lengths).as_py() or 0)


def _check_columns(file: TextFile, count: int) -> None:
    if count > MOST_COLUMNS:
        raise UserError(
            f"{file.name} has {count:,} columns, and at most {MOST_COLUMNS:,} are read. "
            "Save it with only those that are needed."
        )


def _check_expansion(file: TextFile, size: int) -> None:
    try:
        file.check_expansion(size)
    except UserError as error:
        raise UserError(f"{error} To do so, save its rows as JSON lines or CSV.") from None
