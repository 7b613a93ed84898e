"""Search data grouped by query. It is sorted on disk, so a query's rows need not be neighbours."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from snugfit.core.examples import Indices
from snugfit.data.schema.rows import Row
from snugfit.data.schema.search_rows import has_classes, normalized

# A class stands where a query would, and each of its texts is a passage of grade 1.
_TABLE = "CREATE TABLE pairs (query_key, passage_key, query, passage, grade)"
_SUMMARY = """
SELECT count(*), total(size), min(low), max(high), max(scored), max(fractional), total(high <= 0),
    total(size = 1), (SELECT min(passage_key) = max(passage_key) FROM pairs)
FROM (SELECT count(*) size, min(grade) low, max(grade) high, max(grade NOT IN (-1, 0, 1)) scored,
    max(grade != round(grade)) fractional FROM pairs GROUP BY query_key)
"""
_PARTNERS = """
SELECT passage, partner, query FROM (
    SELECT *, count(*) OVER (PARTITION BY query_key) size,
        coalesce(lead(passage) OVER class, first_value(passage) OVER class) partner
    FROM pairs WINDOW class AS (PARTITION BY query_key ORDER BY passage_key, rowid)
) WHERE size > 1 ORDER BY passage_key, query_key
"""


def text_key(text: str) -> int:
    """Hash a text's normalized form into a signed 64-bit integer."""
    digest = hashlib.blake2b(normalized(text).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


class Summary(NamedTuple):
    """What kind of search data it is.

    Attributes:
        low, high: The range of the grades.
        is_scored: Whether the grades say more than relevant or not.
        is_fractional: Whether they are similarities rather than levels of relevance.
        unanswered: How many queries have no relevant passage, or classes only one text.
    """

    has_classes: bool
    queries: int
    pairs: int
    low: float
    high: float
    is_scored: bool
    is_fractional: bool
    unanswered: int
    has_one_passage: bool

    @property
    def has_negatives(self) -> bool:
        return self.low <= 0 or self.is_scored

    def wants_correlation(self, task: str) -> bool:
        """Whether queries have too few passages to be judged by their order: STS-B, or QQP."""
        is_graded = self.has_negatives if task == "rank" else self.is_scored
        return is_graded and self.pairs < 2 * self.queries

    def gains(self, grades: ArrayLike) -> NDArray[np.float64]:
        """Return what finding each passage is worth. Of similarities, the upper half counts."""
        values = np.asarray(grades, np.float64)
        if self.is_fractional:
            return (values >= (self.low + self.high) / 2).astype(np.float64)
        return values.clip(0)

    def share(self, grade: float) -> float:
        """Map a grade into the range from 0 to 1."""
        low = min(self.low, 0) if self.is_scored else 0
        return max(grade - low, 0) / (max(self.high, 1) - low)


class Judged(NamedTuple):
    """A query with the `text_key` of each of its passages, ascending, and their grades.

    Attributes:
        itself: Its own key if it is among those, as a text is in its class. It is no hit.
    """

    text: str
    keys: Indices
    grades: NDArray[np.float64]
    itself: int | None = None


class Judgements:
    """Rows regrouped in the order of their keys, which is as good as random and the same always."""

    def __init__(self, scratch: sqlite3.Connection, rows: Iterable[Row]) -> None:
        self._execute, self._has_classes, self._corpus = scratch.execute, False, "pairs"
        scratch.execute(_TABLE)
        scratch.executemany("INSERT INTO pairs VALUES (?, ?, ?, ?, ?)", self._pairs(rows))
        queries, pairs, low, high, scored, fractional, none, lone, same = next(
            self._execute(_SUMMARY)
        )
        self.summary = Summary(
            has_classes=self._has_classes,
            queries=queries,
            pairs=int(pairs),
            low=low or 0.0,
            high=high or 0.0,
            is_scored=bool(scored),
            is_fractional=bool(fractional),
            unanswered=int(lone if self._has_classes else none),
            has_one_passage=bool(same),
        )

    def _pairs(self, rows: Iterable[Row]) -> Iterator[tuple[int, int, str, str, float]]:
        for row in rows:
            self._has_classes = has_classes(row)
            if self._has_classes:
                pairs = [(name, text, 1.0) for text, name in zip(row.texts, row.label, strict=True)]
            else:
                pairs = [(row.texts[0], *x) for x in zip(row.texts[1:], row.label, strict=True)]
            for query, passage, grade in pairs:
                yield text_key(query), text_key(passage), query, passage, grade

    def queries(self) -> Iterator[Row]:
        """Yield a row for each query with all its passages; or for each text, with a classmate."""
        if self._has_classes:
            for text, partner, name in self._execute(_PARTNERS):
                yield Row((text, partner), (name, name), 0, 0)
            return
        sql = "SELECT query_key, query, passage, grade FROM pairs ORDER BY 1, passage_key, rowid"
        for _, group in groupby(self._execute(sql), itemgetter(0)):
            _, queries, passages, grades = zip(*group, strict=True)
            yield Row((queries[0], *passages), grades, 0, 0)

    def judged(self) -> Iterator[Judged]:
        """Yield each query, or each text of a class. A repeated pair has its highest grade."""
        own = "passage" if self._has_classes else "NULL"
        found = self._execute(
            f"SELECT query_key, query, passage_key, max(grade), {own} FROM pairs "
            "GROUP BY query_key, passage_key ORDER BY query_key, passage_key"
        )
        for _, group in groupby(found, itemgetter(0)):
            _, queries, keys, grades, texts = zip(*group, strict=True)
            arrays = np.array(keys, np.int64), np.array(grades, np.float64)
            if self._has_classes:
                yield from (Judged(x, *arrays, key) for x, key in zip(texts, keys, strict=True))
            else:
                yield Judged(queries[0], *arrays)

    def use_corpus(self, texts: Iterable[str]) -> tuple[int, int]:
        """Have `passages` give these texts. Count the relevant passages they hold, and all."""
        self._execute("CREATE TABLE corpus (passage_key INTEGER PRIMARY KEY, passage)")
        for text in texts:
            self._execute("INSERT OR IGNORE INTO corpus VALUES (?, ?)", (text_key(text), text))
        self._corpus = "corpus"
        counts = self._execute(
            "SELECT count(DISTINCT corpus.passage_key), count(DISTINCT pairs.passage_key) "
            "FROM pairs LEFT JOIN corpus USING (passage_key) WHERE grade > 0"
        )
        held, relevant = next(counts)
        return held, relevant

    def passages(self) -> Iterator[Row]:
        """Yield each different passage, with its key as its number."""
        sql = f"SELECT passage_key, passage FROM {self._corpus} GROUP BY 1 ORDER BY 1"
        return (Row((text,), None, 0, key) for key, text in self._execute(sql))


@contextmanager
def grouped(rows: Iterable[Row]) -> Iterator[Judgements]:
    with closing(sqlite3.connect("")) as scratch:
        yield Judgements(scratch, rows)
