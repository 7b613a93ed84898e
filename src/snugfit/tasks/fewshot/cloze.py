"""Cloze classification by the word that a masked LM predicts, with PET's or ADAPET's loss.

Schick and Schütze 2021, and Tam et al. 2021.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Examples, Indices, Ragged, offsets_of
from snugfit.core.packed import Array, Packed, pack
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.fewshot.patterns import Pattern
from snugfit.tasks.fewshot.verbalizer import Verbalizer, Words, fill_mask
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.task import Run, upcast

if TYPE_CHECKING:
    from torch import Tensor

# The "class" of a row that asks for no label, but for its masked "targets": as they were, or,
# since a wrong label's word is written in it, anything else.
RESTORES, MISLEADS = -1, -2


@dataclass(frozen=True)
class Batch:
    """A micro-batch of questions (rows that ask for a label) and of masked-LM rows.

    `slots` and `masked` index the model's hidden states.
    """

    inputs: Packed
    slots: Array  # [questions, longest word]
    ids: Array  # [questions, words, longest word]
    weights: Array  # Like `ids`: what each token adds to its word's score.
    means: Array  # [words, labels]
    classes: Array  # [questions]
    masked: Array  # [targets]
    targets: Array  # [targets]
    restores: Array  # [targets]


@dataclass(frozen=True, kw_only=True)
class Cloze(Classify):
    """A classifier that scores each label by its verbalizer's words at a pattern's mask.

    Attributes:
        mask: The mask token's id.
        mlm_weight: The share of the loss that masked tokens have.
        is_decoupled: Whether the losses are ADAPET's.
    """

    verbalizer: Verbalizer
    mask: int
    mlm_weight: float = 0.0
    is_decoupled: bool = False

    saved = ()  # a pattern is never read in windows

    @classmethod
    def of(
        cls,
        labels: tuple[str, ...],
        columns: Sequence[str],
        pattern: str,
        words: Words,
        tokenizer: Tokenizer,
    ) -> Self:
        verbalizer = Verbalizer.of(Pattern(pattern, tuple(columns)), words, labels, tokenizer)
        return cls(labels, verbalizer=verbalizer, mask=tokenizer.hf_tokenizer.mask_token_id)

    def encode(self, rows: Sequence[Row], tokenizer: Tokenizer) -> Examples:
        """Fill the pattern, with one mask, for each row. An unlabelled row gets the first label."""
        rows = [row._replace(label=self.labels[0]) if row.label is None else row for row in rows]
        classes = Ragged.from_scalars(self._classes(rows).astype(np.int32))
        examples = self.verbalizer.encode([row.texts for row in rows], tokenizer)
        return Examples(examples.columns | {"class": classes})

    def questions(self, examples: Examples, masks: Indices | None = None) -> Examples:
        """Expand each row's mask to `masks` tokens, ready to collate.

        The default, which training uses, has room for the longest word.
        """
        masks = self.verbalizer.table(examples)[1].max(1) if masks is None else masks
        fills = Ragged(np.full(masks.sum(), self.mask), offsets_of(masks))
        nothing = Ragged(np.zeros(0, np.int32), np.zeros(len(examples) + 1, np.int64))
        return Examples(fill_mask(examples, fills).columns | {"targets": nothing})

    def collate(self, examples: Examples) -> Any:
        reads, classes = examples["positions"], examples["class"].values.astype(np.int64)
        asks = classes >= 0
        ids, sizes = self.verbalizer.table(examples.take(np.flatnonzero(asks)))
        steps = np.arange(ids.shape[2])
        weights = (steps < sizes[..., None]).astype(np.float32)
        # Words from the row differ in length by chance, so theirs is a mean.
        weights = weights if self.verbalizer.is_fixed else weights / weights.sum(2, keepdims=True)
        return Batch(
            inputs=pack(examples["tokens"], examples.columns.get("segments"), reads),
            slots=reads.offsets[:-1][asks, None] + np.minimum(steps, reads.lengths[asks, None] - 1),
            ids=ids,
            weights=weights,
            means=self.verbalizer.means,
            classes=classes[asks],
            masked=np.flatnonzero(np.repeat(~asks, reads.lengths)),
            targets=examples["targets"].values.astype(np.int64),
            restores=np.repeat(classes == RESTORES, examples["targets"].lengths),
        )

    def counts(self, examples: Examples) -> dict[str, float]:
        questions = int((examples["class"].values >= 0).sum())
        return {"label": questions, "token": len(examples["targets"].values)}

    def losses(self, model: Any, batch: Any) -> dict[str, Tensor]:
        states, terms = model(batch.inputs), {}
        if len(batch.classes):
            terms["label"] = (1 - self.mlm_weight) * self._label_loss(model, states, batch)
        if len(batch.targets) and self.is_decoupled:
            logs = model.log_probabilities(states[batch.masked]).gather(1, batch.targets[:, None])
            terms["token"] = self.mlm_weight * _binary_losses(logs[:, 0], batch.restores).sum()
        elif len(batch.targets):
            terms["token"] = self.mlm_weight * model.token_loss(states[batch.masked], batch.targets)
        return terms

    def _label_loss(self, model: Any, states: Tensor, batch: Batch) -> Tensor:
        if self.is_decoupled:
            return self._decoupled_loss(model, states, batch)
        scores = self._word_scores(model, states, batch)
        scores = (scores[..., None] * batch.means).sum(1)  # a product would be in half precision
        own = scores.gather(1, batch.classes[:, None])
        if self.verbalizer.is_one_token:
            return (scores.logsumexp(1, keepdim=True) - own).sum()
        # The true label has a margin of 0 over itself, which adds a constant 1.
        return (1 - own + scores).clamp_min(0).sum() - len(scores)

    def _decoupled_loss(self, model: Any, states: Tensor, batch: Batch) -> Tensor:
        logs = _at_slots(model, states, batch).gather(2, batch.ids.mT).mT
        is_own = (batch.means.T[batch.classes] > 0)[..., None].expand_as(logs)
        counts = batch.weights > 0
        if self.verbalizer.other is not None:
            counts[:, self.verbalizer.other] = False
        # A token that the true word has in the same place is no mistake.
        same = batch.ids[:, :, None] == batch.ids[:, None]
        counts = counts & (is_own | ~(same & (is_own & counts)[:, None]).any(2))
        losses = _binary_losses(logs, is_own) * counts
        return (losses.sum((1, 2)) / counts.sum((1, 2))).sum()

    def _word_scores(self, model: Any, states: Tensor, batch: Batch) -> Tensor:
        """Score [questions, words]: logits if each word is one token, else log-probabilities."""
        if self.verbalizer.is_one_token:
            return upcast(model.logits_of(states[batch.slots[:, 0]], batch.ids[0, :, 0]))
        every = _at_slots(model, states, batch)
        logs = every.gather(2, batch.ids.mT).mT.clone()
        if (other := self.verbalizer.other) is not None:
            best, ids = every.topk(2)
            logs[:, other] = best[..., 1].where(ids[..., 0] == batch.ids[:, other], best[..., 0])
        return (logs * batch.weights).sum(2)

    def outputs(self, model: Any, batch: Any) -> Tensor:
        return self._word_scores(model, model(batch.inputs), batch)

    def scores(self, examples: Examples, run: Run) -> NDArray[Any]:
        """Compute [rows, labels], scoring each word with as many masks as it has tokens."""
        sizes = self.verbalizer.table(examples)[1]
        scores = np.empty(sizes.shape, np.float64)
        # Only the first pass has the "cut" column, so that a truncated row is counted once.
        uncounted = Examples({name: x for name, x in examples.columns.items() if name != "cut"})
        for masks in np.unique(sizes, axis=1).T:
            fits = sizes == masks[:, None]
            scores[fits] = run(self.questions(examples, masks)).values[fits]
            examples = uncounted
        return scores @ self.verbalizer.means

    def log_probabilities(self, rows: Sequence[Row], tokenizer: Tokenizer, run: Run) -> Any:
        scores = self.scores(self.encode(rows, tokenizer), run)
        return scores - np.logaddexp.reduce(scores, 1, keepdims=True)


def _at_slots(model: Any, states: Tensor, batch: Batch) -> Tensor:
    """Compute the log-probabilities at the masks, [questions, longest word, vocabulary]."""
    return model.log_probabilities(states[batch.slots.flatten()]).unflatten(0, batch.slots.shape)


def _binary_losses(logs: Tensor, is_right: Tensor) -> Tensor:
    """Compute -log p where a token is right, and -log(1 - p) where it is wrong."""
    return -logs.where(is_right, (-logs.clamp_max(-1e-6).expm1()).log())
