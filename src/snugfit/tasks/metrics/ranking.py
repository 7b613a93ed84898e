"""The measures of one query's ranking, as trec_eval defines them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

NAMES = "ndcg_10", "mrr_10", "recall_10", "map"
DEPTH = 1000  # the hits that count, as in a TREC run
_DISCOUNTS = 1 / np.log2(np.arange(2, 12))


def ranking_scores(found: NDArray[Any], judged: NDArray[Any]) -> dict[str, float]:
    """Score the gains of the hits, in their order, against those of all the judged passages."""
    ranks, relevant = np.flatnonzero(found) + 1, np.count_nonzero(judged)
    scores = (
        _dcg(found) / _dcg(np.sort(judged)[::-1]),
        1 / ranks[0] if len(ranks) and ranks[0] <= 10 else 0,
        np.count_nonzero(ranks <= 10) / relevant,
        (np.arange(1, len(ranks) + 1) / ranks).sum() / relevant,
    )
    return dict(zip(NAMES, map(float, scores), strict=True))


def ranking_loss(found: NDArray[Any], logits: NDArray[Any]) -> float:
    """Return the cross-entropy of the relevant hits together, or of the last if there is none."""
    relevant = logits[found > 0] if found.any() else logits[-1:]
    with np.errstate(invalid="ignore"):
        return float(np.logaddexp.reduce(logits) - np.logaddexp.reduce(relevant))


def _dcg(gains: NDArray[Any]) -> float:
    return float(gains[:10] @ _DISCOUNTS[: len(gains)])
