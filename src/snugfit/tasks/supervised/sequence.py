"""Helpers for the tasks with one output for a whole text, or pair of texts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Ragged
from snugfit.core.packed import Array, Packed, pack
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.task import Run


@dataclass(frozen=True)
class Batch:
    inputs: Packed
    targets: Array | None = None  # [sequences] or [sequences, labels]
    weights: Array | None = None  # [sequences]


def encode_texts(rows: Sequence[Row], tokenizer: Tokenizer, **targets: Ragged) -> Examples:
    return Examples(tokenizer.encode([row.texts for row in rows]).columns | targets)


def pack_for_first_token(examples: Examples) -> Packed:
    first_tokens = Ragged.from_scalars(np.zeros(len(examples), np.int64))
    return pack(examples["tokens"], examples.columns.get("segments"), reads=first_tokens)


def outputs_of(rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> NDArray[Any]:
    return run(encode_texts(rows, tokenizer)).values.astype(np.float64)
