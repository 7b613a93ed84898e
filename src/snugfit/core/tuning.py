"""GC and malloc settings for snugfit's own processes. The Python API leaves a user's alone."""

import atexit
import ctypes
import gc
import sys


def tune_process() -> None:
    # Importing torch and transformers makes a million lasting objects, and collecting among them
    # costs about a second at the start and again at the exit.
    gc.set_threshold(100_000)
    atexit.register(_skip_last_collection)
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc would hand each step's activations back to the system, and fault them in again.
        trim_threshold, mmap_threshold = -1, -3
        libc.mallopt(trim_threshold, 1 << 30)
        libc.mallopt(mmap_threshold, 32 << 20)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # which would list its frozen objects as leaks
        gc.freeze()
