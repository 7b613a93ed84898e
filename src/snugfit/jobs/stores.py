"""Labelled rows to token stores, through the cache."""

from collections.abc import Iterator
from pathlib import Path

from snugfit.core.console import log, progress
from snugfit.core.examples import Examples
from snugfit.core.files import fingerprint
from snugfit.data.cache import cached
from snugfit.data.labels import Labelled
from snugfit.data.source import in_chunks
from snugfit.data.store import FORMAT, Store, write_store
from snugfit.data.tokenizer import Tokenizer
from snugfit.tasks.classify import encode


def store_of(rows: Labelled, tokenizer: Tokenizer, what: str) -> Store:
    split = rows.held, rows.held_side
    key = fingerprint("classify", rows.source.fingerprint, tokenizer.fingerprint, rows.ids, split)

    def chunks() -> Iterator[Examples]:
        with progress("Tokenizing", len(rows), "rows") as advance:
            for chunk in in_chunks(rows):
                yield encode(chunk, tokenizer, rows.ids)
                advance(len(chunk))

    def build(path: Path) -> None:
        write_store(path, chunks(), key)
        rows.source.check_unchanged()

    store = cached(f"stores/{FORMAT}-{key}", Store.open, build)
    report_cut(store.cut_rows, len(store), tokenizer.max_length, what)
    return store


def report_cut(cut: int, rows: int, max_length: int, what: str = "rows") -> None:
    if cut:
        log.warning(
            f"Cut {cut:,} of {rows:,} {what} ({cut / rows:.1%}) to {max_length:,} tokens. "
            "--max-length sets the limit, as far as the model allows."
        )
