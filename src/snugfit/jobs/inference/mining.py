"""Hard negatives: the passages that a search ranks highest for a query, other than its own."""

from collections.abc import Callable, Iterable, Iterator

from snugfit.data.dataset.source import in_chunks
from snugfit.data.schema.rows import Row
from snugfit.data.schema.search_rows import has_classes, normalized
from snugfit.jobs.inference.retrieval import BLOCK, Hits, bm25_search
from snugfit.tasks.metrics.ranking import DEPTH

# From passages, queries and a count to each query's hits.
Retrieve = Callable[[list[Row], list[Row], int], Iterable[Hits]]


def by_bm25(passages: list[Row], queries: list[Row], count: int) -> Iterable[Hits]:
    return bm25_search(lambda: passages, queries, count)


def with_negatives(
    rows: Iterable[Row], wanted: Callable[[Row], int], retrieve: Retrieve = by_bm25
) -> Iterator[Row]:
    """Add up to `wanted(row)` negatives to each row of `Judgements.queries`.

    They come from the passages of the same block of rows, so that time grows only in step with
    the data, and memory not at all.
    """
    for block in in_chunks(rows, BLOCK):
        # What makes two passages the same to a query: their class, or else their text.
        groups = {t: g for r in block for t, g in zip(r.texts[1:], _groups(r)[1:], strict=True)}
        texts = list(groups)
        passages = [Row((text,), None, 0, number) for number, text in enumerate(texts)]
        most = max(wanted(row) + len(row.texts) for row in block)
        count = max(most, DEPTH) if has_classes(block[0]) else most
        for row, hits in zip(block, retrieve(passages, block, count), strict=True):
            own, found = set(_groups(row)), (texts[number] for number in hits.numbers.tolist())
            added = [text for text in found if groups[text] not in own][: wanted(row)]
            labels = [groups[text] if has_classes(row) else 0.0 for text in added]
            yield row._replace(texts=(*row.texts, *added), label=(*row.label, *labels))


def _groups(row: Row) -> tuple[str, ...]:
    return row.label if has_classes(row) else tuple(map(normalized, row.texts))
