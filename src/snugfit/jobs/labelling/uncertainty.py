"""How near a trained model comes to another answer for each row of a stream."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import Row
from snugfit.engine.state import diverged
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.multilabel import Multilabel
from snugfit.tasks.supervised.tag import Tag
from snugfit.tasks.task import sigmoid

_CHUNK_SHARE = 1 / 16  # since each row, or each word, has an output for every label


class Uncertain(NamedTuple):
    """A row, judged by its least certain decision: on a word, on one of several labels, or on it.

    Attributes:
        uncertainty: 1 less the margin between the two likeliest answers.
        score: The probability of the answer that was given.
    """

    uncertainty: float
    score: float
    row: Row


def uncertainties(model: ModelRunner, rows: Iterable[Row]) -> Iterator[Uncertain]:
    task, running = model.task, (model.tokenizer, model.run)
    for chunk in in_chunks(rows, _CHUNK_SHARE):
        if isinstance(task, Tag):
            for row, _, logs in task.read(chunk, *running):
                yield _least_certain(*_margins(logs), row)
            continue
        if isinstance(task, Multilabel):
            thresholds = np.array(task.thresholds or 0.5)
            margins, scores = _threshold_margins(task.read(chunk, *running), thresholds)
        else:
            assert isinstance(task, Classify)
            logs = task.log_probabilities(chunk, *running)
            margins, scores = (each[:, None] for each in _margins(logs))
        yield from map(_least_certain, margins, scores, chunk)


def _margins(logs: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    second, first = np.exp(np.partition(logs, -2)[:, -2:]).T
    return first - second, first


def _threshold_margins(
    logits: NDArray[Any], thresholds: NDArray[Any]
) -> tuple[NDArray[Any], NDArray[Any]]:
    beyond = logits - np.log(thresholds / (1 - thresholds))
    return np.abs(2 * sigmoid(beyond) - 1), sigmoid(np.where(beyond >= 0, logits, -logits))


def _least_certain(margins: NDArray[Any], scores: NDArray[Any], row: Row) -> Uncertain:
    if not len(margins):  # a text in which the tokenizer finds nothing
        return Uncertain(0.0, 1.0, row)
    if np.isnan(margins[place := margins.argmin()]):
        raise diverged("the model's outputs are not finite")
    return Uncertain(1 - float(margins[place]), float(scores[place]), row)
