"""Labelled rows to token stores, through the cache."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from snugfit.core.cache import cached
from snugfit.core.console import log, progress
from snugfit.core.examples import Examples
from snugfit.core.files import fingerprint
from snugfit.data.dataset.cached_rows import keeping_the_rest
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.dataset.source import Row, in_chunks
from snugfit.data.tokens.store import FORMAT, Store, write_store
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.tasks import saved_settings
from snugfit.tasks.task import Supervised


def store_of(rows: Labelled, task: Supervised, tokenizer: Tokenizer) -> Store:
    key = fingerprint(rows.fingerprint, rows.labels, saved_settings(task), tokenizer.fingerprint)
    encode = partial(task.encode, tokenizer=tokenizer)
    store = encoded(key, keeping_the_rest(rows), len(rows), encode, rows.source.check_unchanged)
    report_cut(store.cut_rows, len(rows), tokenizer.max_length, "training rows", task.name)
    return store


def encoded(
    key: str,
    rows: Iterable[Row],
    count: int,
    encode: Callable[[list[Row]], Examples],
    check: Callable[[], None] = lambda: None,
) -> Store:
    """`key` follows from the rows and the encoding. `check` may refuse what was read."""

    def chunks() -> Iterator[Examples]:
        with progress("Tokenizing", count, "rows") as advance:
            for chunk in in_chunks(rows):
                yield encode(chunk)
                advance(len(chunk))

    def build(path: Path) -> None:
        write_store(path, chunks(), key)
        check()

    return cached(f"stores/{FORMAT}-{key}", Store.open, build)


def report_cut(cut: int, rows: int, max_length: int, what: str = "rows", task: str = "") -> None:
    if cut:
        part, limit = ("the question of ", "half of ") if task == "qa" else ("", "")
        log.warning(
            f"Cut {part}{cut:,} of {rows:,} {what} ({cut / rows:.1%}) to {limit}{max_length:,} "
            "tokens. --max-length sets the limit, as far as the model allows."
        )
