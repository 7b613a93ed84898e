"""Unlabelled rows: counted once, and then sampled as they stream by."""

import os
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import tokenizers

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError, counted
from snugfit.core.places import StoragePath, local_file, place_of
from snugfit.data.corpus.store import Corpus, read_corpus_manifest
from snugfit.data.dataset.cached_rows import row_from_json
from snugfit.data.dataset.source import Source, in_chunks, open_source
from snugfit.data.dataset.survey import report_bad_rows
from snugfit.data.files.finding import Data, as_paths
from snugfit.data.files.hints import Hints
from snugfit.data.schema.columns import Columns
from snugfit.data.schema.rows import Row

_FORMAT = 1
_PREVIEW_ROWS, _PREVIEW_CHARACTERS = 200, 20_000
_DOCUMENT_TOKENS = 1 << 14  # more than any model here reads


@dataclass(frozen=True)
class Pool:
    """Unlabelled rows, from tables or a token store, that can be sampled in one pass.

    Attributes:
        pick: Gives the rows at these places, which ascend.
        preview: A few rows from all over it, which show how long its texts are.
        check: Raises if the rows are no longer those of the fingerprint.
    """

    pick: Callable[[Iterator[int]], Iterator[Row]]
    count: int
    fingerprint: str
    preview: list[Row]
    check: Callable[[], None] = lambda: None

    @classmethod
    def of(cls, source: Source, may_be_empty: bool = False) -> Self:
        """Make a pool of a source's rows; if it has a label column, of those with no label."""
        entry = f"pools/{_FORMAT}-{source.fingerprint}"
        found = source.cached_json(entry, "pool.json", _FORMAT, lambda: _count(source))
        if not (found["rows"] or may_be_empty):
            raise UserError(f"{source.name} has no text. Add some, or leave --unlabeled out.")
        if found["empty"]:
            log.warning(f"Left out {counted(found['empty'], 'empty row')} of {source.name}.")
        return cls(
            lambda places: _picked(filter(_has_text, _unlabelled(source)), places),
            found["rows"],
            source.fingerprint,
            list(map(row_from_json, found["glimpse"])),
            source.check_unchanged,
        )

    @classmethod
    def of_store(cls, folder: StoragePath) -> Self:
        """Make a pool of the documents in a store from `prepare`, decoded by its tokenizer."""
        corpus = Corpus(folder)
        with local_file(folder / "tokenizer" / "tokenizer.json") as path:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))

        def pick(places: Iterator[int]) -> Iterator[Row]:
            shard = before = 0
            for place in places:
                while place >= before + len(documents := corpus.shard(shard)["tokens"]):
                    shard, before = shard + 1, before + len(documents)
                start, end = documents.offsets[place - before : place - before + 2].tolist()
                ids = documents.values[start : min(end, start + _DOCUMENT_TOKENS)]
                yield Row((tokenizer.decode(ids.tolist()),), None, 0, place + 1)

        preview = list(pick(_places(corpus.documents, _PREVIEW_ROWS, 0)))
        return cls(pick, corpus.documents, corpus.fingerprint, preview)

    def sample(self, size: int, seed: int) -> Iterator[Row]:
        yield from self.pick(_places(self.count, size, seed))
        self.check()


def open_pool(
    data: Data, given: Columns, trained: Columns, task: str, hints: Hints
) -> tuple[Pool, tuple[str, ...]]:
    """Open tables or a token store, and name the text columns. `trained` are a model's columns."""
    if store := store_at(data):
        if len(trained.text) > 1:
            raise UserError(
                f"The token store {store} holds single texts, but the labelled rows have "
                f"{trained}. Give --unlabeled a table with those columns."
            )
        return Pool.of_store(place_of(store)), ("text",)
    source = open_source(data, given, trained, task=task, hints=hints, labelled=False)
    report_bad_rows(source)
    return Pool.of(source), source.columns.text


def store_at(data: Data) -> str | None:
    paths = as_paths(data) or []
    is_folder = len(paths) == 1 and place_of(paths[0]).is_dir()
    return paths[0] if is_folder and read_corpus_manifest(place_of(paths[0])) else None


def as_table(pool: Any) -> Data:
    """Wrap an in-memory pool of bare texts as rows. A list of paths is returned unchanged."""
    items = pool.tolist() if getattr(pool, "ndim", None) == 1 else pool
    if not isinstance(items, list | tuple) or not items or not isinstance(items[0], str):
        return pool
    if items is pool and (os.path.exists(items[0]) or not any(map(_is_wordy, items))):  # noqa: PTH110
        return pool
    return [{"text": text if isinstance(text, str) else None} for text in items]


def _is_wordy(text: Any) -> bool:
    return isinstance(text, str) and (" " in text or not text.isascii()) and "://" not in text[:12]


def spread_sample(rows: Iterable[Row], count: int, size: int, seed: int) -> Iterator[Row]:
    """Sample a row from each of `size` equal ranges, so that a sorted file is covered evenly."""
    return _picked(rows, _places(count, size, seed))


def _places(count: int, size: int, seed: int) -> Iterator[int]:
    rng, size = random.Random(seed), min(size, count)
    return (rng.randrange(n * count // size, (n + 1) * count // size) for n in range(size))


def _picked(rows: Iterable[Row], places: Iterator[int]) -> Iterator[Row]:
    wanted = next(places, None)
    for place, row in enumerate(rows):
        if place == wanted:
            yield row
            wanted = next(places, None)


def fragments(rows: list[Row], count: int, seed: int) -> Iterator[Row]:
    """Yield a substitute for a pool: these rows unlabelled, then random excerpts of them."""
    rng = random.Random(seed)

    def stretch(text: str) -> str:
        pieces, glue = (text.split(), " ") if " " in text or text.isascii() else (list(text), "")
        size = max(round(len(pieces) * rng.uniform(0.2, 0.9)), 3)
        start = rng.randint(0, max(len(pieces) - size, 0))
        return glue.join(pieces[start : start + size])

    for number in range(count):
        texts = rows[number % len(rows)].texts
        yield Row(texts if number < len(rows) else tuple(map(stretch, texts)), None, 0, number)


def _unlabelled(source: Source) -> Iterator[Row]:
    """Leave out the labelled rows, and those that a note explains, as when they were cancelled."""
    has_labels = source.columns.label is not None
    return (
        row for row in source.rows() if not (has_labels and (row.label, row.notes) != (None, ()))
    )


def _has_text(row: Row) -> bool:
    return any(map(str.strip, row.texts))


def _count(source: Source) -> dict[str, Any]:
    rng, rows, empty, preview = random.Random(0), 0, 0, list[Row]()
    with progress("Reading", None, "rows") as advance:
        for chunk in in_chunks(_unlabelled(source)):
            filled = list(filter(_has_text, chunk))
            empty += len(chunk) - len(filled)
            for row in filled:
                place = rows if rows < _PREVIEW_ROWS else rng.randrange(rows + 1)
                rows += 1
                if place < _PREVIEW_ROWS:
                    texts = tuple(text[:_PREVIEW_CHARACTERS] for text in row.texts)
                    preview[place : place + 1] = [row._replace(texts=texts)]
            advance(len(chunk))
    return {"rows": rows, "empty": empty, "glimpse": preview}
