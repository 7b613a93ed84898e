"""Writing predictions a chunk at a time. A file appears only once it is complete."""

import csv
import json
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.files import atomic_write
from snugfit.data.readers import formula_guard

Chunks = Iterable[Sequence[Mapping[str, Any]]]


def write_json_lines(file: TextIO, chunks: Chunks) -> None:
    for chunk in chunks:
        file.write("".join(json.dumps(row) + "\n" for row in chunk))
        file.flush()


def _jsonl(path: Path, chunks: Chunks) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        write_json_lines(file, chunks)


def _csv(path: Path, chunks: Chunks) -> None:
    is_guarded = False

    def cell(value: Any) -> Any:
        nonlocal is_guarded
        if isinstance(value, list | dict):
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, str) and (text := formula_guard.guard(value)) != value:
            is_guarded = True
            return text
        return value

    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        for index, chunk in enumerate(chunks):
            if index == 0:
                writer.writerow(map(cell, chunk[0]))
            writer.writerows(map(cell, row.values()) for row in chunk)
    if is_guarded:
        with atomic_write(path) as marked, path.open("rb") as rows, marked.open("wb") as copy:
            copy.write(formula_guard.mark(rows.readline().decode()).encode())
            shutil.copyfileobj(rows, copy)


def _parquet(path: Path, chunks: Chunks) -> None:
    import pyarrow as pa
    from pyarrow import parquet

    chunks = iter(chunks)
    first = next(chunks)
    # A list may be empty in every row so far, and so not show what it holds.
    entity = {"text": "", "label": "", "start": 0, "end": 0}
    entity |= {"score": 0.0} if "words" in first[0] else {}  # predicted, not converted
    items = {"labels": [""], "words": [""], "tags": [""], "entities": [entity]}
    example = {name: items.get(name, x) if x == [] else x for name, x in first[0].items()}
    example |= {"hits": [{"row": 0, "text": "", "score": 0.0}]} if "hits" in example else {}
    # Likewise a classifier's answers, which may all be null.
    answers = {"label": "", "score": 0.0, "top": [{"label": "", "score": 0.0}], "off_topic": False}
    example |= {name: x for name, x in answers.items() if example.get(name, x) is None}
    schema = pa.Table.from_pylist([example, *first]).schema
    if (place := schema.get_field_index("embedding")) >= 0:
        schema = schema.set(place, pa.field("embedding", pa.list_(pa.float32())))
    with parquet.ParquetWriter(path, schema) as writer:
        for chunk in chain([first], chunks):
            writer.write_table(pa.Table.from_pylist(chunk, schema))


def _npy(path: Path, chunks: Chunks) -> None:
    """Write embeddings as one matrix, with NaN for a row that has none."""
    rows = written = width = 0
    with path.open("wb") as file:

        def write_header() -> None:  # numpy leaves room in it for the number of rows to grow
            header = {"descr": "<f4", "fortran_order": False, "shape": (rows, width)}
            np.lib.format.write_array_header_1_0(file, header)

        write_header()
        for row in chain.from_iterable(chunks):
            if "embedding" not in row:
                raise UserError(".npy holds only embeddings. Write .jsonl, .csv or .parquet.")
            rows += 1
            if (vector := row["embedding"]) is not None:
                width = len(vector)
                gap = [np.nan] * width * (rows - written - 1)
                written = rows
                file.write(np.array(gap + vector, "<f4").tobytes())
        file.write(np.full((rows - written, width), np.nan, "<f4").tobytes())
        file.seek(0)
        write_header()


_WRITERS = {".jsonl": _jsonl, ".csv": _csv, ".parquet": _parquet, ".npy": _npy}


def write_rows(path: Path, chunks: Chunks, overwrite: bool) -> int:
    """Write in the format that the extension names, and return the number of rows."""
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UserError(
            f"--out {path} must name a file that ends in {', '.join(_WRITERS)} "
            "or, for a model that answers questions, .json."
        )
    _refuse_existing(path, overwrite)
    rows = 0

    def counting() -> Chunks:
        nonlocal rows
        for chunk in chunks:
            rows += len(chunk)
            yield chunk

    with atomic_write(path) as aside:
        _WRITERS[path.suffix.lower()](aside, counting())
    return rows


def write_squad_files(path: Path, chunks: Chunks, overwrite: bool) -> int:
    """Write the predictions, n-best and null-odds files of SQuAD's scorers. Return the count."""
    odds = "null_odds.json" if path.stem == "predictions" else f"null_odds_{path.name}"
    nbest = f"nbest_{path.name}"
    keys = {path: "answer", path.with_name(nbest): "candidates", path.with_name(odds): "null_odds"}
    for each in keys:
        _refuse_existing(each, overwrite)
    ids: set[str] = set()
    with ExitStack() as stack:
        files = {}
        for each, key in keys.items():
            aside = stack.enter_context(atomic_write(each))
            files[key] = stack.enter_context(aside.open("w", encoding="utf-8"))
        for row in chain.from_iterable(chunks):
            if (id := json.dumps(row["id"] or str(len(ids)))) in ids:
                raise UserError(
                    f"Two questions have the id {id}, and {path} can hold only one of them. Give "
                    "each an id of its own, or write .jsonl."
                )
            for key, file in files.items():
                file.write(f"{',' if ids else '{'}\n{id}: {json.dumps(row[key])}")
            ids.add(id)
        for file in files.values():
            file.write("\n}\n" if ids else "{}\n")
    log.info(f"The other files for a scorer are {nbest} and {odds}.")
    return len(ids)


def _refuse_existing(path: Path, overwrite: bool) -> None:
    if path.exists() and not overwrite:
        raise UserError(f"{path} already exists. Choose another --out, or pass --overwrite.")
