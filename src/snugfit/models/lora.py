"""LoRA (Hu et al. 2021): the model stays frozen, and each linear layer learns a low-rank change."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.core.errors import UserError

_SCALE = 2.0  # alpha / rank


class LoraLinear(nn.Linear):
    """A frozen linear layer, plus `up` times `down`."""

    down: nn.Parameter  # [rank, inputs]
    up: nn.Parameter  # [outputs, rank]

    def forward(self, x: Tensor) -> Tensor:
        change = functional.linear(functional.linear(x, self.down) * _SCALE, self.up)
        return functional.linear(x, self.weight, self.bias) + change


@contextmanager
def training_adapters(model: Any, rank: int) -> Iterator[None]:
    """Train only adapters and the head of a stock model, and afterwards merge the adapters in.

    A layer changes its class in place, so that every view of the model stays right.
    """
    body = [part for name, part in model.base_model.named_modules() if "pooler" not in name]
    output = model.get_output_embeddings()
    linear: list[Any] = [part for part in body if type(part) is nn.Linear and part is not output]
    layers = [layer for layer in linear if layer.weight.requires_grad]
    if not linear:
        raise UserError(f"{type(model).__name__} has no linear layers to adapt. Leave --lora out.")
    parts = body if output is None else [*body, output]
    frozen = [p for part in parts for p in part.parameters(recurse=False) if p.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(False)
    for layer in layers:
        layer.__class__ = LoraLinear
        # Drawn on the CPU, so that a seed gives the same start on every device.
        start = torch.empty(rank, layer.in_features).uniform_(-1, 1) * layer.in_features**-0.5
        layer.down = nn.Parameter(start.to(layer.weight))
        layer.up = nn.Parameter(layer.weight.new_zeros(layer.out_features, rank))
    yield
    for layer in layers:
        layer.weight.data = torch.addmm(layer.weight, layer.up, layer.down, alpha=_SCALE).detach()
        del layer.down, layer.up
        layer.__class__ = nn.Linear
    for parameter in frozen:
        parameter.requires_grad_()
