"""Sentence embeddings: a `transformers` encoder and the modules that pool its states."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from snugfit.core.packed import Packed
from snugfit.models.backbones import stock, t5
from snugfit.models.backbones.backbone import backbone_of, is_packed
from snugfit.models.heads.classifier import Headed
from snugfit.models.ops.grouped_attention import groups_of
from snugfit.models.sentence_modules import SentenceModules, read_json


class Embedder(Headed):
    """A map from a batch to [sequences, width]. Only the encoder trains, and no Dense layer.

    The batch reads every token, unless the pooling needs only the first.
    """

    def __init__(self, model: Any, parts: SentenceModules) -> None:
        super().__init__(model)
        self.parts, self.dense = parts, nn.Sequential(*map(_Dense, parts.dense))
        self.is_packed = is_packed(model.config) and model.config.model_type not in t5.MODEL_TYPES
        if self.is_packed:
            self.backbone = backbone_of(model)
        else:
            self.pads = stock.ignores_padding(model)

    def forward(self, batch: Packed) -> Tensor:
        return self.project(torch.cat([self.pool(*group) for group in self._groups(batch)]))

    def _groups(self, batch: Packed) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the padded states of each group of similar length, and their mask."""
        if self.is_packed:
            padding = batch.read_layout.queries
            slots = self.backbone(batch, self.training).index_select(0, padding.sources)
            yield from zip(groups_of(slots, padding), groups_of(padding.real, padding), strict=True)
            return
        config = self.hf_model.config
        calls = stock.padded_inputs(batch, config) if self.pads else stock.unpadded_inputs(batch)
        for inputs in calls:
            yield self.hf_model(**inputs).last_hidden_state, inputs["attention_mask"]

    def pool(self, states: Tensor, mask: Tensor) -> Tensor:
        """Reduce [rows, length, width], padded on the right, in float32 at least."""
        states = states.to(torch.promote_types(states.dtype, torch.float32))
        mask = mask[:, :, None].to(states.dtype)
        return torch.cat([_pool(mode, states, mask) for mode in self.parts.pooling], 1)

    def project(self, pooled: Tensor) -> Tensor:
        vectors = self.dense(pooled).to(pooled.dtype)
        vectors = functional.normalize(vectors, dim=1) if self.parts.normalize else vectors
        return vectors[:, : self.parts.width]

    def save_modules(self, folder: Path, max_length: int) -> None:
        self.parts.write(folder, self.hf_model.config.hidden_size, max_length)


def _pool(mode: str, states: Tensor, mask: Tensor) -> Tensor:
    if mode == "cls":
        return states[:, 0]
    if mode == "max":
        return states.masked_fill(mask == 0, float("-inf")).amax(1)
    if mode == "weightedmean":
        mask = mask * mask.cumsum(1)
    elif mode == "lasttoken":
        mask = mask * (mask.cumsum(1) == mask.sum(1, keepdim=True))
    count = mask.sum(1)
    return (states * mask).sum(1) / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class _Dense(nn.Module):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        config = read_json(folder / "config.json")
        sizes = config["in_features"], config["out_features"]
        self.linear = nn.Linear(*sizes, bias=config.get("bias", True))
        name = config.get("activation_function", "Tanh").rpartition(".")[2]
        self.activation, self.residual = getattr(nn, name)(), None
        if config.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)
        self.load_state_dict(load_file(folder / "model.safetensors"))
        self.requires_grad_(False)

    def forward(self, x: Tensor) -> Tensor:
        y = self.activation(self.linear(x))
        return y if self.residual is None else y + self.residual(x)
