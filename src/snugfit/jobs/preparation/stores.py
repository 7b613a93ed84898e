"""Tokenizing labelled rows into cached token stores."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from snugfit.core.cache import cached
from snugfit.core.console import log, progress
from snugfit.core.examples import Examples
from snugfit.core.files import fingerprint
from snugfit.data.dataset.cached_rows import caching_held_out
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.store import FORMAT, Store, write_store
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.tasks.task import Supervised, cut_message


def tokenize_rows(rows: Labelled, task: Supervised, tokenizer: Tokenizer) -> Store:
    key = fingerprint(rows.fingerprint, rows.labels, task.settings, tokenizer.fingerprint)
    encode = partial(task.encode, tokenizer=tokenizer)
    store = encoded(key, caching_held_out(rows), len(rows), encode, rows.source.check_unchanged)
    report_cut(store.cut_rows, len(rows), tokenizer.max_length, "training rows", task)
    return store


def tokenize_cached(
    rows: Iterable[Row], count: int, key: str, task: Supervised, tokenizer: Tokenizer
) -> Store:
    """Tokenize training rows that are in the cache, and that `key` identifies."""
    key = fingerprint(key, task.name, task.settings, tokenizer.fingerprint)
    store = encoded(key, rows, count, partial(task.encode, tokenizer=tokenizer))
    report_cut(store.cut_rows, count, tokenizer.max_length, "training rows", task)
    return store


def encoded(
    key: str,
    rows: Iterable[Row],
    count: int,
    encode: Callable[[list[Row]], Examples],
    check: Callable[[], None] = lambda: None,
) -> Store:
    """Encode rows into a cached store.

    `key` must identify the rows and the encoding. `check` runs after a new store is written, and
    may raise to reject it.
    """

    def chunks() -> Iterator[Examples]:
        with progress("Tokenizing", count, "rows") as advance:
            for chunk in in_chunks(rows):
                yield encode(chunk)
                advance(len(chunk))

    def build(path: Path) -> None:
        write_store(path, chunks(), key)
        check()

    return cached(f"stores/{FORMAT}-{key}", Store.open, build)


def report_cut(
    cut: int, rows: int, max_length: int, what: str = "rows", task: Supervised | None = None
) -> None:
    if cut:
        describe = task.describe_cut if task else cut_message
        log.warning(describe(f"{cut:,} of {rows:,} {what} ({cut / rows:.1%})", max_length))
