"""Keeping the cache within its bound, by dropping the entries that were used longest ago.

    .usage/entries/NAME.used        marks an entry as ours; its date is that of the last use
    .usage/processes/ID/NAME.used   marks one as in use, for as long as ID/.lock is held

A process holds an entry until it ends, since it may open the files at any time. The lock is the
operating system's, so a killed process holds nothing.
"""

import math
import os
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

from snugfit.core.errors import UserError, quoted
from snugfit.core.files import LOCK, PARTIAL, remove

if TYPE_CHECKING:
    from filelock import BaseFileLock

_MARK = ".used"
_SLACK = 0.01  # of the bound: how much a process adds before it measures the cache again


def bound(variable: str) -> float:
    """Read a bound in bytes from an environment variable that gives it in GB."""
    text = os.environ.get(variable) or "20"
    with suppress(ValueError):
        if float(text) >= 0:
            return float(text) * 1e9
    raise UserError(f"{variable} is {quoted(text)}. Set it to a number of GB, such as 20.")


class Usage:
    """One process's record of its use of a cache. A cache that is read-only is left as it is."""

    def __init__(self, root: Path) -> None:
        self._root, self._folder = root, root / ".usage"
        self._own = self._folder / "processes" / uuid.uuid4().hex
        self._alive: BaseFileLock | None = None
        self._unmeasured = math.inf  # bytes

    def hold(self, name: str) -> None:
        """Keep an entry, which need not exist yet, for as long as this process lives."""
        with suppress(OSError), self._locked():
            if not self._own.exists():  # the first time, or the cache has been deleted since
                self._held()
                self._own = self._own.with_name(uuid.uuid4().hex)
                self._own.mkdir(parents=True)
                self._alive = _lock_of(self._own, thread_local=False)
                self._alive.acquire()
            (self._own / _mark(name)).touch()

    def claim(self, name: str) -> None:
        """Record that a held entry is ours, so that it may be dropped, and that it is used now."""
        with suppress(OSError):
            (self._folder / "entries").mkdir(exist_ok=True)
            (self._folder / "entries" / _mark(name)).touch()

    def make_room(self, added: str, most: float) -> None:
        """Drop entries that no process holds, oldest first, until `most` bytes are left."""
        with suppress(OSError):
            self._unmeasured += _size(self._root / added)
            if self._unmeasured < _SLACK * most:
                return
            with self._locked():
                marks = sorted(self._folder.glob(f"entries/*{_MARK}"), key=os.path.getmtime)
                sizes = {mark: sum(map(_size, self._parts(mark))) for mark in marks}
                total, held = sum(sizes.values()), self._held()
                for mark, size in sizes.items():
                    name = PurePosixPath(unquote(mark.stem))
                    if (total > most or not size) and held.isdisjoint([name, *name.parents]):
                        with suppress(OSError):  # on Windows, while another program has it open
                            self._drop(mark)
                            total -= size
            self._unmeasured = 0

    def _drop(self, mark: Path) -> None:
        entry, partial, lock = self._parts(mark)
        remove(partial)
        if entry.exists():
            entry.rename(partial)  # so that a kill leaves no half of it
        for path in (partial, lock, mark):
            remove(path)

    def _held(self) -> set[PurePosixPath]:
        """Return what the living processes hold, and clear away the marks of the others."""
        held: set[PurePosixPath] = set()
        for process in self._folder.glob("processes/" + "[0-9a-f]" * 32):
            try:
                with _lock_of(process, blocking=False):
                    pass
                remove(process)
            except (TimeoutError, PermissionError):  # the latter for another user's
                held.update(PurePosixPath(unquote(mark.stem)) for mark in process.iterdir())
        return held

    def _locked(self) -> "BaseFileLock":
        self._folder.mkdir(parents=True, exist_ok=True)
        return _lock_of(self._folder)

    def _parts(self, mark: Path) -> list[Path]:
        """Return an entry, what a killed builder leaves of it, and the builder's lock."""
        return [self._root / (unquote(mark.stem) + suffix) for suffix in ("", PARTIAL, LOCK)]


usage_of = cache(Usage)


def _lock_of(folder: Path, **settings: Any) -> "BaseFileLock":
    from filelock import FileLock

    return FileLock(folder / LOCK, **settings)


def _mark(name: str) -> str:
    return quote(name, safe="") + _MARK


def _size(path: Path) -> int:
    size = 0
    with suppress(FileNotFoundError):  # its builder may be renaming it
        is_folder = path.is_dir() and not path.is_symlink()
        size = sum(map(_size, path.iterdir())) if is_folder else path.lstat().st_size
    return size
