"""`predict --corpus`: each query's nearest passages, which a cross-encoder may then reorder."""

import os
import re
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import repeat
from typing import Any, TypeVar

import numpy as np

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted
from snugfit.data.dataset.source import Source, open_source
from snugfit.data.files.finding import Data
from snugfit.data.files.hints import Hints
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row
from snugfit.data.schema.search_columns import PASSAGE_NAMES
from snugfit.data.schema.search_rows import joined
from snugfit.jobs.inference.retrieval import embedded, pair_logits
from snugfit.jobs.inference.scoring import Scorer
from snugfit.jobs.options import CorpusOptions
from snugfit.jobs.parsing import parse
from snugfit.tasks.task import Prediction, rounded

_TOP_K = 10
_TEXT_FLAGS = re.compile(r"--text( \(twice for a pair\)| and --label(, or another --task)?)?")
_FILE_FLAGS = re.compile(r"--(header|no-header|separator|quote|skip-lines|sheet|layout)")

Kind = TypeVar("Kind", bound=CorpusOptions)


def parse_with_corpus(kind: type[Kind], values: dict[str, Any]) -> tuple[Kind, Data | None]:
    """Parse the options, and return them with the corpus unless that is a single path."""
    corpus = values.get("corpus")
    if corpus is None or isinstance(corpus, str | os.PathLike):
        return parse(kind, values), None
    is_list = hasattr(corpus, "tolist") or isinstance(corpus, list | tuple)
    if is_list and not all(map(_is_file, corpus)):  # then rows, or plain texts
        corpus = [x if hasattr(x, "keys") else {"text": x} for x in corpus]
    return parse(kind, values | {"corpus": "the corpus"}), corpus


def _is_file(item: Any) -> bool:
    return isinstance(item, os.PathLike) or (isinstance(item, str) and os.path.isfile(item))  # noqa: PTH113


def open_corpus(
    options: CorpusOptions, trained: Columns, rows: Data | None, is_only_file: bool = False
) -> Iterator[Row]:
    """Open --corpus, or `rows` in its place, and return its passages.

    Their column is that of the model's passages, or one named like it. Unless `is_only_file`, the
    flags on how a file is written describe the queries, and only the encoding holds for both.
    """
    *titles, text = map(str.strip, (options.corpus_text or "").split(","))
    given, preferred = Columns((text,) * bool(text)), Columns((*trained.text[1:2], *PASSAGE_NAMES))
    hints = options.hints if is_only_file else Hints(encoding=options.encoding)
    data = str(options.corpus) if rows is None else rows
    with _in_terms_of_a_corpus(is_only_file):
        source = open_source(
            data, given, preferred, task="embed", hints=hints, labelled=False, kept=titles
        )
    return _passages(source, titles, is_only_file)


@contextmanager
def _in_terms_of_a_corpus(is_only_file: bool) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = _TEXT_FLAGS.sub("--corpus-text", str(error))
        if not is_only_file and (found := _FILE_FLAGS.search(message)):
            message += f"\nHere {found[0]} is for DATA, so save the corpus as a plain CSV file."
        raise UserError(message) from error


def _passages(corpus: Source, titles: list[str], is_only_file: bool) -> Iterator[Row]:
    """Yield the rows that have a text, numbered from 1 among all the rows."""
    number = empty = 0
    with _in_terms_of_a_corpus(is_only_file):
        cells = corpus.cells(titles) if titles else repeat({})
        for number, (row, before) in enumerate(zip(corpus.rows(), cells, strict=False), 1):
            if (text := joined([*before.values(), row.texts[0]])).strip():
                yield Row((text,), None, 0, number)
            else:
                empty += 1
    if empty == number:
        raise UserError(f"{corpus.name} has no text. Add some, or check --corpus-text.")
    if empty:
        log.warning(f"Left out {counted(empty, 'empty row')} of {corpus.name}.")


def search_corpus(
    scorer: Scorer,
    queries: Iterable[Row],
    passages: Iterable[Row],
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

        with embedded(task, scorer.outputs, map(kept, passages)) as vectors:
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
