"""LDDL's Parquet schema, which holds each segment as its tokens' names with spaces between."""

import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from snugfit.core.errors import UserError, quoted
from snugfit.core.examples import Examples, Ragged
from snugfit.data.files.text_file import TextFile
from snugfit.data.readers.parquet import open_for_arrow
from snugfit.data.readers.record_batches import open_parquet, parquet_batches

_SCHEMA = pa.schema(
    {
        "A": pa.string(),
        "B": pa.string(),
        "is_random_next": pa.bool_(),
        "num_tokens": pa.uint16(),
        "masked_lm_positions": pa.binary(),
        "masked_lm_labels": pa.string(),
        "bin_id": pa.int64(),
    }
)


def write_lddl(path: Path, chunks: Iterable[Examples], names: Mapping[int, str], bin: int) -> None:
    def spelt(ids: Any) -> str:
        return " ".join([names[token] for token in ids.tolist()])

    with path.open("wb") as stream, parquet.ParquetWriter(stream, _SCHEMA) as writer:
        for examples in chunks:
            columns = (examples[n].rows() for n in ("tokens", "segments", "positions", "targets"))
            labels, rows = examples["pair"].values.tolist(), []
            for ids, segments, positions, targets, label in zip(*columns, labels, strict=True):
                second, saved = int(segments.argmax()), io.BytesIO()
                np.save(saved, positions.astype(np.uint16))
                texts = spelt(ids[1 : second - 1]), spelt(ids[second:-1])
                cells = *texts, bool(label), len(ids), saved.getvalue(), spelt(targets), bin
                rows.append(dict(zip(_SCHEMA.names, cells, strict=True)))
            writer.write_table(pa.Table.from_pylist(rows, _SCHEMA))


def is_lddl(file: TextFile) -> bool:
    with open_for_arrow(file, ValueError) as stream:
        return set(_SCHEMA.names[:4]) <= set(open_parquet(file, stream).schema_arrow.names)


def lddl_length(file: TextFile) -> int:
    with open_for_arrow(file, ValueError) as stream:
        batches = parquet_batches(file, stream, ["num_tokens"])
        return max((max(batch[0].to_pylist()) for batch in batches), default=0)


def read_lddl(file: TextFile, ids: Mapping[str, int], start: int, end: int) -> Iterator[Examples]:
    """Read a shard, with its masks if it has any. `start` and `end` are the CLS and SEP ids."""

    def numbered(text: str) -> list[int]:
        try:
            return [ids[name] for name in text.split()]
        except KeyError as error:
            raise UserError(
                f"{file.name} has the token {quoted(error.args[0])}, which the tokenizer has not. "
                "Pass the one that the shards were made with as --tokenizer."
            ) from None

    with open_for_arrow(file, ValueError) as stream:
        for batch in parquet_batches(file, stream):
            cells = batch.to_pydict()
            firsts = [[start, *numbered(text), end] for text in cells["A"]]
            pairs = list(zip(firsts, ([*numbered(text), end] for text in cells["B"]), strict=True))
            segments = [[0] * len(a) + [1] * len(b) for a, b in pairs]
            columns = {
                "tokens": Ragged.from_rows([a + b for a, b in pairs], np.int32),
                "segments": Ragged.from_rows(segments, np.uint8),
                "pair": Ragged.from_scalars(np.array(cells["is_random_next"], np.uint8)),
            }
            if "masked_lm_labels" in cells:
                positions = [np.load(io.BytesIO(cell)) for cell in cells["masked_lm_positions"]]
                targets = [numbered(text) for text in cells["masked_lm_labels"]]
                columns["positions"] = Ragged.from_arrays(positions, np.int32)
                columns["targets"] = Ragged.from_rows(targets, np.int32)
            yield Examples(columns)
