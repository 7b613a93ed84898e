"""Loading and running an ONNX export. Nothing here imports torch or transformers."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from snugfit.core.errors import UserError
from snugfit.core.examples import Examples, Ragged, offsets_of
from snugfit.core.extras import require
from snugfit.core.files import read_manifest
from snugfit.core.places import StoragePath
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.jobs.options import LoadOptions
from snugfit.models.hub import EXPORT_MANIFEST, GRAPH
from snugfit.models.onnx.runner import BATCH_TOKENS, INT8_BATCH_TOKENS, Graph, Int8Graph
from snugfit.models.onnx.t5_runner import ExportedT5
from snugfit.tasks.task import Supervised

FORMAT = 1


def read_export(path: StoragePath) -> dict[str, Any] | None:
    return read_manifest(path / EXPORT_MANIFEST, FORMAT)


def load_export(
    path: Path,
    task: Supervised,
    tokenizer: Tokenizer,
    options: LoadOptions,
    export: dict[str, Any],
    has_states: bool = False,
) -> ModelRunner:
    require("Running an export", "onnx", "onnxruntime")
    if options.device not in ("auto", "cpu") or options.precision != "auto":
        raise UserError(
            "snugfit runs an export on the CPU, in the precision that it was written in. Leave "
            "--device and --precision out, or use the model that it was made from."
        )
    graph: Any
    if "generation" in export:
        graph, tokens = ExportedT5(path, export["generation"]), BATCH_TOKENS
    elif export.get("token_scales"):
        tokens = options.micro_batch_tokens or INT8_BATCH_TOKENS
        graph = Int8Graph(path / GRAPH, tokens, has_states)
    else:  # An int8 export from before token scales keeps its batches, and so its results.
        graph, tokens = Graph(path / GRAPH, export["pad"], has_states=has_states), BATCH_TOKENS
    tokens = options.micro_batch_tokens or tokens
    where = f"cpu in {'int8' if export['int8'] else 'fp32'}, with ONNX Runtime"
    return ModelRunner(task, tokenizer, partial(outputs_of, graph, tokens=tokens), where)


def outputs_of(graph: Any, task: Supervised, examples: Examples, tokens: int) -> Ragged:
    lengths = examples["tokens"].lengths
    batches = task.micro_batches(graph, examples, tokens) or graph.batches(lengths, tokens)
    parts = [task.outputs(graph, task.collate(examples.take(rows))) for rows in batches]
    order = np.concatenate(batches)
    outputs = Ragged(np.concatenate(parts), offsets_of(task.sizes(examples)[order]))
    return outputs.take(np.argsort(order))
