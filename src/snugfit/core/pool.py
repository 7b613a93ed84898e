"""Local process pools, whose workers exit when their parent does."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

from snugfit.core.console import log
from snugfit.core.errors import UserError

T = TypeVar("T")
Submit: TypeAlias = Callable[[Any], Future[Any]]

# Each worker is one core's worth of work, so the libraries in it must not start threads.
_ONE_THREAD = {
    "TOKENIZERS_PARALLELISM": "false",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}
_work: Callable[[Any], Any]  # set in a worker, and only there


def cores() -> int:
    """Count the cores that this process may use, which a container may limit."""
    from loky import cpu_count

    return cpu_count()


def omp_threads() -> int | None:
    """Return OMP_NUM_THREADS, or None unless it is a positive integer."""
    text = os.environ.get("OMP_NUM_THREADS", "")
    return int(text) or None if text.isdecimal() else None


@contextmanager
def pool(workers: int, make: Callable[[], Callable[[Any], Any]]) -> Iterator[Submit]:
    """Yield a `submit(item)` function. Each worker calls `make` once, and its result on each item.

    One worker is a thread of this process. More are loky's processes, which unlike the standard
    library's do not run the user's script again.
    """
    if workers == 1:
        with ThreadPoolExecutor(1) as thread:
            work = make()
            yield lambda item: thread.submit(work, item)
        return
    from loky import ProcessPoolExecutor

    executor = ProcessPoolExecutor(
        workers, initializer=_init_worker, initargs=(make, os.getpid()), env=_ONE_THREAD
    )
    try:
        yield partial(executor.submit, _call)
    except BrokenExecutor as error:
        raise UserError(
            "A worker process was killed, most likely for lack of memory. The finished work is "
            "kept.\nRun the same command again, with fewer --workers if it happens twice."
        ) from error
    finally:
        executor.shutdown()


@contextmanager
def in_background(work: Callable[[], object]) -> Iterator[None]:
    """Run `work` in a background process, to warm the cache, until the block ends.

    Its result and its errors are dropped: `cached` waits for an entry that is being built, and
    builds one that is missing.
    """
    if cores() == 1 or multiprocessing.current_process().daemon:  # which may have no children
        yield
        return
    from loky.backend import get_context

    context = get_context("loky")
    helper = context.Process(target=_run_in_background, args=(work, os.getpid()), env=_ONE_THREAD)
    helper.start()
    try:
        yield
    finally:
        helper.terminate()
        helper.join()


def in_order(submit: Submit, items: Iterable[T], ahead: int) -> Iterator[tuple[T, Any]]:
    """Yield each item with its result, in order, with at most `ahead` of them in flight."""
    pending: deque[tuple[T, Future[Any]]] = deque()
    for item in items:
        pending.append((item, submit(item)))
        if len(pending) >= ahead:
            oldest, future = pending.popleft()
            yield oldest, future.result()
    for item, future in pending:
        yield item, future.result()


def _init_worker(make: Callable[[], Callable[[Any], Any]], parent: int) -> None:
    global _work
    _init_child(parent)
    _work = make()


def _run_in_background(work: Callable[[], object], parent: int) -> None:
    log.setLevel(logging.CRITICAL)
    _init_child(parent)
    with suppress(Exception):
        work()


def _init_child(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to act on
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    # On Windows the parent may be a launcher, and its id does not change when it dies.
    while os.name == "nt" or os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _call(item: Any) -> Any:
    return _work(item)
