"""`predict --corpus`: each query's nearest passages, which a cross-encoder may then reorder."""

import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any

import numpy as np

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted
from snugfit.data.dataset.source import Source, open_source
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row
from snugfit.data.schema.search_columns import PASSAGE_NAMES
from snugfit.jobs.inference.retrieval import embedded, pair_logits
from snugfit.jobs.inference.scoring import Scorer
from snugfit.jobs.options import CorpusOptions
from snugfit.tasks.task import Prediction, rounded

_TOP_K = 10


def open_corpus(options: CorpusOptions, trained: Columns) -> Source:
    """Open --corpus. Its text is the column of the model's passages, or one named like it."""
    given = Columns((options.corpus_text,) if options.corpus_text else ())
    preferred = Columns((*trained.text[1:2], *PASSAGE_NAMES))
    try:
        return open_source(str(options.corpus), given, preferred, task="embed", labelled=False)
    except UserError as error:
        message = str(error).replace("--text (twice for a pair)", "--corpus-text")
        raise UserError(message.replace("--text and --label", "--corpus-text")) from error


def passages_of(corpus: Source) -> Iterator[Row]:
    """Yield the rows that have a text, numbered from 1 among all the rows."""
    number = empty = 0
    for number, row in enumerate(corpus.rows(), 1):
        if row.texts[0].strip():
            yield Row(row.texts, None, 0, number)
        else:
            empty += 1
    if empty == number:
        raise UserError(f"{corpus.name} has no text. Add some, or check --corpus-text.")
    if empty:
        log.warning(f"Left out {counted(empty, 'empty row')} of {corpus.name}.")


def search_corpus(
    scorer: Scorer,
    queries: Iterable[Row],
    corpus: Source,
    top_k: int | None,
    reranker: Scorer | None,
) -> Iterator[list[Prediction]]:
    """Yield the hits of each query, a chunk at a time. An empty query gets None."""
    task, empty = scorer.info.task, 0
    with closing(sqlite3.connect("")) as texts:
        texts.execute("CREATE TABLE texts (number INTEGER PRIMARY KEY, text)")

        def kept(row: Row) -> Row:
            texts.execute("INSERT INTO texts VALUES (?, ?)", (row.number, row.texts[0]))
            return row

        def hit(number: int, score: float) -> dict[str, Any]:
            (text,) = next(texts.execute("SELECT text FROM texts WHERE number = ?", [number]))
            return {"row": number, "text": text, "score": rounded(score)}

        with embedded(task, scorer.outputs, map(kept, passages_of(corpus))) as vectors:
            # The label carries a query's own text past the prompt.
            asked = (row._replace(label=row.texts[0]) for row in queries)
            for rows, embeddings in vectors.embed_queries(asked):
                nearest = vectors.nearest(embeddings, top_k or _TOP_K, task.widths[0])
                found = [
                    list(map(hit, numbers.tolist(), scores)) if row.label.strip() else []
                    for row, (numbers, scores) in zip(rows, nearest, strict=True)
                ]
                if reranker:
                    found = list(_reranked(reranker, [row.label for row in rows], found))
                empty += found.count([])
                yield [{"hits": hits or None} for hits in found]
    if empty:
        log.warning(f"Predicted null for {counted(empty, 'row')} with no text.")


def _reranked(
    reranker: Scorer, queries: list[str], found: list[list[dict[str, Any]]]
) -> Iterator[list[dict[str, Any]]]:
    pairs = zip(queries, found, strict=True)
    rows = (Row((query, *(hit["text"] for hit in hits)), None, 0, 0) for query, hits in pairs)
    for (_, logits), hits in zip(pair_logits(reranker.outputs, rows), found, strict=True):
        scores = reranker.info.task.activated(logits)
        yield [hits[n] | {"score": rounded(scores[n])} for n in np.argsort(-logits, kind="stable")]
