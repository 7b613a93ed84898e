"""Encoder-decoders: T5 trains packed and has a cached decoder; any other runs its own module."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GenerationConfig

from snugfit.core.examples import Indices
from snugfit.core.packed import Packed, PackedPair
from snugfit.models.backbones import stock
from snugfit.models.backbones.backbone import backbone_of, is_packed
from snugfit.models.backbones.t5_decoder import T5Decoder, cache_shape
from snugfit.models.config import position_limit
from snugfit.models.generation.cache import cpu_batches
from snugfit.models.generation.search import search, without_ends
from snugfit.models.generation.settings import Settings, stated_limit, unsupported
from snugfit.models.ops import vocabulary_loss
from snugfit.models.ops.grouped_attention import groups_of

_IGNORED = -100


class Seq2SeqModel(nn.Module):
    """An encoder-decoder that scores target tokens and generates text.

    Attributes:
        hf_model: The `transformers` model that owns every parameter.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.hf_model, self.is_packed = model, is_packed(model.config)
        self.backbone = backbone_of(model) if self.is_packed else None

    def summed_loss(self, batch: PackedPair, targets: Tensor) -> Tensor:
        if self.backbone is None:
            return self._stock_losses(batch, targets).sum()
        states = self.backbone(batch, self.training)
        return vocabulary_loss.summed_loss(states, self.hf_model.lm_head, targets)

    def losses(self, batch: PackedPair, targets: Tensor) -> Tensor:
        """Return each target token's loss. Not for training."""
        if self.backbone is None:
            return self._stock_losses(batch, targets)
        states = self.backbone(batch, self.training)
        return vocabulary_loss.scores(states, self.hf_model.lm_head, targets)[:, 0]

    def _stock_losses(self, batch: PackedPair, targets: Tensor) -> Tensor:
        """Compute token losses with `hf_model`, which makes its decoder's input from the labels."""
        keys, queries = batch.cross_layout.keys, batch.cross_layout.queries
        sources = batch.source.tokens[keys.sources].masked_fill(~keys.real, self._pad)
        labels = targets[queries.sources].masked_fill(~queries.real, _IGNORED)
        limit, losses = position_limit(self.hf_model.config), []
        groups = groups_of(sources, keys), groups_of(keys.real, keys), groups_of(labels, queries)
        for group in zip(*groups, strict=True):
            tokens, real, wanted = (slots[:, :limit].contiguous() for slots in group)
            mask = real.long()
            logits = self.hf_model(input_ids=tokens, attention_mask=mask, labels=wanted).logits
            flat = logits.flatten(0, 1).to(self.hf_model.dtype), wanted.flatten()
            losses.append(functional.cross_entropy(*flat, reduction="none").view_as(wanted))
        return stock.unpad(losses, queries)

    @property
    def _pad(self) -> int:
        return self.hf_model.config.pad_token_id or 0

    @property
    def stated_limit(self) -> int | None:
        """The generation config's limit on new tokens, or None if it has only the default of 20."""
        return stated_limit(self.generation)

    @property
    def generation(self) -> dict[str, Any]:
        """What the generation config states."""
        return self.hf_model.generation_config.to_diff_dict()

    @property
    def has_search(self) -> bool:
        """Whether texts come from our search, and not from the stock `generate`."""
        return self.is_packed and not unsupported(self.generation)

    def batches_to_write(
        self, lengths: Indices, tokens: int, most: int, beams: int | None
    ) -> list[Indices]:
        """Group rows for `write`. An empty list leaves it to the usual micro-batches."""
        if not (self.has_search and self.hf_model.device.type == "cpu"):
            return []
        settings = Settings.of(self.generation, most, beams)
        return cpu_batches(lengths, tokens, cache_shape(self.hf_model.config), settings)

    def write(self, batch: Packed, most: int, beams: int | None) -> Tensor:
        """Generate token ids, [sequences, `most`], with -1 from the end token on."""
        if self.has_search:
            settings = Settings.of(self.generation, most, beams)
            return torch.from_numpy(search(T5Decoder(self.hf_model, batch), settings))
        most = min(most, (position_limit(self.hf_model.config) or most + 1) - 1)
        written = self._stock_write(batch, most, beams)
        written = functional.pad(written, (0, most - written.shape[1]), value=-1)
        settings = self.hf_model.generation_config
        ends = settings.eos_token_id, settings.forced_eos_token_id
        return torch.from_numpy(without_ends(written.cpu().numpy(), *ends))

    def _stock_write(self, batch: Packed, most: int, beams: int | None) -> Tensor:
        settings = deepcopy(self.hf_model.generation_config)
        settings.max_new_tokens, settings.max_length, settings.do_sample = most, None, False
        settings.num_beams = beams or settings.num_beams or 1
        settings.num_return_sequences, settings.return_dict_in_generate = 1, False
        if settings.num_beams == 1:
            settings.early_stopping = settings.length_penalty = None
        rows = batch.tokens.split(batch.lengths)
        tokens = nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=-1)
        return self.hf_model.generate(
            input_ids=tokens.masked_fill(tokens < 0, self._pad),
            attention_mask=(tokens >= 0).long(),
            generation_config=settings,
        )[:, 1:]

    def set_generation(self, most: int | None, beams: int | None) -> None:
        """Reset the generation config, dropping the lengths and penalties of an earlier task."""
        earlier = self.hf_model.generation_config.to_dict()
        tokens = {k: v for k, v in earlier.items() if k.endswith("_token_id")}
        tokens |= {"forced_eos_token_id": None}
        settings = GenerationConfig(max_new_tokens=most, num_beams=beams or 1, **tokens)
        self.hf_model.generation_config = settings
        self.hf_model.config.task_specific_params = None
