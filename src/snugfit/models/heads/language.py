"""Masked and encoder-decoder language models: a `transformers` model, run on packed batches."""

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
    """A map from a batch to a state for each position that is read, with token losses on those.

    Attributes:
        hf_model: The `transformers` model that owns every parameter.
        is_packed: Whether the forward pass is ours.
        features: From final states to the output layer's input.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        # Only DeBERTa's `legacy` head ends in an output layer.
        has_decoder = getattr(model.config, "legacy", True)
        self.hf_model, self.is_packed = model, is_packed(model.config) and has_decoder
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
        """Compute only these tokens' logits, [states, tokens], and not the whole vocabulary's."""
        bias = None if self.decoder.bias is None else self.decoder.bias[tokens]
        return functional.linear(self.features(states), rows_of(self.decoder.weight, tokens), bias)

    def log_probabilities(self, states: Tensor) -> Tensor:
        logits = linear(self.features(states), self.decoder)
        return logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))

    def likeliest(self, states: Tensor, tokens: int, count: int) -> Tensor:
        """Return the top ids below `tokens` and their probabilities, as [states, 2, count]."""
        tops = [
            self.decoder(part).float().softmax(1)[:, :tokens].topk(min(count, tokens))
            for part in self.features(states).split(256)
        ]
        return torch.cat([torch.stack([top.indices.float(), top.values], 1) for top in tops])

    def write(
        self, sources: list[list[int]], most: int, ends: list[int]
    ) -> list[list[tuple[int, float]]]:
        """Decode each source greedily, up to one of `ends`, into (token, probability) pairs."""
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
        """Score the sentence-pair head, [sequences, 2]: the loss, and 1 if it chose the label."""
        head = PAIR_HEADS[self.hf_model.config.model_type](self.hf_model)
        logits = apply_head(head, first_states, self.training).to(first_states.dtype)
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return torch.stack([losses, logits.argmax(1) == labels], 1)
