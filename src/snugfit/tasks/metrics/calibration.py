"""Calibration of a classifier's probabilities, by temperature scaling.

Guo et al. 2017. Every temperature on a grid is tallied, so that no logits need be kept.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Indices
from snugfit.data.schema.rows import Row
from snugfit.tasks.metrics import coverage
from snugfit.tasks.task import MetricState

TEMPERATURES = 2 ** (np.arange(-12, 21) / 8)
_BINS, _KEPT = 10, 25
_FEWEST_ROWS, _FEWEST_ERRORS = 100, 5


class Bin(NamedTuple):
    rows: int
    score: float  # their mean
    accuracy: float


def metric_state(logs: NDArray[Any], true: Indices) -> MetricState:
    """Tally the rows at each temperature.

    "tempered" sums the rows, confidence, right answers and loss: [temperatures, confidence bins,
    4]. "coverage" has a finer `coverage.tally` for each temperature.
    """
    gaps, right = logs - logs.max(1, keepdims=True), logs.argmax(1) == true
    sums, tallies = np.zeros((len(TEMPERATURES), _BINS, 4)), []
    for index, temperature in enumerate(TEMPERATURES):
        totals = np.exp(gaps / temperature).sum(1)
        losses = np.log(totals) - gaps[np.arange(len(true)), true] / temperature
        bins = np.minimum(np.nan_to_num(_BINS / totals), _BINS - 1).astype(int)
        np.add.at(sums[index], bins, np.c_[np.ones(len(true)), 1 / totals, right, losses])
        tallies.append(coverage.tally(1 / totals, right))
    return {"tempered": sums, "coverage": np.stack(tallies)}


def tempered(state: MetricState) -> MetricState:
    """Add the "temperature" with the lowest loss, and that loss, given enough rows and errors."""
    rows, _, right, losses = state["tempered"].sum(1).T
    if rows[0] < _FEWEST_ROWS or rows[0] - right[0] < _FEWEST_ERRORS:
        return state
    return state | {"temperature": float(TEMPERATURES[losses.argmin()]), "loss": losses.min()}


def bins_of(state: MetricState) -> list[Bin]:
    sums = state["tempered"][_chosen(state)]
    return [Bin(int(n), score / n, right / n) for n, score, right, _ in sums.tolist() if n]


def coverage_of(state: MetricState) -> coverage.Coverage:
    return coverage.Coverage.of(state["coverage"][_chosen(state)])


def _chosen(state: MetricState) -> int:
    return int(np.abs(TEMPERATURES - state.get("temperature", 1)).argmin())


@dataclass(frozen=True)
class Mistakes:
    """The misclassified rows with the highest loss, each as (loss, row, log-probabilities)."""

    worst: list[tuple[float, Row, NDArray[Any]]]

    @classmethod
    def of(cls, rows: Any, logs: NDArray[Any], true: Indices) -> Self:
        losses = -logs[np.arange(len(true)), true]
        wrong = np.flatnonzero(logs.argmax(1) != true)
        kept = wrong[np.argsort(-losses[wrong], kind="stable")[:_KEPT]].tolist()
        return cls([(float(losses[n]), rows[n], logs[n].copy()) for n in kept])

    def __add__(self, other: Self) -> Self:
        return type(self)(sorted(self.worst + other.worst, key=lambda each: -each[0])[:_KEPT])
