"""PET's ensembling of its models' scores for the unlabelled pool, and iPET's sampling from them."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices

_ANNOTATOR_SHARE = 0.25
_LIKELIEST = 100


def merged(scores: Sequence[NDArray[Any]], weights: Sequence[float]) -> NDArray[Any]:
    """Average logits with these weights, or equally if all the weights are 0."""
    return np.average(scores, 0, weights if any(weights) else None)


def softmax(logits: NDArray[Any]) -> NDArray[Any]:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def annotators(model: int, models: int, rng: np.random.Generator) -> list[int]:
    """Pick a model's annotators: a quarter of the others, at least one, or itself if alone."""
    others = [other for other in range(models) if other != model] or [model]
    count = max(round(_ANNOTATOR_SHARE * (models - 1)), 1)
    return sorted(rng.choice(others, count, replace=False).tolist())


def quotas(counts: Sequence[int], generation: int, growth: float) -> list[int]:
    """Return how many pool rows to add for each label, in proportion to the labelled `counts`.

    Without any labelled rows, generation 1 gets 10, or one for each label if that is more. A label
    that alone has none is taken to have one.
    """
    if not any(counts):
        total = round(max(10, len(counts)) * growth ** (generation - 1))
        return [total // len(counts) + (n < total % len(counts)) for n in range(len(counts))]
    return [int(max(count, 1) * (growth**generation - 1)) for count in counts]


def draw_rows(
    logits: Iterable[NDArray[Any]], wanted: Sequence[int], rng: np.random.Generator, is_blind: bool
) -> list[Indices]:
    """Draw each label's quota from the rows predicted as it, weighted by their confidence.

    Too few are repeated. A label that no row gets draws from the 100 where it is most probable, as
    every label does if the models are untrained, or `is_blind`.

    Args:
        logits: The whole pool's, a part at a time. Only the best rows so far are kept.
    """
    drawn = [_TopK(count) for count in wanted]
    likeliest = [_TopK(_LIKELIEST) for _ in wanted]
    start = 0
    for part in logits:
        probs, rows = softmax(part.astype(np.float64)) + 1e-30, start + np.arange(len(part))
        # The highest of log p plus Gumbel noise are a draw without replacement.
        keys = np.log(probs.max(1)) + rng.gumbel(size=len(part))
        winners = probs.argmax(1)
        for label in range(len(wanted)):
            drawn[label].offer(rows[winners == label], keys[winners == label])
            likeliest[label].offer(rows, np.log(probs[:, label]))
        start += len(part)
    for label, top in enumerate(likeliest):
        if is_blind or not len(drawn[label].rows):
            drawn[label] = _TopK(wanted[label])
            drawn[label].offer(top.rows, top.keys + rng.gumbel(size=len(top.keys)))
    return [np.resize(top.rows, top.size) for top in drawn]


class _TopK:
    """A running top-k: the `size` rows with the highest keys, highest first."""

    def __init__(self, size: int) -> None:
        self.size, self.rows, self.keys = size, np.zeros(0, np.int64), np.zeros(0)

    def offer(self, rows: Indices, keys: NDArray[Any]) -> None:
        rows, keys = np.append(self.rows, rows), np.append(self.keys, keys)
        order = np.argsort(-keys, kind="stable")[: self.size]
        self.rows, self.keys = rows[order], keys[order]
