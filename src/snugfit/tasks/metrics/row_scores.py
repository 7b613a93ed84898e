"""Each row's part in a task's main metric, from which intervals and comparisons are computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snugfit.core.seeds import row_keys
from snugfit.data.schema.rows import Row

GROUPS = 1024  # with more, an interval's width would change by about 2%


class Answer(NamedTuple):
    """A scored row, with its label and the model's prediction as a user would read them."""

    row: Row
    label: Any
    predicted: Any


@dataclass(frozen=True)
class RowScores:
    """A metric that is a ratio of two sums over the rows, or the mean of one such for each label.

    Accuracy is right answers over rows, and F1 twice the right ones over those labelled plus those
    predicted. Adding keeps the first `GROUPS` rows apart, and deals the rest among them by a hash
    of their position. So two models' groups hold the same rows, however those were cut into chunks.

    Attributes:
        sums: [rows or groups, labels or 1, 2]: the numerators and denominators.
        labels: Those of `sums`, if it has a ratio for each.
        is_count: Whether each row is either right or wrong, which allows exact statistics.
        answers: One for each row. Adding drops them.
    """

    metric: str
    sums: NDArray[np.float64]
    rows: int
    labels: tuple[str, ...] = ()
    answers: Sequence[Answer] = ()
    is_count: bool = False

    @classmethod
    def of(
        cls,
        metric: str,
        numerators: ArrayLike,
        denominators: ArrayLike = 1,
        answers: Sequence[Answer] = (),
        labels: tuple[str, ...] = (),
        is_count: bool = False,
    ) -> Self:
        """Take [rows] or [rows, labels] of each. With the default, the metric is a mean."""
        sums = np.stack(np.broadcast_arrays(numerators, denominators), -1).astype(np.float64)
        sums = sums.reshape(len(sums), len(labels) or 1, 2)
        return cls(metric, sums, len(sums), labels, answers, is_count)

    def __add__(self, other: Self) -> Self:
        sums = _grouped(self.sums, other.sums, self.rows)
        return replace(self, sums=sums, rows=self.rows + other.rows, answers=())

    @property
    def groups(self) -> NDArray[np.float64]:
        """`sums`, in at most `GROUPS` groups."""
        return _grouped(self.sums, self.sums[:0], self.rows)

    @property
    def value(self) -> float:
        return float(ratio(self.sums.sum(0)))

    @property
    def is_loss(self) -> bool:
        return self.metric == "loss"

    @property
    def merits(self) -> NDArray[np.float64]:
        """A number for each row that is higher for a better prediction of it."""
        numerators, denominators = self.sums.sum(1).T
        return -numerators if self.is_loss else numerators - denominators


Watch = Callable[[RowScores], None]  # is shown the rows' scores and answers, a chunk at a time


def ratio(sums: NDArray[Any]) -> NDArray[Any]:
    """Compute the metric from [..., labels, 2]. A label with a denominator of 0 is left out."""
    numerators, denominators = sums[..., 0], sums[..., 1]
    is_met = denominators > 1e-9
    ratios = np.divide(numerators, denominators, out=np.zeros(is_met.shape), where=is_met)
    return ratios.sum(-1) / np.maximum(is_met.sum(-1), 1)


def _grouped(first: NDArray[Any], second: NDArray[Any], start: int) -> NDArray[Any]:
    """Put the sums of two runs of rows into groups. The second begins at position `start`."""
    places = np.r_[: len(first), start : start + len(second)]
    groups = np.where(places < GROUPS, places, (row_keys(0, places) % GROUPS).astype(np.int64))
    sums = np.zeros((min(len(places), GROUPS), *first.shape[1:]))
    np.add.at(sums, groups, np.concatenate([first, second]))
    return sums
