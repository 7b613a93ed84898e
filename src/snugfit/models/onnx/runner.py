"""Running an exported graph with ONNX Runtime, and without torch."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.errors import UserError, first_line
from snugfit.core.examples import Indices
from snugfit.core.packed import Packed
from snugfit.core.pool import cores, omp_threads

BATCH_TOKENS = 2048
INT8_BATCH_TOKENS = 512  # as quick as more, and shared out more evenly between the cores
_CALL_COST = 32  # tokens: one more call takes about as long as this much padding


class Graph:
    """An ONNX session that maps a numpy batch to logits, as `Headed` does. Threads may share it.

    Args:
        pad: The padding token; None if padding would change the outputs.
        threads: How many work on one batch; 0 for all that the process may use.
    """

    def __init__(self, path: Path, pad: int | None, threads: int = 0) -> None:
        self._session = open_session(path, threads)
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._pad = pad

    def batches(self, lengths: Indices, tokens: int) -> list[Indices]:
        """Group rows, longest first, so that few tokens are padding."""
        order, cuts = np.argsort(-lengths, kind="stable"), []
        allowed = 0 if self._pad is None else _CALL_COST
        width = size = padding = 0
        for place, length in enumerate(lengths[order].tolist()):
            size, padding = size + width, padding + width - length
            if not place or size > tokens or padding > allowed:
                cuts.append(place)
                width, size, padding = length, length, 0
        return np.split(order, cuts[1:])

    def __call__(self, batch: Packed) -> NDArray[Any]:
        real = np.arange(max(batch.lengths)) < np.array(batch.lengths)[:, None]
        ids, mask = np.full(real.shape, self._pad or 0, np.int64), real.astype(np.int64)
        segments = np.zeros(real.shape, np.int64)
        ids[real], segments[real] = batch.tokens, 0 if batch.segments is None else batch.segments
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        outputs = self._session.run(None, {name: known[name] for name in self._inputs})
        logits = np.stack(outputs, -1) if outputs[1:] else outputs[0]
        return logits if logits.ndim == 2 else logits[real][batch.reads]


class Int8Graph(Graph):
    """A graph with a scale for each token, run so that a row's logits are the same in any batch.

    Rows are never padded: that may change the last bit of a sum, and so how a value is rounded.
    The graph's many small nodes split badly between threads, so each core takes whole batches.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._stamp = path, _stamp(path)
        super().__init__(path, pad=None)

    def map(self, work: Callable[[Graph, Indices], Any], batches: Sequence[Indices]) -> list[Any]:
        """Return `work(graph, rows)` for each batch, side by side if most cores get one."""
        if len(batches) == 1 or not 1 < self._cores < 2 * len(batches):
            return [work(self, rows) for rows in batches]
        with ThreadPoolExecutor(self._cores) as pool:
            return list(pool.map(partial(work, self._on_one_thread), batches))

    @cached_property
    def _cores(self) -> int:
        return omp_threads() or cores()

    @cached_property
    def _on_one_thread(self) -> Graph:
        """A second session, opened at first need, unless the file has been replaced by then."""
        return Graph(self._path, None, threads=1) if _stamp(self._path) == self._stamp else self


def open_session(path: Path, threads: int = 0) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 3, threads or _threads()
    try:
        return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise UserError(f"Cannot load {path}: {first_line(error)}.\nExport it again.") from error


def _stamp(path: Path) -> tuple[int, int] | None:
    return ((stat := path.stat()).st_ino, stat.st_mtime_ns) if path.exists() else None


def _threads() -> int:
    """Return torch's thread count if the process has a limit, or 0 to leave it to the runtime."""
    if (stated := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(stated)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return allowed if allowed < (os.cpu_count() or 0) else 0
