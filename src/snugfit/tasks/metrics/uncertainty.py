"""95% intervals for a task's main metric, and paired tests of two models. All are seeded."""

from collections.abc import Callable, Iterator
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.tasks.metrics.binomial import least_share
from snugfit.tasks.metrics.row_scores import RowScores, ratio

SIGNIFICANCE = 0.05
_TAIL = SIGNIFICANCE / 2
_BLOCKS, _BLOCK = 16, 250  # resamples are drawn a block at a time, to bound their memory
_NORMAL = NormalDist()

Statistic = Callable[[NDArray[Any]], NDArray[Any]]  # of sums over rows, with any leading axes


def interval(scores: RowScores) -> list[float]:
    """Return the metric's interval: Clopper and Pearson's for a count, and else a bootstrap's."""
    rows, value = scores.rows, scores.value
    if scores.is_count:
        right = round(value * rows)
        return [least_share(right, rows, _TAIL), 1 - least_share(rows - right, rows, _TAIL)]
    low, high = _bootstrap(scores.groups, ratio)
    if scores.metric in ("loss", "spearman"):  # which are no fractions
        return [low, high]
    # Resampling shows only the kinds of row that were seen, so 20 right answers would give [1, 1].
    # A kind that none of the rows shows may be as much as 1 - seen of the data.
    seen = _TAIL ** (1 / max(rows, 1))
    return [min(low, value * seen), max(high, 1 - (1 - value) * seen)]


def difference_interval(ours: RowScores, theirs: RowScores) -> list[float]:
    """Return the interval of our metric less theirs, resampling the same rows for both."""
    return _bootstrap(np.stack(_aligned(ours, theirs), 1), _difference)


def permutation_test(ours: RowScores, theirs: RowScores) -> float:
    """Return how often the difference is as large if each row's two results may change places."""
    first, second = _aligned(ours, theirs)
    totals, swaps = np.stack([first.sum(0), second.sum(0)]), np.stack([second - first] * 2, 1)
    swaps[:, 1] *= -1
    found, rng = abs(_difference(totals)), np.random.default_rng(0)
    drawn = (rng.integers(2, size=(_BLOCK, len(swaps))) for _ in range(_BLOCKS))
    sizes = np.abs([_difference(totals + np.tensordot(each, swaps, 1)) for each in drawn])
    rounding = 1e-10 * np.abs(ratio(totals)).max()
    return float(1 - np.count_nonzero(sizes < found - rounding) / (1 + sizes.size))


def _difference(sums: NDArray[Any]) -> NDArray[Any]:
    values = ratio(sums)
    return values[..., 0] - values[..., 1]


def _aligned(*models: RowScores) -> list[NDArray[Any]]:
    """Return each model's groups, with the labels of all the models in one order."""
    places = {label: n for n, label in enumerate(sorted({x for m in models for x in m.labels}))}
    aligned = []
    for model in models:
        groups = model.groups
        aligned.append(np.zeros((len(groups), len(places) or 1, 2)))
        aligned[-1][:, [places[label] for label in model.labels] or [0]] = groups
    return aligned


def _bootstrap(groups: NDArray[Any], statistic: Statistic) -> list[float]:
    """Compute the bias-corrected and accelerated interval (Efron 1987). It holds the estimate."""
    total = groups.sum(0)
    value = float(statistic(total))
    if len(groups) < 2 or not np.isfinite(value):
        return [value, value]
    found = np.concatenate([statistic(np.tensordot(x, groups, 1)) for x in _draws(len(groups))])
    below = (np.mean(found < value) + np.mean(found <= value)) / 2
    bias = _NORMAL.inv_cdf(float(np.clip(below, 0.001, 0.999)))
    left_out = statistic(total - groups)
    pulls = left_out.mean() - left_out
    pulls /= np.linalg.norm(pulls) or 1
    acceleration = (pulls**3).sum() / 6
    # Resamples of a few rows vary too little, so reach as far as Student's t (Hesterberg 2015).
    reach, freedom = _NORMAL.inv_cdf(1 - _TAIL), len(groups) - 1
    reach *= (1 + (reach**2 + 1) / (4 * freedom)) * (1 + 1 / freedom) ** 0.5
    ends = (z / max(1 - acceleration * z, 1e-3) for z in (bias - reach, bias + reach))
    low, high = np.quantile(found, [_NORMAL.cdf(bias + end) for end in ends])
    return [min(float(low), value), max(float(high), value)]


def _draws(count: int) -> Iterator[NDArray[Any]]:
    """Yield [resamples, count]: how often each group is drawn."""
    rng, starts = np.random.default_rng(0), count * np.arange(_BLOCK)[:, None]
    for _ in range(_BLOCKS):
        drawn = starts + rng.integers(count, size=(_BLOCK, count))
        yield np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape)
