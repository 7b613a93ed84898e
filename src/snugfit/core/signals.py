"""Deferral of Ctrl-C and SIGTERM until a step has ended."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOPS = signal.SIGINT, signal.SIGTERM


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Defer SIGINT and SIGTERM, and yield the list in which they are recorded.

    A second Ctrl-C has its usual effect at once. A second SIGTERM does not, since a scheduler
    sends one to every process of a job, and torchrun passes its own on.
    """
    received: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield received
        return

    def defer(number: int, _frame: object) -> None:
        received.append(number)
        signal.signal(signal.SIGINT, usual[signal.SIGINT] or signal.SIG_DFL)

    usual = {number: signal.getsignal(number) for number in STOPS}
    for number in usual:
        signal.signal(number, defer)
    try:
        yield received
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler or signal.SIG_DFL)
