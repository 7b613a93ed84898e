"""Exact search over a stream of passages, by their vectors or by BM25, a block at a time."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, tee
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from snugfit.core.console import progress
from snugfit.core.examples import Indices, Ragged
from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import Row
from snugfit.tasks.supervised.embed import Embed

Chunks = Iterator[tuple[list[Row], NDArray[Any]]]  # rows, with a model's outputs for them
Outputs = Callable[[Iterable[Row], str], Chunks]  # as `Scorer.outputs`

BLOCK = 8  # times a chunk of rows: up to 32,768 passages, or 16 million characters
# A character of a script without spaces, or else a word.
_TERM = re.compile(r"[\u0e00-\u0eff\u3040-\u9fff]|[^\W\u0e00-\u0eff\u3040-\u9fff]+")


class Hits(NamedTuple):
    """Passages by their rows' numbers, the best first. A tie goes to the earlier passage."""

    numbers: Indices
    scores: NDArray[Any]


def best(numbers: Indices, scores: NDArray[Any], count: int) -> Hits:
    """Select one query's `count` highest scores."""
    if len(scores) > count:
        kept = np.flatnonzero(~(scores < np.partition(scores, -count)[-count]))
        numbers, scores = numbers[kept], scores[kept]
    order = np.argsort(-scores, kind="stable")[:count]
    return Hits(numbers[order], scores[order])


def _best_of_blocks(
    queries: int, blocks: Iterable[tuple[Indices, Iterable[NDArray[Any]]]], count: int
) -> list[Hits]:
    """Merge the hits of each block, which has its passages' numbers and each query's scores."""
    found = [Hits(np.zeros(0, np.int64), np.zeros(0, np.float32))] * queries
    for numbers, rows in blocks:
        found = [
            best(np.append(hits.numbers, numbers), np.append(hits.scores, scores), count)
            for hits, scores in zip(found, rows, strict=True)
        ]
    return found


def _with_progress(outputs: Outputs, rows: Iterable[Row], noun: str) -> Chunks:
    with progress("Encoding", None, noun) as advance:
        for chunk, values in outputs(rows, noun):
            advance(len(chunk))
            yield chunk, values


class Vectors:
    """A corpus's vectors in a temporary file, which each chunk of queries reads through."""

    def __init__(
        self, file: IO[bytes], task: Embed, outputs: Outputs, passages: Iterable[Row]
    ) -> None:
        self._file, self._task, self._outputs, self._blocks = file, task, outputs, 0
        for rows, vectors in self._embed(passages, task.passage_prefix, "passages"):
            np.save(file, np.array([row.number for row in rows], np.int64))
            np.save(file, vectors)
            self._blocks += 1

    def _embed(self, rows: Iterable[Row], prefix: str, noun: str) -> Chunks:
        prompted = (row._replace(texts=self._task.prompted(row.texts[0], prefix)) for row in rows)
        return _with_progress(self._outputs, prompted, noun)

    def _read(self, width: int) -> Iterator[tuple[Indices, NDArray[Any]]]:
        self._file.seek(0)
        for _ in range(self._blocks):
            yield np.load(self._file), self._task.comparable(np.load(self._file), width)

    def embed_queries(self, rows: Iterable[Row]) -> Chunks:
        return self._embed(rows, self._task.query_prefix, "queries")

    def nearest(self, queries: NDArray[Any], count: int, width: int) -> list[Hits]:
        queries = self._task.comparable(queries, width)
        blocks = ((numbers, queries @ vectors.T) for numbers, vectors in self._read(width))
        return _best_of_blocks(len(queries), blocks, count)

    def similarities(self, queries: NDArray[Any], wanted: Ragged, width: int) -> NDArray[Any]:
        """Compare each query with the passages of its `wanted` numbers; NaN where there is none."""
        queries, numbers = self._task.comparable(queries, width), wanted.values
        owners, found = np.arange(len(wanted)).repeat(wanted.lengths), np.full(len(numbers), np.nan)
        for block, vectors in self._read(width):
            here, order = np.flatnonzero(np.isin(numbers, block)), np.argsort(block)
            places = order[np.searchsorted(block, numbers[here], sorter=order)]
            found[here] = (queries @ vectors.T)[owners[here], places]
        return found

    def search(self, queries: Iterable[Row], count: int) -> Iterator[Hits]:
        for _, vectors in self.embed_queries(queries):
            yield from self.nearest(vectors, count, self._task.widths[0])


@contextmanager
def embedded(task: Embed, outputs: Outputs, passages: Iterable[Row]) -> Iterator[Vectors]:
    with TemporaryFile() as file:
        yield Vectors(file, task, outputs, passages)


def bm25(passages: Sequence[str]) -> Callable[[str], NDArray[Any]]:
    """Index passages, and return a function from a query to the score of each."""
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)
    index = bm25s.BM25()
    terms = [_TERM.findall(text.casefold()) or ["?"] for text in passages]
    index.index(terms, show_progress=False)
    return lambda query: index.get_scores_from_ids(
        index.get_tokens_ids(_TERM.findall(query.casefold()))
    )


def bm25_search(
    passages: Callable[[], Iterable[Row]], queries: Iterable[Row], count: int
) -> Iterator[Hits]:
    """Search by BM25. Each block of a large corpus has word frequencies of its own."""

    def blocks(chunk: list[Row]) -> Iterator[tuple[Indices, Iterable[NDArray[Any]]]]:
        for block in in_chunks(passages(), BLOCK):
            scores = bm25([row.texts[0] for row in block])
            numbers = np.array([row.number for row in block], np.int64)
            yield numbers, map(scores, (row.texts[0] for row in chunk))

    for chunk in in_chunks(queries):
        yield from _best_of_blocks(len(chunk), blocks(chunk), count)


def pair_logits(outputs: Outputs, rows: Iterable[Row]) -> Iterator[tuple[Row, NDArray[Any]]]:
    """Yield each query's row with a cross-encoder's logit for each of its passages."""
    rows, ahead = tee(rows)
    pairs = (Row((row.texts[0], text), None, 0, 0) for row in ahead for text in row.texts[1:])
    logits = (
        logit for _, chunk in _with_progress(outputs, pairs, "pairs") for logit in chunk.tolist()
    )
    for row in rows:
        yield row, np.array(list(islice(logits, len(row.texts) - 1)))
    next(logits, None)  # at whose end the cut texts are reported
