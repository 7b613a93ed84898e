"""Packing the requests that wait into one batch. Nothing waits for a batch to fill."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from typing import Any, Protocol


class Job(Protocol):
    """One request's work. Jobs of the same `kind` are run together, by any one's `run`."""

    @property
    def rows(self) -> list[Any]: ...

    @property
    def kind(self) -> Hashable: ...

    def count_tokens(self) -> int:
        """Return the job's size, or raise to refuse it."""

    def run(self, rows: list[Any]) -> Sequence[Any]:
        """Return a result for each row."""


Results = Future[Sequence[Any]]


class Batcher:
    """One thread that, whenever it is free, runs the oldest jobs up to `max_tokens`.

    Args:
        on_batch: Gets the number of jobs and of tokens in each batch.
    """

    def __init__(self, max_tokens: int, on_batch: Callable[[int, int], None]) -> None:
        self._max_tokens, self._on_batch = max_tokens, on_batch
        self._waiting: dict[Results, Job] = {}  # in the order of arrival
        self._thread = ThreadPoolExecutor(1, "snugfit-batcher")
        self._is_due = False  # whether the thread has a call of `_run_all` still to start

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function on the batcher's thread, and wait for its result."""
        return self._thread.submit(function, *arguments).result()

    def submit(self, job: Job) -> Results:
        """Queue a job. If its future is cancelled before its turn, it is never run."""
        future: Results = Future()
        future.add_done_callback(lambda done: self._waiting.pop(done, None))
        self._waiting[future] = job
        if not self._is_due:  # a call for each job would pile up while the queue never empties
            self._is_due = True
            self._thread.submit(self._run_all)
        return future

    def _run_all(self) -> None:
        self._is_due = False
        while self._waiting:
            self._run_next()

    def _run_next(self) -> None:
        by_kind: dict[Hashable, dict[Results, Job]] = defaultdict(dict)
        total = 0
        for future, job in self._waiting.copy().items():
            try:
                tokens = job.count_tokens()
            except BaseException as error:
                if self._take(future):
                    _fail(future, error)
                continue
            if by_kind and total + tokens > self._max_tokens:
                break
            if self._take(future):
                by_kind[job.kind][future] = job
                total += tokens
        if by_kind:
            self._on_batch(sum(map(len, by_kind.values())), total)
        for batch in by_kind.values():
            _run(batch)

    def _take(self, future: Results) -> bool:
        """Remove a job from the queue, and return whether it is still wanted."""
        self._waiting.pop(future, None)
        return future.set_running_or_notify_cancel()


def _run(batch: dict[Results, Job]) -> None:
    """Run jobs together. If that fails, run each half, so that only a bad job gets the error."""
    futures, jobs = list(batch), list(batch.values())
    try:
        results = jobs[0].run([row for job in jobs for row in job.rows])
    except BaseException as error:
        if len(batch) == 1:
            _fail(futures[0], error)
            return
    else:
        ends = accumulate(len(job.rows) for job in jobs)
        for future, job, end in zip(futures, jobs, ends, strict=True):
            future.set_result(results[end - len(job.rows) : end])
        return
    for half in futures[::2], futures[1::2]:
        _run({future: batch[future] for future in half})


def _fail(future: Results, error: BaseException) -> None:
    """Pass an error on. A panic in `tokenizers` is no `Exception`, so no handler would catch it."""
    future.set_exception(error if isinstance(error, Exception) else RuntimeError("a panic"))
