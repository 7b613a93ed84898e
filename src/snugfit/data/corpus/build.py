"""Raw files to shards.

A few lanes each read and unpack one file at a time, hand its blocks to the pool, and gather what
comes back into shards. What a shard holds depends on the files alone, never on the timing.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from snugfit.core.errors import UserError
from snugfit.core.examples import Examples
from snugfit.core.pool import Submit, in_order
from snugfit.data.corpus.duplicates import Seen
from snugfit.data.corpus.ledger import Counts, Ledger, Receipt
from snugfit.data.corpus.worker import keep_rows
from snugfit.data.raw.blocks import Reading, open_raw
from snugfit.data.raw.records import DUPLICATE, FAULTS, Block
from snugfit.data.text_file import TextFile

SHARD_TOKENS = 1 << 23
_PART_BYTES = 1 << 24  # small files share a lane, and so shards, up to this
_TASK_BYTES = 1 << 19  # and share a trip to a worker, up to this
_MOST_LANES = 8


@dataclass(frozen=True)
class Job:
    """A file to read, from the block where `receipt`, which is otherwise empty, starts."""

    file: TextFile
    receipt: Receipt


class _Piece(NamedTuple):
    job: Job
    description: str = ""
    block: Block | None = None
    share: float = 1.0  # of the file, read so far
    error: UserError | None = None  # in place of a block


def in_parts(files: Iterable[TextFile]) -> list[list[TextFile]]:
    parts: list[list[TextFile]] = []
    size = _PART_BYTES
    for file in files:
        if size + file.size > _PART_BYTES or not parts:
            parts.append([])
            size = 0
        parts[-1].append(file)
        size += file.size
    return parts


@dataclass
class Builder:
    """Attributes:
    seen: If given, duplicates are left out. Which copy stays depends on the order, so then there
        is one lane, and it stops at the first file that fails.
    advance: Told of each number of stored bytes that has been dealt with.
    failures: Why each file that could not be read to its end could not.
    """

    ledger: Ledger
    reading: Reading
    submit: Submit
    workers: int
    seen: Seen | None
    advance: Callable[[int], None]
    failures: list[UserError] = field(default_factory=list)
    _stop: threading.Event = field(default_factory=threading.Event)

    def run(self, parts: Sequence[Sequence[Job]]) -> None:
        lanes = 1 if self.seen else min(len(parts), self.workers, _MOST_LANES)
        ahead = 2 * self.workers // lanes + 1
        with ThreadPoolExecutor(lanes) as threads:
            try:
                for _ in threads.map(lambda part: self._build(part, ahead), parts):
                    pass
            finally:
                self._stop.set()

    def _build(self, part: Sequence[Job], ahead: int) -> None:
        def submit(pieces: list[_Piece]) -> Future[Any]:
            return self.submit([piece.block for piece in pieces if piece.block])

        shards, done, failed = _Gatherer(self.ledger), 0, None
        for pieces, results in in_order(submit, _tasks(self._read(part)), ahead):
            outputs = iter(results)
            for piece in pieces:
                output = next(outputs) if piece.block else None
                if self._stop.is_set():
                    return
                if piece.job is failed:
                    continue
                try:
                    self._take(piece, output, shards)
                except _Unusable as error:
                    failed = piece.job
                    self._fail(error.args[0], shards)
                reached = round(piece.job.file.size * (1 if piece.job is failed else piece.share))
                self.advance(reached - done)
                done = 0 if piece.share == 1 or piece.job is failed else reached
        if not self._stop.is_set():
            shards.commit_whole_files()

    def _read(self, part: Sequence[Job]) -> Iterator[_Piece]:
        for job in part:
            try:
                if self._stop.is_set():
                    return
                opened = open_raw(job.file, self.reading)
                for index, (block, share) in enumerate(opened.blocks):
                    if self._stop.is_set():
                        return
                    if index >= job.receipt.start:
                        yield _Piece(job, opened.description, block, share)
            except UserError as error:
                yield _Piece(job, error=error)

    def _take(
        self, piece: _Piece, output: tuple[Examples, Counts] | None, shards: "_Gatherer"
    ) -> None:
        if output is None:
            raise _Unusable(piece.error)
        rows, counts = output
        if piece.job.receipt.start == 0 and not shards.is_open:
            _check_start(piece, len(rows), counts)
        if self.seen:
            rows, duplicates = keep_rows(rows, self.seen.add(rows), DUPLICATE)
            counts += duplicates
        counts += Counts(documents=len(rows), tokens=rows.tokens - len(rows))
        shards.add(
            replace(piece.job.receipt, format=piece.description), rows, counts, piece.share == 1
        )

    def _fail(self, error: UserError, shards: "_Gatherer") -> None:
        self.failures.append(error)
        shards.abandon_file()
        if self.seen:
            shards.commit_whole_files()
            self._stop.set()


class _Unusable(Exception):
    """Holds what is wrong with one file, as against the errors that end the whole job."""


def _tasks(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    task, size = [], 0
    for piece in pieces:
        task.append(piece)
        size += 1024 + piece.job.file.size if piece.share == 1 else _TASK_BYTES
        if size >= _TASK_BYTES:
            yield task
            task, size = [], 0
    if task:
        yield task


def _check_start(piece: _Piece, documents: int, counts: Counts) -> None:
    """A few bad records are skipped. Many, at the very start, mean that the file is misread."""
    name = piece.job.file.name
    reasons = [fault.reason for fault in FAULTS if fault.reason in counts.skipped]
    bad = sum(counts.skipped[reason] for reason in reasons)
    if bad and (not documents or bad >= max(10, documents / 10)):
        reason = max(reasons, key=counts.skipped.__getitem__)
        problem = (
            f"{name}, line {counts.first_skipped[reason]}: this record is {reason}, and {bad:,} of "
            f"the first {bad + documents:,} cannot be used.\nIt was read as {piece.description}. "
            "Check that it is UTF-8, and correct that reading with --format or --text."
        )
        raise _Unusable(UserError(problem))
    if not documents and piece.share == 1:
        raise _Unusable(UserError(f"{name} holds no text ({piece.description}). Leave it out."))


class _Gatherer:
    """Gathers one lane's blocks into shards of whole files, or of one stretch of one file."""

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
        """Take the next block of the open file, or the first of the one that `opening` is for."""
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
