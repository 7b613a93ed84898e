"""Two models on the same rows: whether they differ by more than noise, and where."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

from snugfit.core.cache import cache_folder
from snugfit.core.errors import figure
from snugfit.data.schema.rows import Row
from snugfit.jobs.results import Against, ChangedLabel, ChangedRow
from snugfit.tasks.metrics import binomial, uncertainty
from snugfit.tasks.metrics.row_scores import Answer, RowScores
from snugfit.tasks.task import MetricState, Supervised

_KEPT = 25  # of the rows that got better, and as many that got worse


class Scored(NamedTuple):
    name: str
    task: Supervised
    state: MetricState
    metrics: dict[str, float]


class Change(NamedTuple):
    gain: float
    answer: Answer
    other: Any  # the other model's prediction


class Changes:
    """The rows that two models get differently right. The first one's answers wait in a file."""

    def __init__(self, file: IO[str]) -> None:
        self._file, self._is_reading = file, False
        self.counts = {"better": 0, "worse": 0}
        self.largest: dict[str, list[Change]] = {"better": [], "worse": []}

    def note_other(self, scores: RowScores) -> None:
        for merit, answer in zip(scores.merits.tolist(), scores.answers, strict=True):
            self._file.write(json.dumps([merit, answer.predicted]) + "\n")

    def note_own(self, scores: RowScores) -> None:
        if not self._is_reading:
            self._is_reading = True
            self._file.seek(0)
        for merit, answer in zip(scores.merits.tolist(), scores.answers, strict=True):
            theirs, predicted = json.loads(self._file.readline())
            if merit != theirs:
                side = "better" if merit > theirs else "worse"
                self.counts[side] += 1
                self.largest[side].append(Change(merit - theirs, answer, predicted))
        for changes in self.largest.values():
            changes[:] = sorted(changes, key=lambda change: -abs(change.gain))[:_KEPT]


@contextmanager
def noting_changes() -> Iterator[Changes]:
    with TemporaryFile("w+", encoding="utf-8", dir=cache_folder()) as file:
        yield Changes(file)


def compare(
    ours: Scored, other: Scored, changes: Changes, data: Iterable[Row], names: Mapping[str, str]
) -> Against:
    """Compare two models. `names` has our name for each of the other's labels, if it differs."""
    own, theirs = ours.state["by_row"], other.state["by_row"]
    theirs = replace(theirs, labels=tuple(names.get(label, label) for label in theirs.labels))
    difference = ours.metrics[own.metric] - other.metrics[own.metric]
    if own.is_count:
        p_value = binomial.sign_test(changes.counts["better"], changes.counts["worse"])
    else:
        p_value = uncertainty.permutation_test(own, theirs)
    return Against(
        model=other.name,
        metrics=other.metrics,
        difference=difference,
        interval=uncertainty.difference_interval(own, theirs),
        p_value=p_value,
        verdict=in_words(own, difference, p_value, other.name),
        better=changes.counts["better"],
        worse=changes.counts["worse"],
        labels=_changed_labels(ours, other, names),
        rows=_changed_rows(changes, data),
    )


def in_words(scores: RowScores, difference: float, p_value: float, other: str) -> str:
    if not difference:
        return f"It has the same {scores.metric} as {other}."
    side = "better" if (difference < 0) == scores.is_loss else "worse"
    size = f"by {figure(abs(difference))} in {scores.metric}"
    chance = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.3f}"
    if p_value < uncertainty.SIGNIFICANCE:
        return f"It is {side} than {other} {size}, which is more than noise ({chance})."
    return f"It scores {side} than {other} {size}, but that could be noise ({chance})."


def _changed_labels(ours: Scored, other: Scored, names: Mapping[str, str]) -> list[ChangedLabel]:
    own = ours.task.by_label(ours.state)
    theirs = {names.get(k, k): v for k, v in other.task.by_label(other.state).items()}
    changed = []
    for label in own | theirs:
        sides = [side.get(label, (0, 0, 0)) for side in (own, theirs)]
        f1, other_f1 = (2 * right / max(true + given, 1) for true, given, right in sides)
        if f1 != other_f1:
            changed.append(ChangedLabel(label=label, count=int(sides[0][0]), f1=f1, other=other_f1))
    return sorted(changed, key=lambda each: -abs(each["f1"] - each["other"]))


def _changed_rows(changes: Changes, data: Iterable[Row]) -> list[ChangedRow]:
    kept = [(side, each) for side, largest in changes.largest.items() for each in largest]
    numbers = _row_numbers([change.answer.row for _, change in kept], data)
    return [
        ChangedRow(
            row=number,
            text=" ‖ ".join(answer.row.texts),
            label=answer.label,
            predicted=answer.predicted,
            other=other,
            change=side,
        )
        for number, (side, (_, answer, other)) in zip(numbers, kept, strict=True)
    ]


def _row_numbers(rows: list[Row], data: Iterable[Row]) -> list[int | None]:
    """Count each row's place in the data from 1.

    A query, or an input with all its references, stands for several rows and gets the first's.
    """
    size = min((len(row.texts) for row in rows), default=0)
    exact: dict[Any, int] = {(row.table, row.number, row.texts): 0 for row in rows}
    first: dict[Any, int] = {row.texts[:size]: 0 for row in rows}
    for number, row in enumerate(data if rows else (), 1):
        for found, key in (exact, (row.table, row.number, row.texts)), (first, row.texts[:size]):
            if found.get(key) == 0:
                found[key] = number
    return [exact[x.table, x.number, x.texts] or first[x.texts[:size]] or None for x in rows]
