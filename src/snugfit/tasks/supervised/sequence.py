"""The tasks with one output for a whole text, or pair of texts, however long."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Ragged
from snugfit.core.packed import Array, Packed, pack
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.supervised.windows import encode_windows, one_per_window
from snugfit.tasks.task import Run, Supervised, upcast

if TYPE_CHECKING:
    from torch import Tensor, nn

# A row's windows share a micro-batch in training, so this bounds the memory of a backward pass.
_TRAINING_TOKENS = 8192


@dataclass(frozen=True)
class Batch:
    """A micro-batch of rows. `places` and `windows` are set only if some row has several windows.

    Attributes:
        places: [sequences]. Where in `inputs` the first row's windows are, then the second's.
        windows: How many each row has. Plain integers, so that they stay on the host.
    """

    inputs: Packed
    targets: Array | None = None  # [rows] or [rows, labels]
    weights: Array | None = None  # [rows]
    places: Array | None = None
    windows: tuple[int, ...] = ()

    @classmethod
    def of(cls, examples: Examples, targets: Array = None, weights: Array = None) -> Self:
        counts = examples.columns.get("windows")
        if counts is None or len(counts.values) == len(examples):
            return cls(pack_for_first_token(examples), targets, weights)
        windows = one_per_window(examples)
        order = np.argsort(-windows["tokens"].lengths, kind="stable")  # the cheapest to pack
        inputs = pack_for_first_token(windows.take(order))
        return cls(inputs, targets, weights, np.argsort(order), tuple(counts.lengths.tolist()))

    def pooled(self, outputs: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
        """Reduce [sequences, width] to [rows, width]. A row's only window is left as it is."""
        if not self.windows:
            return outputs
        rows = outputs[self.places].split(list(self.windows))
        pooled = outputs.new_empty(len(rows), outputs.shape[1])
        for index, row in enumerate(rows):
            pooled[index] = pool(row) if len(row) > 1 else row[0]
        return pooled


@dataclass(frozen=True)
class Pooled(Supervised):
    """A task that reads a long text in windows, and pools their outputs into one.

    Training goes through the pooling, so a window is not taught a label whose evidence is in
    another.

    Attributes:
        overlap: The tokens that neighbouring windows share. None truncates a long text instead.
        pooling: Says what `pool` computes, for the model card.
    """

    overlap: int | None = field(default=None, kw_only=True)

    saved: ClassVar[tuple[str, ...]] = ("overlap",)
    pooling: ClassVar[str]

    def pool(self, outputs: Array) -> Array:
        """Reduce the first axis of one row's outputs, as a tensor or a numpy array.

        The result must scale as the logits do, since a temperature or a unit is folded into the
        last layer after training. That rules out log-sum-exp.
        """
        raise NotImplementedError

    def with_overlap(self, overlap: int | None) -> Self:
        return self.replace(overlap=overlap)

    def describe_cut(self, rows: str, length: int) -> str:
        if self.overlap is not None:
            return (
                f"Training reads only {_training_windows(length):,} evenly spaced windows of "
                f"{length:,} tokens from {rows}, to bound its memory. Scoring and prediction read "
                "every window."
            )
        advice = " --overlap N reads long texts whole, in windows that share N tokens."
        return super().describe_cut(rows, length) + advice * ("overlap" in self.saved)

    def examples(self, rows: Sequence[Row], tokenizer: Tokenizer, **targets: Ragged) -> Examples:
        """Encode one example to train on for each row."""
        if self.overlap is None:
            return encode_texts(rows, tokenizer, **targets)
        texts, most = [row.texts for row in rows], _training_windows(tokenizer.max_length)
        return Examples(encode_windows(texts, tokenizer, self.overlap, most).columns | targets)

    def logits(self, model: nn.Module, batch: Batch) -> Tensor:
        """Compute the pooled logits, [rows, labels]."""
        return batch.pooled(upcast(model(batch.inputs)), self.pool)

    def read(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> NDArray[Any]:
        """Return each row's outputs. Windows run as examples of their own, so any number fit."""
        if self.overlap is None:
            return outputs_of(rows, tokenizer, run)
        examples = encode_windows([row.texts for row in rows], tokenizer, self.overlap)
        outputs = run(one_per_window(examples)).values.astype(np.float64)
        offsets = examples["windows"].offsets
        pooled = outputs[offsets[:-1]]
        for row in np.flatnonzero(np.diff(offsets) > 1):
            pooled[row] = self.pool(outputs[offsets[row] : offsets[row + 1]])
        return pooled


def _training_windows(length: int) -> int:
    return max(_TRAINING_TOKENS // length, 2)


def encode_texts(rows: Sequence[Row], tokenizer: Tokenizer, **targets: Ragged) -> Examples:
    return Examples(tokenizer.encode([row.texts for row in rows]).columns | targets)


def pack_for_first_token(examples: Examples) -> Packed:
    first_tokens = Ragged.from_scalars(np.zeros(len(examples), np.int64))
    return pack(examples["tokens"], examples.columns.get("segments"), reads=first_tokens)


def outputs_of(rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> NDArray[Any]:
    return run(encode_texts(rows, tokenizer)).values.astype(np.float64)
