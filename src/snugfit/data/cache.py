"""The cache of work derived from users' data. Any part of it may be deleted between runs."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from platformdirs import user_cache_path

from snugfit.core.files import published, writing

T = TypeVar("T")


def cache_folder() -> Path:
    return Path(os.environ.get("SNUGFIT_CACHE") or user_cache_path("snugfit")).expanduser()


def cached(name: str, load: Callable[[Path], T | None], build: Callable[[Path], None]) -> T:
    """Load an entry, building it first if `load` finds it missing or damaged.

    Of several processes that want one entry, one builds it and the others wait. The lock is the
    operating system's, so it goes with a killed builder.
    """
    path = cache_folder() / name
    if (entry := load(path)) is not None:
        return entry
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if (entry := load(path)) is None:
                with published(path) as aside:
                    build(aside)
                entry = load(path)
    assert entry is not None
    return entry
