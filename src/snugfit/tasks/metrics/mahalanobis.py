"""How far a text's hidden states lie from those of the training texts.

The Mahalanobis distance of Lee et al. 2018, from one mean and on vectors of length 1.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.tasks.metrics import binomial

FEWEST_ROWS = 16
_SHRINKAGE = 0.3  # of the mean variance, added to each. Less magnifies the rounding of int8
_MARKED, _DOUBT = 0.05, 0.1  # more than that share of usual texts is marked only this often


class Topic(NamedTuple):
    """The region of the training texts.

    Attributes:
        layer: The one whose inputs are averaged over a text's tokens, to give its vector.
        whitening: [width, width]. Makes the training texts vary alike in every direction.
        limit: The largest squared distance of a text that is on topic.
    """

    layer: int
    mean: NDArray[np.float32]
    whitening: NDArray[np.float32]
    limit: float

    @classmethod
    def fit(cls, layer: int, vectors: NDArray[Any]) -> Self:
        """Fit to [rows, width]. The limit comes from each row's distance to all the others."""
        units, (rows, width) = _unit(vectors), vectors.shape
        centred = units - (mean := units.mean(0))
        scatter = centred.T @ centred
        scatter += (_SHRINKAGE * np.trace(scatter) / width + 1e-8) * np.eye(width)
        whitening = np.linalg.inv(np.linalg.cholesky(scatter)).T
        # Leaving a row out takes one outer product from the scatter (Sherman and Morrison).
        own, gain = np.square(centred @ whitening).sum(1), rows / (rows - 1)
        distances = np.sort(gain**2 * own / (1 - gain * own))
        beyond = 0
        while binomial.at_most(beyond + 1, rows, _MARKED) <= _DOUBT:
            beyond += 1
        limit = max(float(distances[-1 - beyond]), 1e-3)  # above rounding, if all texts are one
        return cls(layer, mean.astype(np.float32), whitening.astype(np.float32), limit)

    def distances(self, vectors: NDArray[Any]) -> NDArray[Any]:
        return np.square((_unit(vectors).astype(np.float32) - self.mean) @ self.whitening).sum(1)


def _unit(vectors: NDArray[Any]) -> NDArray[np.float64]:
    vectors = vectors.astype(np.float64)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
