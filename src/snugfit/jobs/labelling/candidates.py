"""The rows of a pool that nobody has labelled yet."""

import sqlite3
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import repeat

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError, counted, quoted
from snugfit.data.dataset.judgements import text_key
from snugfit.data.dataset.pool import as_table
from snugfit.data.dataset.source import Source, open_source, sample_of
from snugfit.data.dataset.splits import training_split
from snugfit.data.dataset.survey import report_bad_rows
from snugfit.data.files.file_table import Malformed
from snugfit.data.files.finding import Data
from snugfit.data.readers.sheet import is_blank
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row, as_pair
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.options import SuggestOptions

_REASONS = {
    "labelled": "labelled",
    "excluded": "in --exclude",
    "repeated": "repeated",
    "empty": "empty",
}


@dataclass(frozen=True)
class Candidates:
    """A pool, and on disk the places of its rows that may be picked."""

    source: Source
    count: int
    scratch: sqlite3.Connection

    def __iter__(self) -> Iterator[Row]:
        """Yield those rows, each with its place in the pool as its id."""
        rows = self.source.numbered()
        for (wanted,) in self.scratch.execute("SELECT place FROM open ORDER BY place"):
            for place, row in rows:
                if place == wanted:
                    yield row._replace(id=str(place))
                    break


@contextmanager
def open_candidates(
    pool: Data, excluded: Sequence[Data], model: ModelInfo, options: SuggestOptions
) -> Iterator[Candidates]:
    """Read the pool, and leave out each text that is empty, labelled, excluded or met before."""
    source = _open(pool, model, options)
    with closing(sqlite3.connect("")) as scratch:
        scratch.execute("CREATE TABLE pool (key, place, is_labelled)")
        scratch.execute("CREATE TABLE excluded (key INTEGER PRIMARY KEY)")
        for data in excluded:
            keys = ((_key(row),) for row in _open_excluded(data, model, options).rows())
            scratch.executemany("INSERT OR IGNORE INTO excluded VALUES (?)", keys)
        counts, column = Counter[str](), _label_column(source, model)
        scratch.executemany("INSERT INTO pool VALUES (?, ?, ?)", _entries(source, column, counts))
        if counts["labelled"] == counts["texts"] > 0:
            log.warning(
                f"Every row of {source.name} has a {quoted(column)}, so that column is ignored."
            )
            scratch.execute("UPDATE pool SET is_labelled = 0")
            del counts["labelled"]
        is_excluded = "key IN (SELECT key FROM excluded)"
        scratch.execute(
            f"CREATE TABLE open AS SELECT min(place) AS place FROM pool WHERE NOT {is_excluded} "
            "GROUP BY key HAVING NOT max(is_labelled)"
        )
        (count,), (counts["excluded"],) = (
            scratch.execute(f"SELECT count(*) FROM {rows}").fetchone()
            for rows in ("open", f"pool WHERE NOT is_labelled AND {is_excluded}")
        )
        counts["repeated"] = counts["texts"] - counts["labelled"] - counts["excluded"] - count
        left_out = ", ".join(f"{counts[k]:,} {text}" for k, text in _REASONS.items() if counts[k])
        if not count:
            raise UserError(f"{source.name} has no row left to label: {left_out}. Add new texts.")
        log.info(f"Choosing among {counted(count, 'row')}" + f"; not {left_out}" * bool(left_out))
        yield Candidates(source, count, scratch)


def _open(data: Data, model: ModelInfo, options: SuggestOptions) -> Source:
    data, given = training_split(as_table(data))[0], Columns(options.text)
    source = open_source(
        data, given, model.columns, task=str(model.task), hints=options.hints, labelled=False
    )
    report_bad_rows(source)
    return source


def _open_excluded(data: Data, model: ModelInfo, options: SuggestOptions) -> Source:
    """Open it as the model's training data or, if it is not like that, as the pool is opened."""
    try:
        return _open(data, model, SuggestOptions(skip_bad_rows=options.skip_bad_rows))
    except UserError:
        return _open(data, model, options)


def _label_column(source: Source, model: ModelInfo) -> str | None:
    samples = [sample_of(table, source.skips) for table, _ in source.tables]
    names = [name for name in [*model.columns.labels[:1], "label"] if not name.isdecimal()]
    return next((name for name in names if all(sample.find(name) for sample in samples)), None)


def _entries(
    source: Source, column: str | None, counts: Counter[str]
) -> Iterator[tuple[int, int, int]]:
    cells = source.cells([column]) if column else repeat({})
    with progress("Reading", None, "rows") as advance:
        entries = zip(source.entries(), cells, strict=False)
        for place, ((table, number, row), cell) in enumerate(entries, 1):
            advance(1)
            if isinstance(row, Malformed):
                if not source.skips:
                    raise row.error(source.place(table, number), may_skip=True)
            elif all(map(str.strip, as_pair(row.texts))):
                is_labelled = not all(map(is_blank, cell.values()))
                counts["texts"] += 1
                counts["labelled"] += is_labelled
                yield _key(row), place, int(is_labelled)
            else:
                counts["empty"] += 1


def _key(row: Row) -> int:
    """Hash the texts without their case or spaces, so that tagged words match their raw text."""
    return text_key("".join("\0".join(as_pair(row.texts)).casefold().split()))
