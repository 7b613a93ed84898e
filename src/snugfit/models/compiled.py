"""Layers compiled into CUDA graphs, which replay a pass without Python or kernel launches.

A graph is recorded for each shape, so a batch is filled up to one of a few.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeGuard

import torch
from torch import Tensor

from snugfit.core.console import log
from snugfit.models.families import FAMILIES
from snugfit.models.ops import with_rows
from snugfit.models.varlen import Spans, Varlen, runs_on

_COMPILING = ContextVar("compiling", default=False)
_HOW: dict[str, Any] = {"mode": "reduce-overhead"}
_LONGEST = 512  # at least: the kernel skips what a sequence lacks, so a high bound costs little


@contextmanager
def compiling(model: Any) -> Iterator[None]:
    """For any of our wrappers of a stock model, under the autocast that it will train in."""
    family = FAMILIES.get(model.stock.config.model_type) if model.is_packed else None
    encoder = family and family.encoder(model.stock.base_model)
    if not encoder or encoder.bias or not runs_on(next(model.parameters()).device):
        log.warning("Not compiling: that is for the BERT family on CUDA, in bf16 or fp16.")
    elif encoder.layers[0].attention_dropout:
        log.warning("Not compiling: flash attention has no dropout. Pass --attention-dropout 0.")
    before = _COMPILING.set(True)
    try:
        yield
    finally:
        _COMPILING.reset(before)


def applies(attention: Varlen | None, head_width: int, dropout_rate: float) -> TypeGuard[Varlen]:
    """Other attention has a shape for each mix of lengths, and so no graph to replay."""
    wanted = _COMPILING.get() and torch.is_grad_enabled()
    return wanted and attention is not None and Varlen.takes(head_width, dropout_rate)


def run(stack: Callable[..., Tensor], hidden: Tensor, attention: Varlen, *inputs: Any) -> Tensor:
    """`stack(hidden, attention, *inputs)`, for self-attention."""
    spans = filled(attention.keys)
    fixed = Varlen(spans, spans, attention.reach)
    return _compile(stack)(with_rows(hidden, spans.tokens), fixed, *inputs)[: len(hidden)]


def filled(spans: Spans) -> Spans:
    """Spare tokens make sequences of their own, which nothing reads. Others are left empty."""
    step = max(128, _power_of_two(spans.tokens) // 16)  # eight sizes to each doubling
    tokens = spans.tokens + -spans.tokens % step
    longest = max(_power_of_two(spans.longest), _LONGEST)
    real = len(spans.offsets) - 1
    added = _power_of_two(real + -(-step // longest)) - real
    ends = torch.arange(1, added + 1, dtype=torch.int32, device=spans.offsets.device)
    ends = (ends * longest + spans.tokens).clamp_max(tokens)
    return Spans(torch.cat([spans.offsets, ends]), tokens, longest)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@cache
def _compile(stack: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(stack, fullgraph=True, dynamic=True, **_HOW)
