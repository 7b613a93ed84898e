"""The report's analysis of scores and predictions, as plain values for the page."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from snugfit.data.schema.cells import answer_start
from snugfit.data.schema.rows import Row, spans_of
from snugfit.data.schema.spans import Span, without_overlaps
from snugfit.data.schema.tags import are_entity_tags, entities
from snugfit.data.schema.task_schemas import SEARCH_TASKS
from snugfit.jobs.inference.scoring import Chunk, Scorer
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.metrics import calibration
from snugfit.tasks.metrics.coverage import Coverage
from snugfit.tasks.metrics.uncertainty import interval
from snugfit.tasks.supervised.tag_units import word_spans
from snugfit.tasks.task import MetricState, Prediction, Supervised

Findings = dict[str, Any]
_MOST_LABELS = 100  # in the matrix
_ACCURACIES = 0.8, 0.9, 0.95, 0.98, 0.99
_FEWEST_ANSWERS = 10  # for a point of the curve


class Piece(NamedTuple):
    """A span of text. One with a `kind` is highlighted, with `note` beside it."""

    text: str
    kind: str = ""  # "plain", "right" or "wrong"
    note: str = ""


Example = dict[str, list[Piece]]  # by each line's caption


class Limit(NamedTuple):
    """What --min-accuracy would choose on these rows, and what that gives."""

    wanted: float
    score: float
    share: float
    accuracy: float


def main_score(task: Supervised, state: MetricState, is_tuned: bool = False) -> Findings:
    """Describe the main metric. It has no interval if thresholds were tuned on the same rows."""
    if (scores := state.get("by_row")) is None:
        return {}
    main = {
        "metric": scores.metric,
        "value": task.metrics(state)[scores.metric],
        "interval": None if is_tuned else interval(scores),
        "rows": scores.rows,
        "unit": "queries" if task.name in SEARCH_TASKS else "rows",
        "baseline": task.baseline(state),
    }
    return {"main": main}


def findings_of(
    scorer: Scorer, state: MetricState, rows: Iterable[Row], is_tuned: bool = False
) -> Findings:
    """Build per-label scores, confusions and examples from `state`, the metric state of `rows`.

    A few rows are predicted again, so every worker must make this call.
    """
    task, labels = scorer.info.task, []
    for name, (true, predicted, right) in task.by_label(state).items():
        if true + predicted:
            precision, recall = right / max(predicted, 1), right / max(true, 1)
            labels.append((name, int(true), precision, recall, 2 * right / (true + predicted)))
    found = {"labels": labels} | main_score(task, state, is_tuned)
    if "confusion" in state:
        found |= _of_classes(task.labels, state) | _of_coverage(calibration.coverage_of(state))
    if "pairs" in state:
        pairs = state["pairs"].values
        found["values"] = pairs[:: len(pairs) // 1000 + 1].tolist()
    count, example = _EXAMPLES.get(task.name, (0, None))
    if example and (some := list(islice(rows, count))):
        ((_, (predictions, _)),) = scorer.each([Chunk(some, 0)])
        shown = zip(some, predictions, strict=True)
        found["examples"] = [example(task, row, prediction) for row, prediction in shown]
    return found


def _of_classes(labels: Sequence[str], state: MetricState) -> Findings:
    confusion: Counter[tuple[int, int]] = state["confusion"]
    errors = state["true"] + state["predicted"] - 2 * state["right"]
    met = np.flatnonzero(state["true"] + state["predicted"])
    shown = np.sort(met[np.argsort(-errors[met], kind="stable")[:_MOST_LABELS]]).tolist()
    places, temperature = {n: place for place, n in enumerate(shown)}, state.get("temperature", 1)
    bins = calibration.bins_of(state)
    cells = [
        (places[true], places[given], count, count / state["true"][true])
        for (true, given), count in confusion.items()
        if true in places and given in places
    ]
    names = [labels[n] for n in shown]
    confusions = [(labels[a], labels[b], n) for (a, b), n in confusion.most_common() if a != b]
    return {
        "matrix": {"labels": names, "left_out": len(met) - len(shown), "cells": cells},
        "confusions": confusions[:10],
        "bins": bins,
        "gap": sum(b.rows * abs(b.score - b.accuracy) for b in bins) / sum(b.rows for b in bins),
        "temperature": temperature,
        "mistakes": [
            (row, labels[logs.argmax()], softmax(logs / temperature).max())
            for _, row, logs in state["mistakes"].worst
        ],
    }


def _of_coverage(coverage: Coverage) -> Findings:
    points = {x: (x.answered / coverage.rows, x.right / x.answered) for x in coverage.thresholds}
    reached = {wanted: coverage.reaching(wanted) for wanted in _ACCURACIES}
    highest = {x: wanted for wanted, x in reached.items() if x}  # of those that share a threshold
    return {
        "coverage": [point for x, point in points.items() if x.answered >= _FEWEST_ANSWERS],
        "limits": [Limit(wanted, x.score, *points[x]) for x, wanted in highest.items()],
        "unreached": [wanted for wanted, x in reached.items() if x is None],
    }


def _written(_: Any, row: Row, prediction: Prediction) -> Example:
    texts = {"Text": " ".join(row.texts), "Wanted": row.label[0], "Written": prediction["text"]}
    return {caption: [Piece(text)] for caption, text in texts.items()}


def _labelled(_: Any, row: Row, prediction: Prediction) -> Example:
    labelled = [Piece(label, "plain") for label in row.label]
    predicted = [Piece(x, "right" if x in row.label else "wrong") for x in prediction["labels"]]
    return {"Text": [Piece(" ".join(row.texts))], "Labelled": labelled, "Predicted": predicted}


def _tagged(task: Any, row: Row, prediction: Prediction) -> Example:
    def marked(tags: Sequence[str]) -> list[Span]:
        at, each = word_spans(row), [(tag, place, place + 1) for place, tag in enumerate(tags)]
        found = entities(tags) if are_entity_tags(task.labels) else each
        return [Span(at[first][0], at[stop - 1][1], name) for name, first, stop in found]

    def line(spans: Sequence[Span], is_judged: bool) -> list[Piece]:
        (text,), pieces, done = row.texts, [], 0
        for span in spans:
            kind = "plain" if not is_judged else "right" if span in true else "wrong"
            pieces += [Piece(text[done : span.start])]
            pieces += [Piece(text[span.start : span.end], kind, span.type)]
            done = span.end
        return [*pieces, Piece(text[done:])]

    if row.offsets is None:
        true = shown = marked(row.label)
        predicted = marked(prediction["tags"])
    else:
        true, shown = spans_of(row), without_overlaps(spans_of(row))
        predicted = [Span(e["start"], e["end"], e["label"]) for e in prediction["entities"]]
    return {"Labelled": line(shown, False), "Predicted": line(predicted, True)}


def _answered(_: Any, row: Row, prediction: Prediction) -> Example:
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


# The tasks whose predictions the page shows: how many, and what lays each one out.
_EXAMPLES = {
    "multilabel": (12, _labelled),
    "tag": (12, _tagged),
    "qa": (8, _answered),
    "seq2seq": (4, _written),
}
