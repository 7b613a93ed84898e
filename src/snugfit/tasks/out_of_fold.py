"""Each label's probability for a row, from frozen features and every label but the row's own.

A wrong label is one that the other rows speak against (Northcutt et al. 2021, "confident
learning"). Two views of them are averaged: a logistic regression, cross-validated, and a vote of
the nearest rows. On Banking77 the pair finds more changed labels than either does alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional

from snugfit.tasks.warm_start import BIAS_INPUT, PENALTIES, ROUGH_TOLERANCE, is_too_wide, minimise

FOLDS = 5
_NEIGHBOURS, _TEMPERATURE = 30, 0.1  # the latter divides their cosines, before a softmax
_BLOCK_NUMBERS = 1 << 22
_VOTE_SHARE = 0.75
_POWER = 0.2
_CLEARLY_WORSE = 1.02
_RARE = 0.05  # a share of rows without any label


class Items(NamedTuple):
    """Labelled texts, or words.

    Attributes:
        vectors: [items, width].
        labels: [items, most]. Each item's label ids, padded with -1.
        folds: [items]. Items of one text share a fold.
        keys: [items]. A hash of that text, so that a copy of it gets no vote.
    """

    vectors: Tensor
    labels: Tensor
    folds: Tensor
    keys: Tensor

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        most = max(part.labels.shape[1] for part in parts)
        padded = (
            x._replace(labels=functional.pad(x.labels, (0, most - x.labels.shape[1]), value=-1))
            for x in parts
        )
        return cls(*map(torch.cat, zip(*padded, strict=True)))

    def blocks(self, width: int) -> list[Self]:
        """Split the items, so that a matrix of a block by `width` stays small."""
        size = max(_BLOCK_NUMBERS // width, 1)
        return [type(self)(*block) for block in zip(*(x.split(size) for x in self), strict=True)]


def flags(labels: Tensor, count: int) -> Tensor:
    """Turn padded ids into [items, count] of 0 and 1."""
    return torch.zeros(len(labels), count + 1).scatter_(1, labels + 1, 1.0)[:, 1:]


@dataclass(frozen=True)
class OutOfFold:
    """The two views, fitted on a sample. They also serve for items outside it.

    Attributes:
        has_any: Whether nearly every item has at least one label.
        boosts: [labels]. A factor for each tag's probability, higher for rarer ones. Without it,
            right entities that are merely hard would crowd out the missed ones.
        heads: [folds, labels, width + 1], each fitted without its fold. None if there are so many
            labels that the vote must do alone.
        voters: The sample, with centred vectors of length 1. None if there is no vote.
        weights: [voters]. Lower for one whose own label the heads doubt.
    """

    count: int
    is_multilabel: bool
    has_any: bool
    boosts: Tensor | None
    mean: Tensor
    spread: Tensor
    heads: Tensor | None = None
    voters: Items | None = None
    weights: Tensor | None = None

    @classmethod
    def fit(cls, sample: Items, count: int, task: str) -> Self:
        """Fit for `count` labels. For several labels and for tags, a vote did not help the head."""
        is_multilabel, firsts = task == "multilabel", sample.labels[:, 0]
        has_any = bool((firsts < 0).float().mean() < _RARE)
        boosts = firsts.bincount(minlength=count).add(1).rsqrt() if task == "tag" else None
        mean = sample.vectors.mean(0)
        spread = sample.vectors.var(0, correction=0).mean().sqrt().clamp_min(1e-6)
        judge = cls(count, is_multilabel, has_any, boosts, mean, spread)
        weights = torch.ones(len(firsts))
        if not is_too_wide(count, *sample.vectors.shape):
            data = _inputs(sample.vectors, mean, spread), flags(sample.labels, count), sample.folds
            judge = replace(judge, heads=_fit_heads(*data, is_multilabel))
            if task != "classify":
                return judge
            del data
            weights = torch.cat(list(map(judge._credit, judge.blocks(sample))))
        voters = sample._replace(vectors=functional.normalize(sample.vectors - mean))
        return replace(judge, voters=voters, weights=weights)

    def blocks(self, items: Items) -> list[Items]:
        return items.blocks(max(self.count, len(self.voters.keys) if self.voters else 0))

    def probabilities(self, items: Items) -> Tensor:
        """Return [items, labels] for one of `blocks`."""
        if self.heads is None or self.voters is None:
            found = self._vote(items) if self.heads is None else self._regress(items)
        else:
            found = self._regress(items).lerp(self._vote(items), _VOTE_SHARE)
        if self.is_multilabel and self.has_any:  # which is evidence for each label
            found /= (1 - (1 - found).prod(1, keepdim=True)).maximum(found).clamp_min(1e-12)
        return found if self.boosts is None else functional.normalize(found * self.boosts, p=1)

    def _regress(self, items: Items) -> Tensor:
        assert self.heads is not None
        inputs = _inputs(items.vectors, self.mean, self.spread)
        logits = inputs.new_empty(len(inputs), self.count)
        for fold, head in enumerate(self.heads):
            logits[items.folds == fold] = inputs[items.folds == fold] @ head.T
        return logits.sigmoid() if self.is_multilabel else logits.softmax(1)

    def _credit(self, items: Items) -> Tensor:
        found = self._regress(items)
        return (found.gather(1, items.labels)[:, 0] / found.amax(1)).sqrt()

    def _vote(self, items: Items) -> Tensor:
        assert self.voters is not None
        assert self.weights is not None
        cosines = functional.normalize(items.vectors - self.mean) @ self.voters.vectors.T
        is_copy = items.keys[:, None] == self.voters.keys
        # With few rows of each label, most of the nearest 30 would have to be of others.
        size = min(_NEIGHBOURS, max(len(self.weights) // self.count, 1))
        cosines, nearest = cosines.masked_fill_(is_copy, -torch.inf).topk(size)
        shares = (cosines / _TEMPERATURE + self.weights[nearest].log()).softmax(1).nan_to_num()
        labels = self.voters.labels[nearest]
        shares = shares[:, :, None].expand_as(labels).flatten(1)
        votes = shares.new_zeros(len(shares), self.count + 1)
        return votes.scatter_add_(1, labels.flatten(1) + 1, shares)[:, 1:].clamp(max=1)


def doubts(probabilities: Tensor, own: Tensor, is_multilabel: bool) -> Tensor:
    """Score from 0 to 1 how far the probabilities speak against the flags in `own`.

    Above 0.5, another answer is likelier. The two answers' probabilities are compared as fifth
    roots: their plain difference is the best at finding labels of a similar class, and that of
    their logarithms at finding labels that are far off.

    Returns:
        [items], or [items, labels] if each label is a question of its own.
    """
    if is_multilabel:
        given = torch.where(own > 0, probabilities, 1 - probabilities)
        other = 1 - given
    else:
        given, other = (probabilities * own).sum(1), (probabilities * (1 - own)).amax(1)
    return (1 + other**_POWER - given**_POWER) / 2


def _inputs(vectors: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
    inputs = functional.pad(vectors, (0, 1), value=BIAS_INPUT)
    inputs[:, :-1].sub_(mean).div_(spread)
    return inputs


def _fit_heads(inputs: Tensor, targets: Tensor, folds: Tensor, is_multilabel: bool) -> Tensor:
    """Choose the penalty as the warm start does, on the first fold, and then fit the others."""

    def losses(head: Tensor) -> Tensor:
        logits = inputs @ head.T
        normalizers = functional.softplus(logits).sum(1) if is_multilabel else logits.logsumexp(1)
        return normalizers - (logits * targets).sum(1)

    def regress(fold: int, penalty: float, start: Tensor) -> Tensor:
        weights = (folds != fold).float()

        def objective(head: Tensor) -> Tensor:
            return (losses(head) @ weights + penalty / 2 * head.square().sum()) / len(inputs)

        return minimise(objective, start, ROUGH_TOLERANCE)

    # The other folds start from zero too: the first one's head has seen their labels.
    first = head = zero = inputs.new_zeros(targets.shape[1], inputs.shape[1])
    chosen, lowest = PENALTIES[0], torch.inf
    for penalty in PENALTIES:
        head = regress(0, penalty, head)
        if (loss := float(losses(head)[folds == 0].sum())) < lowest:
            first, chosen, lowest = head, penalty, loss
        elif loss > _CLEARLY_WORSE * lowest:  # under strong penalties, a rough fit may not move
            break
    return torch.stack([first, *(regress(fold, chosen, zero) for fold in range(1, FOLDS))])
