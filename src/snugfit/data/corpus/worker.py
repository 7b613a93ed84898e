"""The worker process's part: encoding blocks of raw text as corpus rows, with their counts."""

from collections import Counter
from collections.abc import Callable

import numpy as np

from snugfit.core.examples import Examples
from snugfit.data.corpus.duplicates import hashes_of
from snugfit.data.corpus.encoder import Encoder, Rules
from snugfit.data.corpus.ledger import Counts
from snugfit.data.raw.formats import FORMATS
from snugfit.data.raw.records import EMPTY, NOT_UTF8, Block, Skip


def documents_of(block: Block) -> tuple[list[bytes], Counts]:
    """Parse a block into documents, and count the records that were skipped."""
    documents, skipped, first = [], Counter[str](), dict[str, int]()
    for line, found in FORMATS[block.format].parse(block):
        if not isinstance(found, Skip):
            try:
                if found and not found.isspace():
                    documents.append(found.encode())
                    continue
                found = EMPTY
            except UnicodeEncodeError:
                found = NOT_UTF8
        skipped[found.reason] += 1
        first.setdefault(found.reason, line)
    return documents, Counts(divided=block.divided + 0, skipped=dict(skipped), first_skipped=first)


def keep_rows(rows: Examples, keep: np.ndarray, why: Skip) -> tuple[Examples, Counts]:
    """Filter rows by a mask, and count the others as skipped for the reason `why`."""
    if keep.all():
        return rows, Counts()
    return rows.take(np.flatnonzero(keep)), Counts(skipped={why.reason: int((~keep).sum())})


def make_worker(
    rules: Rules, hashed: bool
) -> Callable[[list[Block]], list[tuple[Examples, Counts]]]:
    encoder = Encoder(rules)

    def encode(block: Block) -> tuple[Examples, Counts]:
        documents, counts = documents_of(block)
        rows = encoder.encode(documents, by_line=block.format == "sentences")
        if hashed:
            rows = Examples(rows.columns | {"hash": hashes_of(documents)})
        rows, no_tokens = keep_rows(rows, rows["tokens"].lengths > 1, EMPTY)
        return rows, counts + no_tokens

    return lambda blocks: [encode(block) for block in blocks]
