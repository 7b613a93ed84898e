"""Activation checkpointing: a layer keeps only its input, and runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from snugfit.core.errors import UserError

_RECOMPUTING = ContextVar("recomputing", default=False)


def run_layer(layer: Callable[..., Tensor], *inputs: Any) -> Tensor:
    if _RECOMPUTING.get() and torch.is_grad_enabled():
        return checkpoint(layer, *inputs, use_reentrant=False)
    return layer(*inputs)


@contextmanager
def recomputing(model: Any) -> Iterator[None]:
    """Turn activation checkpointing on, for any of our wrappers of a `transformers` model."""
    if not model.is_packed:
        if not model.hf_model.supports_gradient_checkpointing:
            raise UserError(
                f"{type(model.hf_model).__name__} has no activation checkpointing. Leave that "
                "option out, and lower --micro-batch-tokens to save memory."
            )
        # Older versions of transformers have only the second name, and newer ones warn of it.
        enable = getattr(model.hf_model, "activation_checkpointing_enable", None)
        (enable or model.hf_model.gradient_checkpointing_enable)({"use_reentrant": False})
    before = _RECOMPUTING.set(True)
    try:
        yield
    finally:
        _RECOMPUTING.reset(before)
