"""Messages and progress, all on stderr. The level of the "snugfit" logger silences both."""

import logging
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from rich.progress import Progress

_SECONDS_BETWEEN_LINES = 15  # when stderr is a log rather than a terminal
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def escaped(text: str) -> str:
    """Escape terminal control characters, since messages quote the user's files."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        # sys.stderr is looked up each time, since a live progress bar replaces it.
        print(prefix + escaped(record.getMessage()), file=sys.stderr, flush=True)


log = logging.getLogger("snugfit")
log.addHandler(_Handler())
log.propagate = False
if log.level == logging.NOTSET:
    log.setLevel(logging.INFO)


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Collect the warnings that are given, even if the logger has been told not to show them."""
    noted, level = list[str](), log.level

    def note(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and record.getMessage() not in noted:
            noted.append(record.getMessage())
        return record.levelno >= level

    log.setLevel(min(level, logging.WARNING))
    log.addFilter(note)
    try:
        yield noted
    finally:
        log.removeFilter(note)
        log.setLevel(level)


class Advance(Protocol):
    def __call__(self, amount: int, note: str = "") -> None: ...


@contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0) -> Iterator[Advance]:
    """Show a bar with the time left on a terminal, and a line now and then anywhere else."""
    live = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
    bar = _bar(title, total, done) if live else None
    first, started = done, time.monotonic()
    printed = started

    def advance(amount: int, note: str = "") -> None:
        nonlocal done, printed
        done += amount
        now = time.monotonic()
        rate = max(done - first, 1) / max(now - started, 1e-9)
        parts = [f"{done:,}/{total:,} {unit}" if total else f"{done:,} {unit}"]
        parts.append(note or f"{rate:,.0f} {unit}/s")
        if total:
            parts.append(f"{timedelta(seconds=round((total - done) / rate))} left")
        if bar is not None:
            bar.update(bar.task_ids[0], completed=done, description=", ".join(parts))
        elif now - printed >= _SECONDS_BETWEEN_LINES:
            log.info(f"{title}: {', '.join(parts)}")
            printed = now

    with nullcontext() if bar is None else bar:
        yield advance


def _bar(title: str, total: int | None, done: int) -> "Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    bar = Progress(
        TextColumn(title),
        BarColumn(bar_width=12),
        TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    bar.add_task("", total=total, completed=done)
    return bar
