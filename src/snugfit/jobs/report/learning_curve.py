"""Whether more labels would help, from a quick classifier on the warm start's frozen features."""

from typing import Any, TypedDict

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices
from snugfit.tasks.metrics.binomial import sign_test

_FOLDS, _SIZES = 5, (1, 2, 4)  # each fold is scored after training on so many of the others
_FEWEST_ROWS = 40
_MOST_ROWS, _MOST_SCORES = 10_000, 1 << 22  # rows, and rows times labels: about half a second
_SHRINKAGE = 0.1


class LearningCurve(TypedDict):
    points: list[list[float]]  # the rows trained on, and the accuracy
    p_value: float  # of the last step, in which the rows double
    rows: int  # in the sample


def learning_curve(features: NDArray[Any], classes: Indices) -> LearningCurve | None:
    """Cross-validate a linear discriminant on a fifth, two fifths and four fifths of the rows.

    It has a closed form, so that all fifteen fits take less time than the head's one.
    """
    order = np.random.default_rng(0).permutation(len(classes))[:_MOST_ROWS]
    order = order[np.argsort(classes[order], kind="stable")]
    labels, classes = np.unique(classes[order], return_inverse=True)
    if len(order) < max(_FEWEST_ROWS, _FOLDS * len(labels)):
        return None
    if len(order) * len(labels) > _MOST_SCORES:
        return None
    features = features[order] - features.mean(0)
    folds = [(features[n::_FOLDS], classes[n::_FOLDS]) for n in range(_FOLDS)]
    sums = [_sums(*fold, len(labels)) for fold in folds]
    right = []
    for size in _SIZES:
        hits = []
        for n, (x, y) in enumerate(folds):
            others = (sums[(n + step) % _FOLDS] for step in range(1, size + 1))
            hits.append(_predict(x, *map(sum, zip(*others, strict=True))) == y)
        right.append(np.concatenate(hits))
    better, worse = (int(x.sum()) for x in (right[-1] > right[-2], right[-1] < right[-2]))
    sizes = [len(order) * size // _FOLDS for size in _SIZES]
    points = [[size, float(hits.mean())] for size, hits in zip(sizes, right, strict=True)]
    return LearningCurve(points=points, p_value=sign_test(better, worse), rows=len(order))


def _sums(features: NDArray[Any], classes: Indices, labels: int) -> tuple[NDArray[Any], ...]:
    """Return each class's count and sum of features, and the sum of their outer products."""
    flags = (classes == np.arange(labels)[:, None]).astype(features.dtype)
    parts = flags.sum(1), flags @ features, features.T @ features
    return tuple(part.astype(np.float64) for part in parts)


def _predict(features: NDArray[Any], counts: Any, totals: Any, products: Any) -> Indices:
    means, width = totals / np.maximum(counts, 1)[:, None], len(products)
    # As if `width` more rows, and a share of the real ones, had varied alike in every direction.
    added, variance = width + _SHRINKAGE * counts.sum(), np.trace(products) / counts.sum() / width
    scatter = products - means.T @ totals + (added * variance + 1e-12) * np.eye(width)
    slopes = np.linalg.solve(scatter / (counts.sum() + added), means.T)
    biases = np.log(counts.clip(1e-300)) - (means.T * slopes).sum(0) / 2
    return (features @ slopes.astype(features.dtype) + biases).argmax(1)
