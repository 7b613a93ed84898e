"""Models that predict tokens: a stock model, run on packed batches."""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.core.packed import Packed, PackedPair
from snugfit.models.backbones import stock
from snugfit.models.backbones.backbone import backbone_of, is_packed
from snugfit.models.backbones.families import FAMILIES, PAIR_HEADS, apply_head
from snugfit.models.ops import vocabulary_loss
from snugfit.models.ops.primitives import linear, rows_of


class LanguageModel(nn.Module):
    """Maps a batch to one state for each position that is read, and scores tokens from those.

    Attributes:
        hf_model: The `transformers` model that owns every parameter.
        is_packed: Whether the forward pass is ours.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.hf_model, self.is_packed = model, is_packed(model.config)
        self.backbone: Callable[[Any, bool], Tensor]
        self.backbone = backbone_of(model) if self.is_packed else stock.token_states(model)
        self.features: Callable[[Tensor], Tensor] = lambda states: states
        kind = model.config.model_type
        if kind == "modernbert":
            self.features = model.head.forward
        elif self.is_packed and kind in FAMILIES:
            self.features = FAMILIES[kind].token_head(model)

    @property
    def decoder(self) -> nn.Linear:
        return self.hf_model.get_output_embeddings()

    def forward(self, batch: Packed | PackedPair) -> Tensor:
        return self.backbone(batch, self.training)

    def token_loss(self, states: Tensor, targets: Tensor) -> Tensor:
        return vocabulary_loss.summed_loss(self.features(states), self.decoder, targets)

    def token_scores(self, states: Tensor, targets: Tensor) -> Tensor:
        return vocabulary_loss.scores(self.features(states), self.decoder, targets)

    def logits_of(self, states: Tensor, tokens: Tensor) -> Tensor:
        """[states, tokens], without a look at the rest of the vocabulary."""
        bias = None if self.decoder.bias is None else self.decoder.bias[tokens]
        return functional.linear(self.features(states), rows_of(self.decoder.weight, tokens), bias)

    def log_probabilities(self, states: Tensor) -> Tensor:
        logits = linear(self.features(states), self.decoder)
        return logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))

    def likeliest(self, states: Tensor, tokens: int, count: int) -> Tensor:
        """[states, 2, count]: the top ids among the first `tokens`, and their probabilities."""
        tops = [
            self.decoder(part).float().softmax(1)[:, :tokens].topk(min(count, tokens))
            for part in self.features(states).split(256)
        ]
        return torch.cat([torch.stack([top.indices.float(), top.values], 1) for top in tops])

    def write(
        self, sources: list[list[int]], most: int, ends: list[int]
    ) -> list[list[tuple[int, float]]]:
        """For each source, the likeliest tokens and their probabilities, up to one of `ends`."""
        rows = [torch.tensor(source) for source in sources]
        tokens = nn.utils.rnn.pad_sequence(rows, True, -1).to(self.hf_model.device)
        written = self.hf_model.generate(
            tokens.clamp_min(0),
            attention_mask=(tokens >= 0).long(),
            max_new_tokens=most,
            eos_token_id=ends,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        scores = torch.stack([logits.float().softmax(1).amax(1) for logits in written.logits], 1)
        return [
            list(takewhile(lambda pair: pair[0] not in ends, zip(*row, strict=True)))
            for row in zip(written.sequences[:, 1:].tolist(), scores.tolist(), strict=True)
        ]

    def pair_scores(self, first_states: Tensor, labels: Tensor) -> Tensor:
        """[sequences, 2]: each one's loss, and 1 if the model chose its label."""
        head = PAIR_HEADS[self.hf_model.config.model_type](self.hf_model)
        logits = apply_head(head, first_states, self.training).to(first_states.dtype)
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return torch.stack([losses, logits.argmax(1) == labels], 1)
