"""Out-of-memory handling: detecting the error, freeing caches, and advising the user."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from snugfit.core.errors import UserError

# Only CUDA's own allocator has an error class for it.
_PHRASES = "out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED"


def is_out_of_memory(error: Exception) -> bool:
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(phrase in str(error) for phrase in _PHRASES)


def empty_cache(where: torch.device) -> None:
    """Free the allocator's cache and, on MPS, the graph that it has compiled for each shape."""
    if where.type == "cuda":
        torch.cuda.empty_cache()
    elif where.type == "mps":
        torch.mps.empty_cache()
        getattr(torch.mps, "clear_graph_cache", lambda: None)()


@contextmanager
def needing_memory(where: torch.device, what: str, size: int, advice: str = "") -> Iterator[None]:
    """Turn a failed allocation into a message that `what` needs `size` bytes."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        has = ""
        if where.type == "cuda":
            free, total = torch.cuda.mem_get_info(where)
            free += torch.cuda.memory_reserved(where)
            has = f", and it has {free / 1e9:.1f} GB of {total / 1e9:.1f} GB to give"
        last = "use a smaller model" if where.type == "cpu" else "pass --device cpu"
        raise UserError(
            f"Out of memory on {where}: {what} needs at least {size / 1e9:.1f} GB{has}.\n"
            f"Stop other programs that use it{advice}, or {last}."
        ) from None
