"""Micro-batching by token count, with smaller micro-batches after an out-of-memory error."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TypeVar

import numpy as np
from torch.nn.attention import SDPBackend, sdpa_kernel

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.examples import Examples, Indices
from snugfit.engine.device import Device
from snugfit.engine.memory import empty_cache, is_out_of_memory

T = TypeVar("T")
Cut = Callable[[Examples, int], list[Indices]]  # as `Supervised.micro_batches`

# All but cuDNN's, which spends a good part of a second on a plan for each new shape.
_SDPA = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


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


def in_micro_batches(
    examples: Examples, device: Device, work: Callable[[list[Indices]], T], cut: Cut | None = None
) -> T:
    """Call `work` with each micro-batch's rows, and retry with smaller ones if memory runs out.

    `work` must reset its own state on each call. `cut` may group the rows in a way of its own.
    """
    lengths = examples["tokens"].lengths
    while True:
        limit = device.micro_batch_tokens
        cuts = (cut and cut(examples, limit)) or cut_by_tokens(lengths, limit)
        try:
            with sdpa_kernel(_SDPA) if device.where.type == "cuda" else nullcontext():
                return work(cuts)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # Outside the handler, since the error's traceback keeps the failed pass's tensors alive.
        if device.release():
            empty_cache(device.where)
            log.info("Out of memory; going on without CUDA graphs.")
            continue
        if len(cuts) == len(examples):
            raise UserError(
                f"One row of {lengths.max():,} tokens does not fit in the memory of "
                f"{device.where}. Lower --max-length, or use a smaller model."
            )
        largest = max(int(lengths[rows].sum()) for rows in cuts if len(rows) > 1)
        device.micro_batch_tokens = min(largest, limit) // 2
        empty_cache(device.where)
        log.warning(
            f"Out of memory; going on with micro-batches of {device.micro_batch_tokens:,} tokens. "
            "The batch size stays the same."
        )
