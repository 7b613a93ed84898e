"""Import, GC and malloc settings for snugfit's own processes. The API leaves a user's alone."""

import atexit
import ctypes
import gc
import sys

from snugfit.core.imports import shorten_imports

_MANY_MODULES = 20

_modules = 0  # at the last collection


def tune_process() -> None:
    shorten_imports()
    # Importing torch and transformers makes a million lasting objects, and collecting among them
    # costs about a second at the start and again at the exit.
    gc.set_threshold(100_000)
    gc.callbacks.append(_skip_new_modules)
    atexit.register(_skip_last_collection)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc would hand each step's activations back to the system, and fault them in again.
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)


def _skip_new_modules(_phase: str, _details: dict[str, int]) -> None:
    """Move what imports have made to the oldest generation, before a collection looks at it."""
    global _modules
    if len(sys.modules) > _modules + _MANY_MODULES:
        gc.freeze()
        gc.unfreeze()
    _modules = len(sys.modules)


def _skip_last_collection() -> None:
    while _skip_new_modules in gc.callbacks:  # which would undo the freezing
        gc.callbacks.remove(_skip_new_modules)
    if "triton" not in sys.modules:  # which would list its frozen objects as leaks
        gc.freeze()
