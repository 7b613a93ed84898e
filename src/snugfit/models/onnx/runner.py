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
STATES = "topic_states"  # a value inside a classifier's graph: [rows, length, width]
_CALL_COST = 32  # tokens: one more call takes about as long as this much padding


class Graph:
    """An ONNX session that maps a numpy batch to logits, as `Headed` does. Threads may share it.

    Args:
        pad: The padding token; None if padding would change the outputs.
        threads: How many work on one batch; 0 for all that the process may use.
        has_states: Whether to open it for `with_states` as well.
    """

    def __init__(
        self, path: Path, pad: int | None, threads: int = 0, has_states: bool = False
    ) -> None:
        self._session = open_session(path, threads, STATES if has_states else None)
        self._outputs = [x.name for x in self._session.get_outputs() if x.name != STATES]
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

    def with_states(self, batch: Packed, _layer: int) -> NDArray[Any]:
        """As `Classifier.with_states`, for the layer that the graph was written with."""
        return self(batch, with_states=True)

    def __call__(self, batch: Packed, with_states: bool = False) -> NDArray[Any]:
        real = np.arange(max(batch.lengths)) < np.array(batch.lengths)[:, None]
        ids, mask = np.full(real.shape, self._pad or 0, np.int64), real.astype(np.int64)
        segments = np.zeros(real.shape, np.int64)
        ids[real], segments[real] = batch.tokens, 0 if batch.segments is None else batch.segments
        logits = self.run(ids, mask, segments, with_states)
        return logits if logits.ndim == 2 else logits[real][batch.reads]

    def run(
        self, ids: Indices, mask: Indices, segments: Indices, with_states: bool
    ) -> NDArray[Any]:
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": segments}
        names = self._outputs + [STATES] * with_states
        outputs = self._session.run(names, {name: known[name] for name in self._inputs})
        if with_states:
            means = outputs[1].mean(1, where=mask[..., None] > 0)
            return np.concatenate([outputs[0], means], 1)
        return np.stack(outputs, -1) if outputs[1:] else outputs[0]


class Int8Graph(Graph):
    """A graph with a scale for each token, run so that a row's logits are the same in any batch.

    Rows are never padded: that may change the last bit of a sum, and so how a value is rounded.
    The graph's many small nodes split badly between threads, so each core takes whole runs.

    Args:
        tokens: The most in one run of the graph.
    """

    def __init__(self, path: Path, tokens: int, has_states: bool = False) -> None:
        self._path, self._stamp, self._tokens = path, _stamp(path), tokens
        self._has_states = has_states
        super().__init__(path, pad=None, has_states=has_states)

    def batches(self, lengths: Indices, tokens: int) -> list[Indices]:
        """Take all rows at once, since packing for each run would add a tenth to a short one."""
        return [np.argsort(-lengths, kind="stable")]

    def __call__(self, batch: Packed, with_states: bool = False) -> NDArray[Any]:
        """Run the rows of each length together, side by side if most cores get some."""
        runs = super().batches(np.array(batch.lengths), self._tokens)
        places = [batch.offsets[rows, None] + np.arange(batch.lengths[rows[0]]) for rows in runs]
        segments = np.zeros_like(batch.tokens) if batch.segments is None else batch.segments

        def run(graph: Graph, at: Indices) -> NDArray[Any]:
            return graph.run(batch.tokens[at], np.ones_like(at), segments[at], with_states)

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
        is_same = _stamp(self._path) == self._stamp
        return Graph(self._path, None, 1, self._has_states) if is_same else self


def open_session(path: Path, threads: int = 0, also: str | None = None) -> Any:
    """Open a graph. `also` names a value inside it, which becomes one more output."""
    # Importing it starts the uploader, which `disable_telemetry_events` is too late to prevent.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level, settings.intra_op_num_threads = 3, threads or _threads()
    try:
        if also is None:
            return onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        model = path.read_bytes() + _output_named(also)
        folder = "session.model_external_initializers_file_folder_path"
        settings.add_session_config_entry(folder, str(path.parent))
        return onnxruntime.InferenceSession(model, settings, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        raise UserError(f"Cannot load {path}: {first_line(error)}.\nExport it again.") from error


def _output_named(name: str) -> bytes:
    """Encode a model that has only this output. Protobuf merges messages that are concatenated.

    So the file keeps the stock model's outputs, and running it needs no package that edits graphs.
    """
    message = name.encode()
    for field in 1, 12, 7:  # ValueInfoProto.name, GraphProto.output, ModelProto.graph
        message = bytes([field << 3 | 2, len(message)]) + message
    return message


def _stamp(path: Path) -> tuple[int, int] | None:
    return ((stat := path.stat()).st_ino, stat.st_mtime_ns) if path.exists() else None


def _threads() -> int:
    """Return torch's thread count if the process has a limit, or 0 to leave it to the runtime."""
    if (stated := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(stated)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return allowed if allowed < (os.cpu_count() or 0) else 0
