"""Running an exported graph with ONNX Runtime, and without torch."""

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from snugfit.core.errors import UserError, first_line
from snugfit.core.examples import Indices
from snugfit.core.packed import Packed

BATCH_TOKENS = 2048
_CALL_COST = 32  # tokens: one more call takes about as long as this much padding


class Graph:
    """An ONNX session that maps a numpy batch to logits, as `Headed` does. Threads may share it.

    Args:
        pad: The padding token; None if padding would change the outputs.
    """

    def __init__(self, path: Path, pad: int | None) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        settings = onnxruntime.SessionOptions()
        settings.log_severity_level, settings.intra_op_num_threads = 3, _threads()
        try:
            self._session = onnxruntime.InferenceSession(path, settings, ["CPUExecutionProvider"])
        except Exception as error:  # its errors share no base class
            message = f"Cannot load {path}: {first_line(error)}.\nExport it again."
            raise UserError(message) from error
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


def _threads() -> int:
    """Return torch's thread count if the process has a limit, or 0 to leave it to the runtime."""
    if (stated := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(stated)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return allowed if allowed < (os.cpu_count() or 0) else 0
