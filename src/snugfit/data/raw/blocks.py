"""Reading a raw file as blocks. A file always gives the same blocks, so they can be counted."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any

from snugfit.core.errors import UserError
from snugfit.core.samples import first_rows
from snugfit.data.files.file_table import valid_records
from snugfit.data.files.hints import Hints
from snugfit.data.files.text_file import TextFile
from snugfit.data.raw import wiki
from snugfit.data.raw.detect import detect_format
from snugfit.data.raw.formats import FORMATS
from snugfit.data.raw.records import Block
from snugfit.data.readers.delimited import open_delimited
from snugfit.data.readers.parquet import open_for_arrow
from snugfit.data.schema.columns import Columns, Sample, choose_columns

BLOCK_BYTES = 1 << 21
_LONGEST_RECORD = 1 << 26  # of a kind that cannot be divided
_HEAD_BYTES = 1 << 18
_SAMPLE_ROWS = 200


@dataclass(frozen=True)
class Reading:
    """The user's options for reading raw text files."""

    format: str = "auto"
    text: tuple[str, ...] = ()
    header: bool | None = None


@dataclass(frozen=True)
class Opened:
    description: str
    # Each with the share of the file read so far, which is 1 for the last alone.
    blocks: Iterator[tuple[Block, float]]


def open_raw(file: TextFile, reading: Reading) -> Opened:
    chunks = file.chunks(_HEAD_BYTES)
    head, read = next(chunks, (b"", 0))
    if not head.strip() and len(head) < _HEAD_BYTES // 2:
        raise UserError(f"{file.name} is empty. Add text to it, or leave it out.")
    name = reading.format
    if name == "auto":
        name = "parquet" if head.startswith(b"PAR1") else detect_format(head, file.suffix)
    if name == "parquet":
        return _parquet(file, reading)
    _refuse_other_kinds(file, head, guessed=reading.format == "auto")
    if name == "csv":
        return _csv(file, reading)

    description, keys = FORMATS[name].description, tuple[str, ...]()
    if name == "jsonl":
        columns = _text_columns(file, _first_objects(file), reading)
        description, keys = f"{description}, {columns}", columns.text
    elif name == "mediawiki":
        keys = wiki.hidden_namespaces(head.decode(errors="replace"))
    return Opened(description, _cut(file, chain([(head, read)], chunks), name, keys))


def _refuse_other_kinds(file: TextFile, head: bytes, guessed: bool) -> None:
    if head[257:262] == b"ustar":
        raise UserError(f"{file.name} is a tar archive. Unpack it, and name the folder.")
    if head.startswith(b"version https://git-lfs."):
        raise UserError(f"{file.name} is only a Git LFS pointer. Run `git lfs pull` to fetch it.")
    if head.count(b"\0", 0, 4096) > 1 or head.startswith(b"%PDF"):
        raise UserError(f"{file.name} is not text. Convert it to UTF-8 text, or leave it out.")
    if guessed and re.match(rb'\s*(\[\s*\{\s*"|\{\s*\n\s*")', head):
        raise UserError(f"{file.name} is one JSON value. Save it as JSON lines: one object a line.")


def _first_objects(file: TextFile) -> list[Any]:
    """Parse the JSON objects among the first lines, reading at least one line however long."""
    start = bytearray()
    for chunk, _ in file.chunks(_HEAD_BYTES):
        start += chunk
        if (b"\n" in chunk and start.strip()) or len(start) > _LONGEST_RECORD:
            break
    values = []
    for line in start.split(b"\n")[:_SAMPLE_ROWS]:
        with suppress(ValueError, RecursionError):
            values.append(json.loads(line.decode(errors="replace"), strict=False))
    return [value for value in values if isinstance(value, dict)]


def _text_columns(file: TextFile, records: list[Any], reading: Reading) -> Columns:
    if not records:
        raise UserError(f"{file.name} does not start with any record. Check it, or pass --format.")
    names = tuple({key: None for record in records for key in record})
    sample = Sample(file.name, names, records)
    return choose_columns(sample, Columns(reading.text), Columns(), labelled=False)


def _cut(
    file: TextFile, chunks: Iterable[tuple[bytes, int]], name: str, keys: tuple[str, ...]
) -> Iterator[tuple[Block, float]]:
    kind, pending, line = FORMATS[name], bytearray(), 1
    assert kind.boundary is not None
    searched = BLOCK_BYTES
    for chunk, read in chunks:
        pending += chunk
        found = kind.boundary.search(pending, searched)
        if found:
            end = found.end()
        elif kind.divisible and len(pending) > 3 * BLOCK_BYTES:
            end = _place_to_divide(pending)
        elif len(pending) > _LONGEST_RECORD:
            line += pending.count(b"\n", 0, BLOCK_BYTES)
            raise UserError(
                f"{file.name}, line {line}: a record here is over {_LONGEST_RECORD >> 20} MB. "
                "Split it, or pass the right --format."
            )
        else:
            searched = max(BLOCK_BYTES, len(pending) - 4096)
            continue
        block = Block(name, bytes(pending[:end]), line, keys, divided=not found)
        yield block, min(read / max(file.size, 1), 0.999)
        line += pending.count(b"\n", 0, end)
        searched = BLOCK_BYTES
        del pending[:end]
    if name == "mediawiki" and not pending.rstrip().endswith(b"</mediawiki>"):
        raise UserError(f"{file.name} stops before the end of the dump. Download it again.")
    yield Block(name, bytes(pending), line, keys), 1.0


def _place_to_divide(text: bytearray) -> int:
    """Return where to split a document: after a paragraph, line, word or at least character."""
    for mark in (b"\n\n", b"\n", b" "):
        if (place := text.rfind(mark, BLOCK_BYTES)) >= 0:
            return place + len(mark)
    starts = (at for at in range(len(text) - 1, len(text) - 5, -1) if text[at] & 0xC0 != 0x80)
    return next(starts, len(text))


def _csv(file: TextFile, reading: Reading) -> Opened:
    table = open_delimited(file, Hints(reading.header), reading.text)
    sample = first_rows((record for _, record in valid_records(table)), _SAMPLE_ROWS)
    columns = _text_columns(file, sample, reading)

    def rows() -> Iterator[tuple[int, list[Any], float]]:
        read = 0  # roughly, and too much for a compressed file
        for number, record in valid_records(table):
            read += sum(map(len, record.values()))
            yield number, [record[name] for name in columns.text], read / file.size

    return Opened(f"{table.format}, {columns}", _gather("csv", rows()))


def _parquet(file: TextFile, reading: Reading) -> Opened:
    from snugfit.data.readers.record_batches import open_parquet, parquet_batches

    def records(names: list[str] | None) -> Iterator[tuple[dict[str, Any], int]]:
        with open_for_arrow(file, ValueError) as stream:
            total = open_parquet(file, stream).metadata.num_rows
            for batch in parquet_batches(file, stream, names):
                yield from ((record, total) for record in batch.to_pylist())

    sample = first_rows((record for record, _ in records(None)), _SAMPLE_ROWS)
    columns = _text_columns(file, sample, reading)
    rows = (
        (number, [record[name] for name in columns.text], number / total)
        for number, (record, total) in enumerate(records(list(columns.text)), 1)
    )
    return Opened(f"Parquet, {columns}", _gather("parquet", rows))


def _gather(
    name: str, rows: Iterable[tuple[int, list[Any], float]]
) -> Iterator[tuple[Block, float]]:
    pending, size = [], 0
    for number, cells, share in rows:
        pending.append((number, cells))
        size += 16 + sum(len(str(cell)) for cell in cells)
        if size >= BLOCK_BYTES:
            yield Block(name, pending), min(share, 0.999)
            pending, size = [], 0
    yield Block(name, pending), 1.0
