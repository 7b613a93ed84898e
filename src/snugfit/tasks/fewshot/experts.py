"""The `auto` method's teacher: stacking of weak experts, self-training and label propagation.

A view is one feature vector for each row. A hint is a score for each row and label that comes from
the labels' names. In both, the labelled rows come first. docs/fewshot.md gives the reasons.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices
from snugfit.tasks.fewshot.ensemble import softmax

Matrix = NDArray[Any]
Features = tuple[dict[str, Matrix], dict[str, Matrix]]  # views and hints, by name

_RIDGE = 1.0  # on rows of unit length
_TOTAL_WEIGHT, _L2_PENALTY = 2.0, 10.0  # the penalty pulls weights to their shares of the total
_FAVOUR = 4.0  # a favoured expert's share, against any other's
_SHARPNESS = 3.0  # the spread of the logits that rows pass on to each other
_BALANCE = 0.3  # how far the pool's classes are evened out, from 0 to 1
_LABELLED_WEIGHT, _ANCHOR, _POOL_RIDGE = 3.0, 0.3, 0.003
_ROWS_FOR_A_ROUND, _MOST_ROUNDS = 50, 8  # rows of the pool for each label
_NEIGHBOURS, _CLOSENESS, _HOPS, _NEIGHBOUR_SHARE = 7, 8.0, 6, 0.7
_BLOCK_ROWS = 256


class Combined(NamedTuple):
    scores: Matrix  # [rows, labels]
    weights: dict[str, float]  # of each view and hint, as shares
    accuracy: float | None  # on the labelled rows, each left out in turn


def unit(vectors: Matrix) -> Matrix:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def centred(vectors: Matrix) -> Matrix:
    return vectors - vectors.mean(0)


def anchored(values: Matrix, classes: Indices) -> Matrix:
    """Make a view of a few columns, with 0 midway between the classes however skewed the pool."""
    shots = values[: len(classes)]
    middle = np.mean([shots[classes == label].mean(0) for label in np.unique(classes)], 0)
    return (values - middle) / max(np.linalg.norm(shots - middle) / len(shots) ** 0.5, 1e-12)


def stack_experts(
    views: Mapping[str, Matrix],
    hints: Mapping[str, Matrix],
    classes: Indices,
    labels: int,
    favoured: Collection[str] = (),
) -> Combined:
    """Combine the hints and a ridge regression on each view, weighted by leave-one-out fit."""
    experts = {name: _standard(centred(hint)) for name, hint in hints.items()}
    if len(classes):
        experts |= {name: _standard(_regressed(x, classes, labels)) for name, x in views.items()}
    scores = np.stack(list(experts.values()), -1)
    fair, prior = _fair_rows(classes), [_FAVOUR if name in favoured else 1 for name in experts]
    weights = stacking_weights(scores[fair], classes[fair], np.array(prior) / sum(prior))
    total = scores @ weights.astype(scores.dtype)
    accuracy = float((total[fair].argmax(1) == classes[fair]).mean()) if len(fair) else None
    shares = dict(zip(experts, (weights / weights.sum()).tolist(), strict=True))
    return Combined(_standard(total), shares, accuracy)


def skill(
    views: Mapping[str, Matrix], hints: Mapping[str, Matrix], classes: Indices, labels: int
) -> float:
    """Return the correlation of the left-out scores with the classes: 0 by chance, and at most 1.

    On a few rows it is steadier than the accuracy or the loss.
    """
    scores, fair = stack_experts(views, hints, classes, labels).scores, _fair_rows(classes)
    right = np.eye(labels)[classes[fair]]
    return float((_standard(scores[fair]) * _standard(right)).mean()) if len(fair) else 0.0


def _fair_rows(classes: Indices) -> Indices:
    """Return the rows that can be left out. A label's only row cannot be told from the others."""
    return np.flatnonzero(np.bincount(classes)[classes] > 1)


def stacking_weights(scores: Matrix, classes: Indices, shares: Matrix) -> Matrix:
    """Fit the non-negative weights under which [rows, labels, experts] best predict the classes."""
    weights = prior = _TOTAL_WEIGHT * shares
    right = scores[np.arange(len(classes)), classes].sum(0)
    for turn in range(40 * len(prior)):  # Newton's steps, on one weight at a time
        index, probs = turn % len(prior), softmax(scores @ weights)
        own = scores[..., index]
        means = (probs * own).sum(1)
        slope = means.sum() - right[index] + _L2_PENALTY * (weights[index] - prior[index])
        curve = (probs * own**2).sum() - means @ means + _L2_PENALTY
        weights = weights.copy()
        weights[index] = max(weights[index] - np.clip(slope / curve, -0.25, 0.25), 0)
    return weights if weights.any() else prior


def self_trained(view: Matrix, scores: Matrix, classes: Indices) -> Matrix:
    """Rescore each row by a ridge regression on all the others' scores, for several rounds."""
    (rows, labels), shots = scores.shape, len(classes)
    rounds = min((rows - shots) // (labels * _ROWS_FOR_A_ROUND), _MOST_ROUNDS)
    if not rounds:
        return scores
    first, smooth = scores, _Ridge(view, _row_weights(rows, shots), _POOL_RIDGE * rows / labels)
    for _ in range(rounds):
        guessed = _standard(smooth.left_out(centred(label_probs(scores, classes))))
        scores = _standard((1 - _ANCHOR) * guessed + _ANCHOR * first)
    return scores


def label_probs(scores: Matrix, classes: Indices) -> Matrix:
    """Convert scores to probabilities, [rows, labels]. Those of a labelled row are one-hot."""
    counts = np.bincount(classes, minlength=scores.shape[1]) + 1
    probs = softmax(_balanced(_SHARPNESS * scores, counts / counts.sum()))
    probs[: len(classes)] = np.eye(len(counts))[classes]
    return probs


def propagated(view: Matrix, probs: Matrix, shots: int) -> Matrix:
    """Run label propagation: mix each row's probabilities with its nearest neighbours'."""
    if len(view) <= 4 * _NEIGHBOURS:
        return probs
    found = [_nearest(view, start) for start in range(0, len(view), _BLOCK_ROWS)]
    near, cosines = map(np.concatenate, zip(*found, strict=True))
    votes = softmax(_CLOSENESS * cosines + np.log(_row_weights(len(view), shots))[near])
    first = probs
    for _ in range(_HOPS):
        neighbours = sum(votes[:, [n]] * probs[near[:, n]] for n in range(_NEIGHBOURS))
        probs = (1 - _NEIGHBOUR_SHARE) * first + _NEIGHBOUR_SHARE * neighbours
        probs[:shots] = first[:shots]
    return probs


def _nearest(view: Matrix, start: int) -> tuple[Indices, Matrix]:
    cosines = view[start : start + _BLOCK_ROWS] @ view.T
    np.fill_diagonal(cosines[:, start:], -1)
    near = np.argpartition(cosines, -_NEIGHBOURS, 1)[:, -_NEIGHBOURS:].copy()
    return near, np.take_along_axis(cosines, near, 1)


def _row_weights(rows: int, shots: int) -> Matrix:
    return np.where(np.arange(rows) < shots, _LABELLED_WEIGHT, 1).astype(np.float32)


class _Ridge:
    """A weighted ridge regression, with leave-one-out predictions that need no new fit."""

    def __init__(self, inputs: Matrix, weights: Matrix, penalty: float) -> None:
        gram = (inputs.T * weights) @ inputs + penalty * np.eye(inputs.shape[1])
        self._inputs = inputs
        self._solver = np.linalg.inv(gram).astype(inputs.dtype) @ inputs.T * weights
        self._leverage = np.einsum("rw,wr->r", inputs, self._solver)[:, None]

    def slopes(self, targets: Matrix) -> Matrix:
        return self._solver @ targets.astype(self._inputs.dtype)

    def left_out(self, targets: Matrix) -> Matrix:
        """Predict each row as if it had been left out of the fit."""
        fitted = self._inputs @ self.slopes(targets)
        return (fitted - self._leverage * targets) / (1 - self._leverage)


def _regressed(view: Matrix, classes: Indices, labels: int) -> Matrix:
    """Score every row by a class-balanced ridge regression. A label with no row scores 0."""
    counts, shots = np.bincount(classes, minlength=labels), len(classes)
    present = int(np.count_nonzero(counts))
    targets = (np.eye(labels)[classes] - 1 / max(present, 2)) * (counts > 0)
    weights = (shots / present / counts[classes]).astype(view.dtype)
    ridge = _Ridge(view[:shots], weights, _RIDGE)
    return np.concatenate([ridge.left_out(targets), view[shots:] @ ridge.slopes(targets)])


def _standard(scores: Matrix) -> Matrix:
    scores = scores - scores.mean(1, keepdims=True)
    return (scores / max(scores.std(), 1e-12)).astype(np.float32)


def _balanced(logits: Matrix, shares: Matrix) -> Matrix:
    """Shift logits part of the way to where the labels have these shares (Sinkhorn scaling)."""
    shift = np.zeros(logits.shape[1])
    for _ in range(30):
        shift += np.log(shares / (softmax(logits + shift).mean(0) + 1e-12))
    return logits + _BALANCE * shift
