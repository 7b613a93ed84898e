"""Opening a store's shards. Those of a remote store pass through a cache of bounded size."""

from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from snugfit.core.cache import cache_folder
from snugfit.core.cache_usage import bound
from snugfit.core.errors import UserError
from snugfit.core.examples import Examples
from snugfit.core.files import atomic_write, fingerprint, locked
from snugfit.core.places import StoragePath, download, is_remote
from snugfit.data.tokens.arrow import map_shard

_OPEN_SHARDS = 4096  # a mapping holds no file descriptor, but a process may have only so many
_OURS = "[0-9a-f]" * 32 + ".arrow*"


def shard_opener(
    folder: StoragePath, shard_path: Callable[[int], Path]
) -> Callable[[int], Examples]:
    """Return a function from a shard's index to its rows, which stay mapped between calls."""
    if not is_remote(folder):
        return lru_cache(_OPEN_SHARDS)(lambda index: map_shard(shard_path(index)))
    mapped: dict[int, tuple[Path, Examples]] = {}

    def open_shard(index: int) -> Examples:
        while index not in mapped:
            path = shard_path(index)
            # A file that has left the cache takes up its space for as long as it is mapped.
            for gone in [other for other, (file, _) in mapped.items() if not file.exists()]:
                del mapped[gone]
            with suppress(FileNotFoundError):  # another process has just pushed it out
                mapped[index] = path, map_shard(path)
        return mapped[index][1]

    return open_shard


def local_shard(shard: StoragePath, size: int) -> Path:
    """Return a shard's local path, fetching it if remote. Its name must follow from its content."""
    if not is_remote(shard):
        return shard
    path = cache_folder() / "shards" / f"{fingerprint(str(shard), size)}.arrow"
    with locked(path.parent, wait=True):  # so that a machine's workers fetch it once
        if not path.is_file() or path.stat().st_size != size:
            _make_room(path.parent, bound("SNUGFIT_SHARD_CACHE_GB") - size)
            with atomic_write(path) as aside:
                download(shard, aside)
                if aside.stat().st_size != size:
                    raise UserError(f"{shard} is damaged. Copy the store there again.")
        path.touch()
    return path


def _make_room(folder: Path, most: float) -> None:
    files = sorted((p.stat().st_mtime, p.stat().st_size, p) for p in folder.glob(_OURS))
    used = sum(size for _, size, _ in files)
    for _, size, path in files:
        if used <= most:
            return
        with suppress(PermissionError):  # on Windows, while it is mapped
            path.unlink()
            used -= size
