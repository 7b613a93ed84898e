"""Off-topic texts: those whose hidden states are far from the usual, or that fit no class.

The first test is the Mahalanobis distance of Lee et al. 2018, from one mean and on vectors of
length 1. It finds other subjects. The second is the largest logit (Hendrycks et al. 2022), which
finds new classes of the same subject.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.tasks.metrics import binomial

FEWEST_ROWS = 16
_SHRINKAGE = 0.3  # of the mean variance, added to each. Less magnifies the rounding of int8
_MARKED, _DOUBT = 0.05, 0.1  # more than that share of usual texts is marked only this often
_BY_LOGIT = 0.02  # the part of that share that the second test takes
_LOGITS = np.append(0, 2 ** (np.arange(-128, 256) / 32))


def logit_tally(logs: NDArray[Any]) -> NDArray[Any]:
    """Count the rows whose largest logit lies from each of `_LOGITS` to the next."""
    places = np.searchsorted(_LOGITS, np.nan_to_num(_largest(logs)).clip(0), side="right") - 1
    return np.bincount(places, minlength=len(_LOGITS))


def least_logit(tally: NDArray[Any]) -> float:
    """Return the highest limit that few enough rows are under, or 0 if they are too few to tell.

    They must be validation rows, since a model is surer of those that it has trained on.
    """
    allowed = int(_BY_LOGIT * (tally.sum() + 1)) - 1
    return float(_LOGITS[np.argmax(tally.cumsum() > allowed)])


def _largest(logs: NDArray[Any]) -> NDArray[Any]:
    """Return the largest logit, once they are centred on 0, which log-probabilities also give."""
    return logs.max(1) - logs.mean(1)


class Topic(NamedTuple):
    """The region of the training texts.

    Attributes:
        layer: The one whose inputs are averaged over a text's tokens, to give its vector.
        whitening: [width, width]. Makes the training texts vary alike in every direction.
        limit: The largest squared distance of a text that is on topic.
        least_logit: The lowest that such a text's largest logit may be; 0 for no such test.
    """

    layer: int
    mean: NDArray[np.float32]
    whitening: NDArray[np.float32]
    limit: float
    least_logit: float

    @classmethod
    def fit(cls, layer: int, vectors: NDArray[Any], least_logit: float = 0.0) -> Self:
        """Fit to [rows, width]. The limit comes from each row's distance to all the others."""
        units, (rows, width) = _unit(vectors), vectors.shape
        centred = units - (mean := units.mean(0))
        scatter = centred.T @ centred
        scatter += (_SHRINKAGE * np.trace(scatter) / width + 1e-8) * np.eye(width)
        whitening = np.linalg.inv(np.linalg.cholesky(scatter)).T
        # Leaving a row out takes one outer product from the scatter (Sherman and Morrison).
        own, gain = np.square(centred @ whitening).sum(1), rows / (rows - 1)
        distances = np.sort(gain**2 * own / (1 - gain * own))
        beyond, share = 0, _MARKED - _BY_LOGIT * bool(least_logit)
        while binomial.at_most(beyond + 1, rows, share) <= _DOUBT:
            beyond += 1
        limit = max(float(distances[-1 - beyond]), 1e-3)  # above rounding, if all texts are one
        return cls(layer, mean.astype(np.float32), whitening.astype(np.float32), limit, least_logit)

    def excludes(self, logs: NDArray[Any], vectors: NDArray[Any]) -> NDArray[np.bool_]:
        is_far = self.distances(vectors) > self.limit
        return is_far | (_largest(logs).clip(0) < self.least_logit)

    def distances(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return np.square((_unit(vectors).astype(np.float32) - self.mean) @ self.whitening).sum(1)


def _unit(vectors: NDArray[Any]) -> NDArray[np.float64]:
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
