"""Checks across rows: duplicates, conflicting labels, leakage, and an unexpected language."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from itertools import chain
from typing import Any

from snugfit.core.cache import cache_folder
from snugfit.core.console import Advance, log, progress
from snugfit.core.errors import counted, listed, quoted
from snugfit.core.files import fingerprint, read_manifest
from snugfit.core.pool import in_background
from snugfit.data.dataset.judgements import text_key
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.language import is_foreign, words_of
from snugfit.data.files.file_table import FileTable

_FORMAT, _FILE = 1, "audit.json"
_MANY_ROWS = 100_000  # enough to repay the start of a process
_SKEW = 20  # times as many rows in the largest class as in the smallest
_USUAL_ROWS = 10  # in the other classes, on average, for a class of one row to look like a typo
# Only these few rows need sorting again.
_ALIKE = (
    "CREATE TABLE alike AS SELECT * FROM rows "
    "WHERE text IN (SELECT text FROM rows GROUP BY text HAVING count(*) > 1)"
)
# Each gives how many rows have the fault, and the place of the first.
_QUERIES = {
    "repeated": "SELECT sum(n - 1), min(last) FROM (SELECT count(*) n, max(place) last FROM alike "
    "WHERE NOT held GROUP BY text, label) WHERE n > 1",
    "conflicting": "SELECT sum(n), min(first) FROM (SELECT count(*) n, min(place) first FROM alike "
    "WHERE NOT held GROUP BY text HAVING min(label) < max(label))",
    "leaked": "SELECT count(*), min(place) FROM alike WHERE held AND text IN (SELECT text FROM "
    "alike WHERE NOT held AND text IN (SELECT text FROM alike WHERE held))",
    "summed": "SELECT count(*), min(place) FROM rows WHERE text = :total",
}
_WARNINGS = {
    "repeated": "{name} has {rows} with the text and label of another, such as {place}.",
    "conflicting": "{name} has {rows} whose text also comes with another label, such as {place}.",
    "leaked": "The training data also has the text of {rows} to validate on, such as {place}. That "
    "flatters the scores.",
    "summed": '{place} has the text "Total". If it is the sum of the column, remove it.',
}
_TABLE = 1 << 40  # a place is a table's index times this, plus the row's number


@contextmanager
def auditing(rows: Labelled, held_out: Labelled, is_english: bool) -> Iterator[None]:
    """Audit the data and warn of each fault: at once or, for many rows, when the block ends.

    `held_out` are the validation rows, and `is_english` says whether the model is English-only.
    """
    in_files = all(isinstance(t, FileTable) for t, _ in rows.source.tables + held_out.source.tables)
    if len(rows) < _MANY_ROWS or not in_files or _is_cached(rows, held_out):
        _warn(rows, held_out, is_english)
        yield
        return
    with in_background(partial(_findings, rows, held_out)):
        yield
        _warn(rows, held_out, is_english)


def _entry(rows: Labelled, held_out: Labelled) -> str:
    return f"audits/{_FORMAT}-{fingerprint(rows.fingerprint, held_out.fingerprint)}"


def _is_cached(rows: Labelled, held_out: Labelled) -> bool:
    return read_manifest(cache_folder() / _entry(rows, held_out) / _FILE, _FORMAT) is not None


def _findings(rows: Labelled, held_out: Labelled) -> dict[str, Any]:
    entry = _entry(rows, held_out)
    return rows.source.cached_json(entry, _FILE, _FORMAT, lambda: _examine(rows, held_out))


def _warn(rows: Labelled, held_out: Labelled, is_english: bool) -> None:
    found, label = _findings(rows, held_out), rows.source.schema.label
    for fault, message in _WARNINGS.items():
        count, place = found[fault]
        # One input may well have several answers or translations.
        if count and not (fault == "conflicting" and label == "text"):
            source = held_out.source if fault == "leaked" else rows.source
            where = source.place(*divmod(place, _TABLE))
            log.warning(message.format(name=source.name, rows=counted(count, "row"), place=where))
    if found["is_foreign"] and is_english:
        log.warning("Much of the text is not English. --model multilingual should suit it better.")
    if label == "class":
        _warn_of_skew(rows)


def _examine(rows: Labelled, held_out: Labelled) -> dict[str, Any]:
    """Count each fault. The rows' hashes are sorted on disk, so that memory stays bounded."""
    words, stride = Counter[str](), len(rows) // 2000 + 1
    hash_label = lru_cache(1024)(text_key)
    apart = () if held_out.is_held_out else ((row, True) for row in held_out)

    def entries(advance: Advance) -> Iterator[tuple[int, int, int, int]]:
        for index, (row, is_held) in enumerate(chain(rows.both_sides(), apart)):
            if index % stride == 0:
                words.update(words_of(row))
                advance(stride)
            text = " ".join(" \0 ".join(row.texts).casefold().split())
            place = row.table * _TABLE + row.number
            # sqlite3 looks for an adapter for every bool, which takes longer than the insertion.
            yield text_key(text), hash_label(f"{row.label}{row.offsets}"), place, int(is_held)

    with closing(sqlite3.connect("")) as scratch, progress("Comparing", None, "rows") as advance:
        scratch.execute("CREATE TABLE rows (text, label, place, held)")
        scratch.executemany("INSERT INTO rows VALUES (?, ?, ?, ?)", entries(advance))
        scratch.execute(_ALIKE)
        total = {"total": text_key("total") if rows.source.schema.label == "number" else None}
        found = {fault: scratch.execute(sql, total).fetchone() for fault, sql in _QUERIES.items()}
    return found | {"is_foreign": is_foreign(words)}


def _warn_of_skew(rows: Labelled) -> None:
    counts = {label: total for label, total in zip(rows.labels, rows.totals, strict=False) if total}
    lone = [label for label, count in counts.items() if count == 1]
    others = [count for count in counts.values() if count > 1]
    if lone and others and sum(others) >= _USUAL_ROWS * len(others):
        log.warning(
            f"Only one row has {'each of ' * (len(lone) > 1)}{listed(lone)}. A slip, a placeholder "
            "or a total becomes a class too, so fix or empty any such label."
        )
        counts = {label: count for label, count in counts.items() if count > 1}
    least, most = min(counts, key=counts.__getitem__), max(counts, key=counts.__getitem__)
    if counts[most] >= _SKEW * counts[least]:
        log.warning(
            f"{quoted(least)} has {counted(counts[least], 'row')}, and {quoted(most)} "
            f"{counts[most]:,}. If rare classes matter, pass --class-weights balanced."
        )
