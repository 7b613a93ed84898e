"""A classifier's accuracy against the share of rows that it answers, at each least score."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.tasks.metrics import binomial

# Even in log-odds, so that there are as many between 0.99 and 0.999 as between 0.9 and 0.99. Six
# decimals can be printed and passed back as --min-score.
SCORES = np.unique(np.append(0, 1 / (1 + np.exp(-np.arange(-120, 241) / 20))).round(6))
# The chance that a threshold falls short. It is for each alone; docs/results.md has it for the
# lowest that passes.
DOUBT = 0.1


def tally(scores: NDArray[Any], right: NDArray[Any]) -> NDArray[Any]:
    """Count the rows and the right ones from each of `SCORES` to the next: [scores, 2]."""
    places = np.searchsorted(SCORES, np.nan_to_num(scores), side="right") - 1
    return np.stack([np.bincount(x, minlength=len(SCORES)) for x in (places, places[right])], 1)


class Threshold(NamedTuple):
    score: float
    answered: int  # the rows with that score or more
    right: int  # of those


class Coverage(NamedTuple):
    """The thresholds that answer different numbers of rows, from 0, which answers all."""

    thresholds: list[Threshold]

    @classmethod
    def of(cls, counts: NDArray[Any]) -> Self:
        """Sum a `tally`. Each threshold lies just under the lowest score that it lets through."""
        met, sums = np.flatnonzero(counts[:, 0]), counts[::-1].cumsum(0)[::-1]
        scores = [0.0, *SCORES[met[1:]].tolist()]
        return cls([Threshold(x, *sums[n].tolist()) for x, n in zip(scores, met, strict=True)])

    @property
    def rows(self) -> int:
        return self.thresholds[0].answered

    def reaching(self, accuracy: float) -> Threshold | None:
        """Return the lowest threshold with too few errors for a lower accuracy to be likely."""
        for each in self.thresholds:
            if binomial.at_most(each.answered - each.right, each.answered, 1 - accuracy) <= DOUBT:
                return each
        return None

    def highest_accuracy(self) -> float:
        """Return the most that some threshold is `reaching`."""
        return max(binomial.least_share(x.right, x.answered, DOUBT) for x in self.thresholds)


def rows_needed(accuracy: float) -> int:
    """Return the fewest rows that can show an accuracy, if all of them are right."""
    return int(np.ceil(np.log(DOUBT) / np.log(accuracy)))
