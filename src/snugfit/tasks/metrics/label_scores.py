"""F1 scores, from how often each label is true, is predicted, and is both ("right")."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def f1_scores(right: NDArray[Any], true: NDArray[Any], predicted: NDArray[Any]) -> NDArray[Any]:
    return 2 * right / np.maximum(true + predicted, 1)


def macro_f1(right: NDArray[Any], true: NDArray[Any], predicted: NDArray[Any]) -> float:
    """Average the F1 of the labels that occur or are predicted, or return 0 if none does."""
    scores = f1_scores(right, true, predicted)[true + predicted > 0]
    return float(scores.mean()) if len(scores) else 0.0


def counts_by_name(names: Iterable[str], *counts: NDArray[Any]) -> dict[str, Sequence[float]]:
    return dict(zip(names, np.stack(counts, 1).tolist(), strict=True))
