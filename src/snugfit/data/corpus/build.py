"""Building a corpus's shards from raw files.

A few threads ("lanes") each read and decompress one file at a time, hand its blocks to the worker
pool, and gather the results into shards. What a shard holds depends on the files alone, never on
the timing.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from snugfit.core.errors import UserError
from snugfit.core.examples import Examples
from snugfit.core.pool import Submit, in_order
from snugfit.data.corpus.duplicates import HashIndex
from snugfit.data.corpus.gatherer import ShardBuffer
from snugfit.data.corpus.ledger import Counts, Ledger, Receipt
from snugfit.data.corpus.worker import keep_rows
from snugfit.data.files.text_file import TextFile
from snugfit.data.raw.blocks import Reading, open_raw
from snugfit.data.raw.records import DUPLICATE, FAULTS, Block
from snugfit.data.tokens.batching import in_batches

_PART_BYTES = 1 << 24  # small files share a lane, and so shards, up to this
_TASK_BYTES = 1 << 19  # and share a trip to a worker, up to this
_MOST_LANES = 8


@dataclass(frozen=True)
class Job:
    """A file to read, from block `receipt.start` on. The receipt is otherwise empty."""

    file: TextFile
    receipt: Receipt


class _Piece(NamedTuple):
    job: Job
    description: str = ""
    block: Block = Block("lines", b"")
    share: float = 1.0  # the fraction of the file that has been read
    problem: str | None = None  # why the file could not be read on


def in_parts(files: Iterable[TextFile]) -> list[list[TextFile]]:
    """Group consecutive small files, so that they share a lane and its shards."""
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
    """The builder of many files' shards.

    Attributes:
        seen: If given, duplicates are left out. Which copy stays depends on the order, so then
            there is one lane, and it stops at the first file that fails.
        advance: The progress callback, which takes the stored bytes done since its last call.
        failures: By address, why a file could not be read to its end.
    """

    ledger: Ledger
    reading: Reading
    submit: Submit
    workers: int
    seen: HashIndex | None
    advance: Callable[[int], None]
    failures: dict[str, str] = field(default_factory=dict)
    _stop: threading.Event = field(default_factory=threading.Event)

    def run(self, parts: Sequence[Sequence[Job]]) -> None:
        lanes = 1 if self.seen else min(len(parts), self.workers, _MOST_LANES)
        ahead = 2 * self.workers // lanes + 1
        with ThreadPoolExecutor(lanes) as threads:
            try:
                for done in as_completed(threads.submit(self._build, p, ahead) for p in parts):
                    done.result()
            finally:
                self._stop.set()

    def _build(self, part: Sequence[Job], ahead: int) -> None:
        shards, counted = ShardBuffer(self.ledger), 0
        for piece, (rows, counts) in self._encoded(part, ahead):
            job = piece.job
            if self._stop.is_set():
                return
            if job.receipt.address in self.failures:
                continue
            is_first = job.receipt.start == 0 and not shards.is_open
            if problem := piece.problem or (is_first and _bad_start(piece, len(rows), counts)):
                self.failures[job.receipt.address] = problem
                shards.abandon_file()
            else:
                self._add(piece, rows, counts, shards)
            if problem and self.seen:
                shards.commit_whole_files()
                self._stop.set()
            reached = job.file.size if problem else round(job.file.size * piece.share)
            self.advance(reached - counted)
            counted = reached if shards.is_open else 0
        if not self._stop.is_set():
            shards.commit_whole_files()

    def _encoded(
        self, part: Sequence[Job], ahead: int
    ) -> Iterator[tuple[_Piece, tuple[Examples, Counts]]]:
        def submit(pieces: list[_Piece]) -> Future[Any]:
            return self.submit([piece.block for piece in pieces])

        pieces = (piece for job in part if not self._stop.is_set() for piece in self._read(job))
        for task, results in in_order(submit, in_batches(pieces, _TASK_BYTES, _task_bytes), ahead):
            yield from zip(task, results, strict=True)

    def _read(self, job: Job) -> Iterator[_Piece]:
        try:
            opened = open_raw(job.file, self.reading)
            for index, (block, share) in enumerate(opened.blocks):
                if self._stop.is_set() or job.receipt.address in self.failures:
                    return
                if index >= job.receipt.start:
                    yield _Piece(job, opened.description, block, share)
        except UserError as error:
            yield _Piece(job, problem=str(error))

    def _add(self, piece: _Piece, rows: Examples, counts: Counts, shards: ShardBuffer) -> None:
        if self.seen:
            rows, duplicates = keep_rows(rows, self.seen.add(rows), DUPLICATE)
            counts += duplicates
        counts += Counts(documents=len(rows), tokens=rows.tokens - len(rows))
        receipt = replace(piece.job.receipt, format=piece.description)
        shards.add(receipt, rows, counts, last=piece.share == 1)


def _task_bytes(piece: _Piece) -> int:
    """Return how much of a worker's task a piece takes up: all, unless it ends its file."""
    return 1024 + piece.job.file.size if piece.share == 1 else _TASK_BYTES


def _bad_start(piece: _Piece, documents: int, counts: Counts) -> str | None:
    """Return an error message if a file's first block shows that it is misread or empty.

    A few bad records are only skipped. Many, at the very start, suggest the wrong format.
    """
    name = piece.job.file.name
    reasons = [fault.reason for fault in FAULTS if fault.reason in counts.skipped]
    bad = sum(counts.skipped[reason] for reason in reasons)
    if bad and (not documents or bad >= max(10, documents / 10)):
        reason = max(reasons, key=counts.skipped.__getitem__)
        return (
            f"{name}, line {counts.first_skipped[reason]}: this record is {reason}, and {bad:,} of "
            f"the first {bad + documents:,} cannot be used.\nIt was read as {piece.description}. "
            "It must be UTF-8, and a text field must hold plain text, not a list or an object. "
            "--format and --text correct that reading."
        )
    if not documents and piece.share == 1:
        return f"{name} holds no text ({piece.description}). Leave it out."
    return None
