"""Cutting examples into pieces that fit in memory, and smaller ones when they turn out not to."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.examples import Examples, Indices
from snugfit.engine.device import Device

T = TypeVar("T")


def cut_by_tokens(lengths: Indices, limit: int) -> list[Indices]:
    """Group rows, longest first, into pieces of at most `limit` tokens or else of one row."""
    if not len(lengths):
        return []
    order = np.argsort(-lengths, kind="stable")
    ends = np.cumsum(lengths[order])
    # Pieces of about equal size: a tiny last one would make for slow matrix products.
    pieces = -(-ends[-1] // limit)
    size = min(limit, ends[-1] // pieces + lengths.max())
    cuts, start = [], 0
    while start < len(order):
        before = ends[start - 1] if start else 0
        stop = max(start + 1, int(np.searchsorted(ends, before + size, side="right")))
        cuts.append(order[start:stop])
        start = stop
    return cuts


def in_micro_batches(examples: Examples, device: Device, work: Callable[[list[Indices]], T]) -> T:
    """Call `work` with the rows of each micro-batch, and again with smaller ones if need be.

    `work` must start from nothing each time.
    """
    lengths = examples["tokens"].lengths
    while True:
        cuts = cut_by_tokens(lengths, device.micro_batch_tokens)
        try:
            return work(cuts)
        except (RuntimeError, MemoryError) as error:
            if not _is_out_of_memory(error):
                raise
        # Outside the handler, since the error's traceback keeps the failed pass's tensors alive.
        if len(cuts) == len(examples):
            raise UserError(
                f"One row of {lengths.max():,} tokens does not fit in the memory of "
                f"{device.where}. Lower --max-length, or use a smaller model."
            )
        largest = max(int(lengths[rows].sum()) for rows in cuts if len(rows) > 1)
        device.micro_batch_tokens = largest // 2
        torch.cuda.empty_cache()
        log.warning(
            f"Out of memory; going on with micro-batches of {device.micro_batch_tokens:,} tokens. "
            "The batch size stays the same."
        )


def _is_out_of_memory(error: Exception) -> bool:
    # Only CUDA has an error class for it.
    phrases = ("out of memory", "can't allocate memory", "not enough memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        phrase in str(error) for phrase in phrases
    )
