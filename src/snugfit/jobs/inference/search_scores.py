"""The metric state of a search model, or of BM25, on judged data.

An embedding model searches all the passages. A reranker orders each query's own.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, islice, tee
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.examples import Ragged
from snugfit.core.seeds import row_keys
from snugfit.data.dataset.judgements import Judged, Judgements, Summary, text_key
from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import Row
from snugfit.jobs.inference import retrieval
from snugfit.jobs.inference.mining import with_negatives
from snugfit.jobs.inference.retrieval import Hits, Outputs
from snugfit.tasks.metrics.ranking import DEPTH, ranking_loss, ranking_scores
from snugfit.tasks.metrics.row_scores import GROUPS, Answer, RowScores, Watch
from snugfit.tasks.supervised.embed import Embed
from snugfit.tasks.supervised.regress import Pairs, ranks
from snugfit.tasks.supervised.search import Search
from snugfit.tasks.task import MetricState, merged

MINED_CANDIDATES = 10  # for each query of a reranker, if the data has only relevant passages
_KEPT_QUERIES = 2000  # whose own scores are kept, to compare two rankers by


class _Tally:
    """A metric state as it is added up."""

    def __init__(self, task: Search, summary: Summary, watch: Watch | None = None) -> None:
        self._goes_by_pairs, self._watch = summary.wants_correlation(task.name), watch
        self._answers: list[Answer] = []  # of the queries that are not yet in "by_row"
        is_wanted = task.metric == "spearman" or summary.wants_correlation(task.name)
        self.correlates = summary.is_scored or is_wanted
        self.state: MetricState = {"queries": 0, "loss": 0.0, "sums": Counter(), "each": []}
        # The queries that have no relevant passage, and those that have only one hit.
        self.state |= {"unanswered": 0, "unrivalled": 0}

    def add(self, query: str, found: NDArray[Any], judged: NDArray[Any], logits: Any) -> None:
        """Count a query, given the gains of its hits and of all its judged passages."""
        state = self.state
        if not judged.any():
            state["unanswered"] += 1
            return
        scores = ranking_scores(found, judged)
        state["sums"].update(scores)
        state["queries"] += 1
        state["unrivalled"] += len(found) == 1
        state["loss"] += ranking_loss(found, logits) if len(found) else 0
        if len(state["each"]) < _KEPT_QUERIES:
            state["each"].append((query[:300], scores))
        if not self._goes_by_pairs:
            self._answers.append(Answer(Row((query,), None, 0, 0), None, scores["ndcg_10"]))
        if len(self._answers) == GROUPS:
            self._add_answers()

    def add_pairs(self, queries: list[str], grades: Sequence[Any], scores: NDArray[Any]) -> None:
        """Keep each query's grades with their scores, which lie end to end and may be NaN."""
        keys = np.repeat(_keys(queries), list(map(len, grades)))
        values, is_scored = np.c_[np.concatenate(grades), scores], ~np.isnan(scores)
        self.state = merged(self.state, {"pairs": Pairs(values[is_scored], keys[is_scored])})

    def finish(self, data: Judgements) -> MetricState:
        self._add_answers()
        if self._goes_by_pairs and "pairs" in self.state:
            for scores in _correlation_by_query(self.state["pairs"], data):
                self._add_scores(scores)
        return self.state

    def _add_answers(self) -> None:
        answers, self._answers = self._answers, []
        if answers:
            self._add_scores(RowScores.of("ndcg_10", [x.predicted for x in answers], 1, answers))

    def _add_scores(self, scores: RowScores) -> None:
        if self._watch:
            self._watch(scores)
        self.state = merged(self.state, {"by_row": scores})


def _keys(queries: Iterable[str]) -> NDArray[np.uint64]:
    return row_keys(0, np.array([text_key(query) for query in queries]))


def _correlation_by_query(pairs: Pairs, data: Judgements) -> Iterator[RowScores]:
    """Split Spearman's correlation by query. On standardized ranks it is 2xy over x^2 + y^2."""
    keys, owners, sizes = np.unique(pairs.keys, return_inverse=True, return_counts=True)
    if not len(keys):
        return
    x, y = ((each - each.mean()) / (each.std() or 1) for each in map(ranks, pairs.values.T))
    columns = 2 * x * y, x**2 + y**2, *pairs.values.T
    products, squares, grades, scores = (np.bincount(owners, column) for column in columns)
    for chunk in in_chunks(data.queries()):
        wanted = _keys(row.texts[0] for row in chunk)
        places = np.searchsorted(keys, wanted).clip(max=len(keys) - 1)
        own, rows = places[keys[places] == wanted], compress(chunk, keys[places] == wanted)
        means = ((column[own] / sizes[own]).tolist() for column in (grades, scores))
        answers = [
            Answer(Row(x.texts[:1], None, 0, 0), *both)
            for x, *both in zip(rows, *means, strict=True)
        ]
        yield RowScores.of("spearman", products[own], squares[own], answers)


def model_state(
    task: Search, outputs: Outputs, data: Judgements, watch: Watch | None = None
) -> MetricState:
    tally = _Tally(task, data.summary, watch)
    if isinstance(task, Embed):
        return _of_vectors(tally, task, outputs, data)
    return _of_candidates(tally, data, retrieval.pair_logits(outputs, _candidates(tally, data)))


def bm25_state(task: Search, data: Judgements) -> MetricState:
    """Score BM25 on the same queries and passages as `model_state` gives the model."""
    tally = _Tally(task, data.summary)
    if not isinstance(task, Embed):
        return _of_candidates(tally, data, _bm25_logits(_candidates(tally, data)))
    queries, ahead = tee(data.judged())
    found = retrieval.bm25_search(data.passages, map(_as_row, ahead), DEPTH + 1)
    for query, hits in zip(queries, found, strict=True):
        tally.add(query.text, *_gains(query, hits, data.summary))
    return tally.finish(data)


def _of_vectors(tally: _Tally, task: Embed, outputs: Outputs, data: Judgements) -> MetricState:
    width, *shorter = task.widths
    queries, ahead = tee(data.judged())
    with retrieval.embedded(task, outputs, data.passages()) as corpus:
        for _, vectors in corpus.embed_queries(map(_as_row, ahead)):
            chunk = list(islice(queries, len(vectors)))
            for query, hits in zip(chunk, corpus.nearest(vectors, DEPTH + 1, width), strict=True):
                found, judged, scores = _gains(query, hits, data.summary)
                tally.add(query.text, found, judged, task.scale * scores)
            for size in shorter:
                for query, hits in zip(chunk, corpus.nearest(vectors, 11, size), strict=True):
                    found, judged, _ = _gains(query, hits, data.summary)
                    score = ranking_scores(found, judged)["ndcg_10"] if judged.any() else 0.0
                    tally.state["sums"][f"ndcg_10_at_{size}"] += score
            if tally.correlates:
                keys = Ragged.from_arrays([query.keys for query in chunk], np.int64)
                scores = corpus.similarities(vectors, keys, width)
                tally.add_pairs([x.text for x in chunk], [x.grades for x in chunk], scores)
    return tally.finish(data)


def _as_row(query: Judged) -> Row:
    return Row((query.text,), None, 0, 0)


def _gains(query: Judged, hits: Hits, summary: Summary) -> tuple[NDArray[Any], ...]:
    """Return the gains of a query's hits and of its judged passages, and the hits' scores."""
    numbers, scores = (values[hits.numbers != query.itself][:DEPTH] for values in hits)
    gains = summary.gains(query.grades) * (query.keys != query.itself)
    places = np.searchsorted(query.keys, numbers).clip(max=len(gains) - 1)
    return gains[places] * (query.keys[places] == numbers), gains, scores


def _candidates(tally: _Tally, data: Judgements) -> Iterator[Row]:
    rows = data.queries()
    if not data.summary.has_negatives:
        rows = with_negatives(rows, lambda _: MINED_CANDIDATES)
    for row in rows:
        if tally.correlates or max(row.label) > 0:
            yield row
        else:
            tally.state["unanswered"] += 1


def _bm25_logits(rows: Iterable[Row]) -> Iterator[tuple[Row, NDArray[Any]]]:
    for block in in_chunks(rows, retrieval.BLOCK):
        places = {x: n for n, x in enumerate(dict.fromkeys(t for r in block for t in r.texts[1:]))}
        scores = retrieval.bm25(list(places))
        for row in block:
            yield row, scores(row.texts[0])[[places[text] for text in row.texts[1:]]]


def _of_candidates(
    tally: _Tally, data: Judgements, scored: Iterator[tuple[Row, NDArray[Any]]]
) -> MetricState:
    while chunk := list(islice(scored, 1024)):
        for row, logits in chunk:
            # Ties go by key, since a file's order may well put the relevant passages first.
            keys = np.array([text_key(text) for text in row.texts[1:]])
            order, gains = np.lexsort((keys, -logits)), data.summary.gains(row.label)
            tally.add(row.texts[0], gains[order], gains, logits[order])
        if tally.correlates:
            rows, scores = zip(*chunk, strict=True)
            queries, grades = [row.texts[0] for row in rows], [row.label for row in rows]
            tally.add_pairs(queries, grades, np.concatenate(scores))
    return tally.finish(data)
