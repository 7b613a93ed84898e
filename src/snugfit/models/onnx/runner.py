"""Running an exported graph with ONNX Runtime, and without torch."""

import os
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
        logits = self.run(ids, mask, segments)
        return logits if logits.ndim == 2 else logits[real][batch.reads]

    def run(self, ids: Indices, mask: Indices, segments: Indices) -> NDArray[Any]:
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        outputs = self._session.run(None, {name: known[name] for name in self._inputs})
        return np.stack(outputs, -1) if outputs[1:] else outputs[0]


class Int8Graph(Graph):
    """A graph with a scale for each token, run so that a row's logits are the same in any batch.

    Rows are never padded: that may change the last bit of a sum, and so how a value is rounded.
    The graph's many small nodes split badly between threads, so each core takes whole runs.

    Args:
        tokens: The most in one run of the graph.
    """

    def __init__(self, path: Path, tokens: int) -> None:
        self._path, self._stamp, self._tokens = path, _stamp(path), tokens
        super().__init__(path, pad=None)

    def batches(self, lengths: Indices, tokens: int) -> list[Indices]:
        """Take all rows at once, since packing for each run would add a tenth to a short one."""
        return [np.argsort(-lengths, kind="stable")]

    def __call__(self, batch: Packed) -> NDArray[Any]:
        """Run the rows of each length together, side by side if most cores get some."""
        runs = super().batches(np.array(batch.lengths), self._tokens)
        places = [batch.offsets[rows, None] + np.arange(batch.lengths[rows[0]]) for rows in runs]
        segments = np.zeros_like(batch.tokens) if batch.segments is None else batch.segments

        def run(graph: Graph, at: Indices) -> NDArray[Any]:
            return graph.run(batch.tokens[at], np.ones_like(at), segments[at])

        if len(runs) == 1 or not 1 < self._cores < 2 * len(runs):
            parts = [run(self, at) for at in places]
        else:
            with ThreadPoolExecutor(self._cores) as pool:
                parts = list(pool.map(partial(run, self._on_one_thread), places))
        if parts[0].ndim == 2:
            return np.concatenate(parts)[np.argsort(np.concatenate(runs))]
        order = np.argsort(np.concatenate(places, None))
        return np.concatenate([x.reshape(-1, x.shape[2]) for x in parts])[order[batch.reads]]

    @cached_property
    def _cores(self) -> int:
        return omp_threads() or cores()

    @cached_property
    def _on_one_thread(self) -> Graph:
        """A second session, opened at first need, unless the file has been replaced by then."""
        return Graph(self._path, None, threads=1) if _stamp(self._path) == self._stamp else self


def open_session(path: Path, threads: int = 0) -> Any:
    # Importing it starts the uploader, which `disable_telemetry_events` is too late to prevent.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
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
