"""Deciding where one shard of a corpus ends and the next begins."""

from dataclasses import replace

from snugfit.core.examples import Examples
from snugfit.data.corpus.ledger import Counts, Ledger, Receipt

SHARD_TOKENS = 1 << 23


class ShardBuffer:
    """A buffer that turns one lane's blocks into shards of whole files, or of part of one file."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._whole: list[tuple[Receipt, Examples]] = []
        self._whole_tokens = 0
        self.abandon_file()

    @property
    def is_open(self) -> bool:
        """Whether some of a file, but not all, has been added."""
        return self._receipt is not None

    def abandon_file(self) -> None:
        self._receipt: Receipt | None = None
        self._rows: list[Examples] = []

    def add(self, opening: Receipt, rows: Examples, counts: Counts, last: bool) -> None:
        """Add the next block of the open file, or the first of the file that `opening` is for."""
        before = self._receipt or opening
        receipt = replace(before, stop=before.stop + 1, last=last, counts=before.counts + counts)
        self._receipt = receipt
        self._rows.append(rows)
        if last and receipt.start == 0:
            self._whole.append((receipt, Examples.join(self._rows)))
            self._whole_tokens += receipt.counts.tokens
            if self._whole_tokens >= SHARD_TOKENS:
                self.commit_whole_files()
        elif last or receipt.counts.tokens >= SHARD_TOKENS:
            self.commit_whole_files()
            self._ledger.commit([receipt], Examples.join(self._rows))
            self._receipt, self._rows = replace(receipt, start=receipt.stop, counts=Counts()), []
        if last:
            self.abandon_file()

    def commit_whole_files(self) -> None:
        if self._whole:
            receipts, rows = zip(*self._whole, strict=True)
            self._ledger.commit(receipts, Examples.join(rows))
            self._whole, self._whole_tokens = [], 0
