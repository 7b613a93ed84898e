"""What there is to see in a model's scores and predictions, as plain values for the page."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.dataset.source import Row
from snugfit.data.schema.cells import answer_start
from snugfit.data.schema.tags import entities, mark_entities
from snugfit.jobs.inference.scoring import Chunk, Scorer
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.metrics import calibration
from snugfit.tasks.task import MetricState, Prediction

Findings = dict[str, Any]
_MOST_LABELS = 100  # in the matrix
_EXAMPLES = {"multilabel": 12, "tag": 12, "qa": 8, "seq2seq": 4}


class Piece(NamedTuple):
    """A stretch of text. One with a `kind` is marked, and `note` stands beside it."""

    text: str
    kind: str = ""  # "plain", "right" or "wrong"
    note: str = ""


Example = dict[str, list[Piece]]  # by each line's caption


def findings_of(scorer: Scorer, tally: MetricState, rows: Iterable[Row]) -> Findings:
    """`tally` is of `rows`. A few are predicted again, so every worker must make this call."""
    task, found = scorer.about.task, dict[str, Any]()
    found["labels"] = [
        (
            name,
            int(true),
            right / max(predicted, 1),
            right / max(true, 1),
            2 * right / (true + predicted),
        )
        for name, (true, predicted, right) in task.by_label(tally).items()
        if true + predicted
    ]
    if task.name == "classify":
        found |= _of_classes(task.labels, tally)
    if task.name == "regress":
        pairs = tally["pairs"].values
        found["values"] = pairs[:: len(pairs) // 1000 + 1].tolist()
    if some := list(islice(rows, _EXAMPLES.get(task.name, 0))):
        ((_, (predictions, _)),) = scorer.each([Chunk(some, 0)])
        shown = zip(some, predictions, strict=True)
        found["examples"] = [_example(task, row, prediction) for row, prediction in shown]
    return found


def _of_classes(labels: Sequence[str], tally: MetricState) -> Findings:
    confusion: Counter[tuple[int, int]] = tally["confusion"]
    errors = tally["true"] + tally["predicted"] - 2 * tally["right"]
    met = np.flatnonzero(tally["true"] + tally["predicted"])
    shown = np.sort(met[np.argsort(-errors[met], kind="stable")[:_MOST_LABELS]]).tolist()
    places, temperature = {n: place for place, n in enumerate(shown)}, tally.get("temperature", 1)
    bins = calibration.bins_of(tally)
    return {
        "matrix": {
            "labels": [labels[n] for n in shown],
            "left_out": len(met) - len(shown),
            "cells": [
                (places[true], places[given], count, count / tally["true"][true])
                for (true, given), count in confusion.items()
                if true in places and given in places
            ],
        },
        "confusions": [
            (labels[a], labels[b], n) for (a, b), n in confusion.most_common() if a != b
        ][:10],
        "bins": bins,
        "gap": sum(b.rows * abs(b.score - b.accuracy) for b in bins) / sum(b.rows for b in bins),
        "temperature": temperature,
        "mistakes": [
            (row, labels[logs.argmax()], softmax(logs / temperature).max())
            for _, row, logs in tally["mistakes"].worst
        ],
    }


def _example(task: Any, row: Row, prediction: Prediction) -> Example:
    if task.name == "tag":
        return _tagged(task.labels, row, prediction)
    if task.name == "qa":
        return _answered(row, prediction)
    text = {"Text": [Piece(" ".join(row.texts))]}
    if task.name == "seq2seq":
        return text | {"Wanted": [Piece(row.label[0])], "Written": [Piece(prediction["text"])]}
    given = [Piece(x, "right" if x in row.label else "wrong") for x in prediction["labels"]]
    return text | {"Labelled": [Piece(label, "plain") for label in row.label], "Predicted": given}


def _tagged(labels: Sequence[str], row: Row, prediction: Prediction) -> Example:
    def spans(tags: Sequence[str]) -> Sequence[tuple[str, int, int]]:
        each = [(tag, place, place + 1) for place, tag in enumerate(tags)]
        return entities(tags) if mark_entities(labels) else each

    def line(tags: Sequence[str], is_judged: bool) -> list[Piece]:
        words, pieces, done = prediction["words"], [], 0
        for span in spans(tags):
            kind = "plain" if not is_judged else "right" if span in spans(row.label) else "wrong"
            name, first, stop = span
            pieces += [Piece(f" {' '.join(words[done:first])} ")]
            pieces += [Piece(" ".join(words[first:stop]), kind, name)]
            done = stop
        return [*pieces, Piece(f" {' '.join(words[done:])}")]

    return {"Labelled": line(row.label, False), "Predicted": line(prediction["tags"], True)}


def _answered(row: Row, prediction: Prediction) -> Example:
    (question, context), answers = row.texts, [text for text, _ in row.label]

    def line(start: int, end: int, kind: str) -> list[Piece]:
        if start == end:
            return [Piece("no answer", kind)]
        before, after = context[:start], context[end:]
        before = before if len(before) < 150 else "…" + before[-150:]
        after = after if len(after) < 150 else after[:150] + "…"
        return [Piece(before), Piece(context[start:end], kind), Piece(after)]

    start = answer_start(context, *row.label[0]) if answers else 0
    is_right = prediction["answer"] in (answers or [""])
    return {
        "Question": [Piece(question)],
        "Labelled": line(start, start + len(answers[0]) if answers else 0, "plain"),
        "Predicted": line(prediction["start"], prediction["end"], "right" if is_right else "wrong"),
    }
