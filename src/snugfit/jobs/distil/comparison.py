"""Teacher and student side by side: their scores, their agreement, their sizes and speeds."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.schema.rows import Row
from snugfit.jobs.inference.scoring import Chunk, Scorer
from snugfit.tasks.metrics.label_scores import f1_scores
from snugfit.tasks.supervised.regress import Pairs
from snugfit.tasks.task import Prediction

_WARM_UP_ROWS = 8
_NEIGHBOURS = 10  # the later texts that each is compared with


class Answers(NamedTuple):
    values: list[Any]  # JSON, as `agreement` takes it
    rows_per_second: float


def timed_answers(scorer: Scorer, rows: list[Row]) -> Answers:
    """Predict for these rows. The time includes tokenizing and decoding."""
    list(scorer.each([Chunk(rows[:_WARM_UP_ROWS], 0)]))
    began = time.perf_counter()
    ((_, (predictions, _)),) = scorer.each([Chunk(rows, 0)])
    speed = len(rows) / (time.perf_counter() - began)
    return Answers(_values(scorer.info.task.name, predictions), float(f"{speed:.3g}"))


def _values(task: str, predictions: Sequence[Prediction]) -> list[Any]:
    if task == "embed":
        vectors = np.array([each["embedding"] for each in predictions])
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        cosines = ((vectors[n:] * vectors[:-n]).sum(1) for n in range(1, _NEIGHBOURS + 1))
        return np.concatenate(list(cosines)).tolist()
    if task == "tag":
        spans = (each["entities"] for each in predictions)
        return [[f"{x['start']} {x['end']} {x['label']}" for x in found] for found in spans]
    key = {"classify": "label", "multilabel": "labels"}.get(task, "score")
    return [each[key] for each in predictions]


def agreement(task: str, ours: list[Any], theirs: list[Any]) -> float:
    """Score one model's answers against another's: by accuracy, F1 or Spearman's correlation."""
    pairs = list(zip(ours, theirs, strict=True))
    if task == "classify":
        return sum(one == other for one, other in pairs) / len(pairs)
    if task in ("tag", "multilabel"):
        counts = np.sum([(len({*a} & {*b}), len(a), len(b)) for a, b in pairs], 0)
        return float(f1_scores(*counts)) if counts.any() else 1.0
    return Pairs(np.array(pairs).reshape(-1, 2), np.zeros(0)).correlations()["spearman"]
