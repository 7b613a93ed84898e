"""Models that predict tokens: a stock model, run on packed batches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from snugfit.core.packed import Packed, PackedPair
from snugfit.models import stock, vocabulary_loss
from snugfit.models.backbone import encoder_decoder_of, encoder_of
from snugfit.models.families import FAMILIES, PAIR_HEADS, apply_head
from snugfit.models.ops import linear, rows_of


class LanguageModel(nn.Module):
    """Maps a batch to one state for each position that is read, and scores tokens from those.

    Attributes:
        stock: The `transformers` model that owns every parameter.
        is_packed: Whether the forward pass is ours.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        packed, kind = encoder_of(model) or encoder_decoder_of(model), model.config.model_type
        self.stock, self.is_packed = model, packed is not None
        self.backbone: Callable[[Any, bool], Tensor] = packed or stock.token_states(model)
        self._transform: Callable[[Tensor], Tensor] = lambda states: states
        if kind == "modernbert":
            self._transform = model.head.forward
        elif packed and kind in FAMILIES:
            self._transform = FAMILIES[kind].token_head(model)

    @property
    def decoder(self) -> nn.Linear:
        return self.stock.get_output_embeddings()

    def forward(self, batch: Packed | PackedPair) -> Tensor:
        return self.backbone(batch, self.training)

    def token_loss(self, states: Tensor, targets: Tensor) -> Tensor:
        return vocabulary_loss.summed_loss(self._transform(states), self.decoder, targets)

    def token_scores(self, states: Tensor, targets: Tensor) -> Tensor:
        return vocabulary_loss.scores(self._transform(states), self.decoder, targets)

    def features(self, states: Tensor) -> Tensor:
        """What the output layer receives."""
        return self._transform(states)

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
            for part in self._transform(states).split(256)
        ]
        return torch.cat([torch.stack([top.indices.float(), top.values], 1) for top in tops])

    def write(self, source: list[int], most: int, ends: list[int]) -> tuple[list[int], list[float]]:
        """A decoder's likeliest next token and its probability, until one of `ends` comes."""
        written = self.stock.generate(
            torch.tensor([source], device=self.stock.device),
            max_new_tokens=most,
            eos_token_id=ends,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        scores = torch.cat(written.logits).float().softmax(1).amax(1)
        return written.sequences[0, 1:].tolist(), scores.tolist()

    def pair_scores(self, first_states: Tensor, labels: Tensor) -> Tensor:
        """[sequences, 2]: each one's loss, and 1 if the model chose its label."""
        head = PAIR_HEADS[self.stock.config.model_type](self.stock)
        logits = apply_head(head, first_states, self.training).to(first_states.dtype)
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return torch.stack([losses, logits.argmax(1) == labels], 1)
