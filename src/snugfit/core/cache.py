"""The cache of work derived from users' data. Any part of it may be deleted between runs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from snugfit.core.cache_usage import bound, usage_of
from snugfit.core.files import atomic_write, fingerprint, writing
from snugfit.core.places import StoragePath, download_files, is_remote, listing, version

T = TypeVar("T")


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("SNUGFIT_CACHE") or user_cache_path("snugfit")).expanduser()


def hold(path: StoragePath) -> None:
    """Keep the entries at and under `path`, if it is in the cache, while this process lives."""
    root = cache_folder().resolve()
    if not is_remote(path) and root in (entry := path.resolve()).parents:
        usage_of(root).hold(entry.relative_to(root).as_posix())


@contextmanager
def filling(name: str) -> Iterator[None]:
    """Hold an entry that the block writes, and then bring the cache back within its bound."""
    usage, most = usage_of(cache_folder().resolve()), bound("SNUGFIT_CACHE_GB")
    usage.hold(name)
    usage.claim(name)
    yield
    usage.make_room(name, most)


def cached(name: str, load: Callable[[Path], T | None], build: Callable[[Path], None]) -> T:
    """Load an entry, building it first if `load` finds it missing or damaged.

    Of several processes that want one entry, one builds it and the others wait. The lock is the
    operating system's, so it goes with a killed builder.
    """
    from filelock import FileLock

    path, usage = cache_folder() / name, usage_of(cache_folder().resolve())
    usage.hold(name)
    if (entry := load(path)) is not None:
        usage.claim(name)
        return entry
    with filling(name), writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if (entry := load(path)) is None:
                with atomic_write(path) as temporary:
                    build(temporary)
                entry = load(path)
    assert entry is not None
    return entry


def local_copy(folder: StoragePath, wanted: Callable[[list[str]], list[str]] = sorted) -> Path:
    """Return a local folder as it is, or a cached copy of a remote one's `wanted` files."""
    if not is_remote(folder):
        return folder
    files = listing(folder, nested="[1-9]_*")  # a sentence-transformers model's modules
    names = wanted(list(files))
    return cached(
        f"copies/{fingerprint(str(folder), {name: version(files[name]) for name in names})}",
        lambda path: path if all(p.exists() for p in (path, *map(path.joinpath, names))) else None,
        lambda path: download_files(folder, names, path),
    )
