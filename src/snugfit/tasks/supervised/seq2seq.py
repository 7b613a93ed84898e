"""Sequence-to-sequence generation with an encoder-decoder model."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from snugfit.core.console import log
from snugfit.core.errors import counted
from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.core.packed import Array, Packed, PackedPair, pack, pack_pair
from snugfit.data.dataset.survey import DatasetStats
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.metrics.row_scores import Answer
from snugfit.tasks.metrics.text_scores import text_metric_state, text_metrics
from snugfit.tasks.task import MetricState, Prediction, Run, Supervised

if TYPE_CHECKING:
    from torch import Tensor

_USUAL_LIMIT = 256


@dataclass(frozen=True)
class Batch:
    inputs: Packed | PackedPair  # only the sources, if there is nothing but to write
    targets: Array | None = None  # [target tokens]


@dataclass(frozen=True)
class Seq2Seq(Supervised):
    """The task of generating a text for each input, trained with teacher forcing.

    Attributes:
        decoder_start: The token that the decoder sees first.
        prefix: Goes before every input.
        beams: 1 is greedy search. None leaves it to the model's generation config.
    """

    decoder_start: int
    prefix: str = ""
    beams: int | None = None
    max_new_tokens: int | None = None
    metric: str = "rouge_l"

    name = "seq2seq"
    choices = ("rouge_l", "bleu", "loss")
    saved = ("prefix", "beams", "max_new_tokens")
    cut_warning = "Cut the input of {rows} to {length:,} tokens."
    check_rows = 4  # it has no collapse to notice

    @classmethod
    def create(cls, labels: tuple[str, ...], config: Any) -> Self:
        starts = (getattr(config, f"{x}_token_id", None) for x in ("decoder_start", "pad"))
        return cls(next((start for start in starts if start is not None), 0))

    def before_training(self, model: Any, is_trained: bool) -> Self:
        model.set_generation(self.max_new_tokens, self.beams)
        return self

    def fitted(self, found: DatasetStats, examples: Iterable[Examples]) -> Self:
        longest = unknown = cut = count = 0
        for chunk in examples:
            longest = max(longest, int(chunk["targets"].lengths.max()))
            unknown += int(chunk["unknown"].values.sum())
            count += len(chunk)
            if "cut_target" in chunk.columns:  # which a store cached by an earlier version lacks
                cut += int(chunk["cut_target"].values.sum())
        if cut:
            log.warning(
                f"Cut {cut:,} of {counted(count, 'answer')} ({cut / count:.1%}) to {longest:,} "
                "tokens, so the model learns to end those targets early. --max-length sets the "
                "limit, as far as the model allows."
            )
        if unknown:
            log.warning(
                f"The tokenizer has no token for some characters in {counted(unknown, 'target')}, "
                "so the model cannot learn to write those. T5's lacks { } < and most scripts."
            )
        limit = max(longest + max(longest // 4, 8), self.max_new_tokens or 0)
        return replace(self, max_new_tokens=limit)

    def _sources(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        examples = tokenizer.encode([(self.prefix + row.texts[0], *row.texts[1:]) for row in rows])
        return Examples({name: examples[name] for name in ("tokens", "cut")})

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        """Encode one example for each of a row's references."""
        owners = np.repeat(np.arange(len(rows)), [len(row.label) for row in rows])
        sources = self._sources(rows, tokenizer).take(owners)
        targets, cut = tokenizer.encode_targets([text for row in rows for text in row.label])
        is_unknown = targets.values == tokenizer.hf_tokenizer.unk_token_id
        unknown = np.logical_or.reduceat(is_unknown, targets.offsets[:-1])
        flags = {"cut": sources["cut"].values, "cut_target": np.array(cut), "unknown": unknown}
        columns = {name: Ragged.from_scalars(x.astype(np.uint8)) for name, x in flags.items()}
        return Examples({"tokens": sources["tokens"], "targets": targets, **columns})

    def collate(self, examples: Examples) -> Batch:
        if "targets" not in examples.columns:
            return Batch(pack(examples["tokens"]))
        targets = examples["targets"]
        inputs = pack_pair(examples["tokens"], targets, self.decoder_start)
        return Batch(inputs, targets.values.astype(np.int64))

    def counts(self, examples: Examples) -> dict[str, float]:
        return {"token": len(examples["targets"].values)}

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        return {"token": model.summed_loss(batch.inputs, batch.targets)}

    def outputs(self, model: Any, batch: Batch) -> Tensor:
        """Compute each target token's loss or, without targets, generate with `model.write`.

        Generating does wait for the device, to see whether every text has ended.
        """
        if batch.targets is None:
            return model.write(batch.inputs, self._limit, self.beams)
        return model.losses(batch.inputs, batch.targets)

    def micro_batches(self, model: Any, examples: Examples, tokens: int) -> list[Indices]:
        if "targets" in examples.columns:
            return []
        return model.batches_to_write(examples["tokens"].lengths, tokens, self._limit, self.beams)

    @property
    def _limit(self) -> int:
        return self.max_new_tokens or _USUAL_LIMIT

    def sizes(self, examples: Examples) -> Indices:
        if "targets" in examples.columns:
            return examples["targets"].lengths
        return np.ones(len(examples), np.int64)

    def predict(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> list[Prediction]:
        written = run(self._sources(rows, tokenizer)).values
        ids = [row[row >= 0].tolist() for row in written]
        texts = tokenizer.hf_tokenizer.batch_decode(ids, skip_special_tokens=True)
        return [
            {"text": text.strip(), "truncated": bool(last >= 0)}
            for text, last in zip(texts, written[:, -1], strict=True)
        ]

    def metric_state(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> MetricState:
        examples, written = self.encode(rows, tokenizer), self.predict(rows, tokenizer, run)
        losses = run(Examples({name: examples[name] for name in ("tokens", "targets")})).values
        texts, references = [each["text"] for each in written], [row.label for row in rows]
        state = text_metric_state(texts, references)
        answers = [Answer(row, row.label[0], text) for row, text in zip(rows, texts, strict=True)]
        return state | {
            "by_row": replace(state["by_row"], answers=answers),
            "loss": losses.sum(dtype=np.float64),
            "tokens": len(losses),
            "truncated": sum(each["truncated"] for each in written),
        }

    def metrics(self, state: MetricState) -> dict[str, float]:
        return {"loss": float(state["loss"] / state["tokens"]), **text_metrics(state)}
