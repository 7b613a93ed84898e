"""Writing an export's files, and checking its ONNX graph against the model."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.examples import Ragged
from snugfit.core.files import writing
from snugfit.core.packed import Packed, pack
from snugfit.core.places import scratch
from snugfit.data.tokens.bare_tokenizer import BareTokenizer
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.inference.export_t5 import t5_entries, t5_writer
from snugfit.jobs.inference.model_info import ModelInfo
from snugfit.jobs.inference.trust_file import Trust
from snugfit.models.backbones import stock
from snugfit.models.heads.embedder import Embedder
from snugfit.models.hub import GRAPH
from snugfit.models.loading import load_config, load_for_task, load_tokenizer
from snugfit.models.onnx.runner import Graph
from snugfit.models.onnx.writer import write_graph, write_int8
from snugfit.tasks.registry import TASKS

_TOLERANCE = 1e-3  # of the largest logit; float32 alone stays a hundred times below it


def write_files(folder: Path, trained: ModelInfo, int8: bool) -> dict[str, Any]:
    """Write and verify the graph, config and tokenizer. Return their entries for the manifest."""
    name, task, config = trained.folder.name, str(trained.task), load_config(trained.folder)
    hf_tokenizer = load_tokenizer(trained.folder, config, trained.is_per_word)
    tokenizer = trained.tokenizer(hf_tokenizer, config)
    if not hf_tokenizer.is_fast:
        raise UserError(f"{name} has no tokenizer.json, which an export needs. Use another model.")
    head, trust = TASKS[task].head, Trust.read(trained.folder) if task == "classify" else None
    layer = trust.topic.layer if trust and trust.topic else None
    model = load_for_task(trained.folder, config, head)
    if TASKS[task].generates:
        entries = t5_entries(name, model, hf_tokenizer)
        logits, write = t5_writer(model, _probes(tokenizer, uneven=True))
    else:
        pad = config.pad_token_id if stock.ignores_padding(model.hf_model) else None
        entries = {"pad": pad, "tokenizer": BareTokenizer.attributes_of(hf_tokenizer)}
        batches = _probes(tokenizer, uneven=pad is not None)
        logits = np.concatenate([_logits(model, batch) for batch in batches])

        def write(folder: Path, exact: Path | None, /) -> Any:
            if exact is None:
                write_graph(folder / GRAPH, model, tokenizer.has_segments, head, layer)
            else:
                write_int8(exact / GRAPH, folder / GRAPH)
            return np.concatenate(list(map(Graph(folder / GRAPH, pad), batches)))

    log.info(f"Exporting {name}")
    largest = float(np.abs(logits).max())
    with scratch("float32") as apart, writing(folder):
        folder.mkdir()
        (exact := apart if int8 else folder).mkdir(exist_ok=True)
        if not (gap := np.abs(write(exact, None) - logits).max()) <= _TOLERANCE * max(largest, 1):
            raise UserError(
                f"The export of {name} gives other logits than the model, by up to {gap:.2g}, so "
                "nothing was written. Predict with the model itself."
            )
        if int8:
            gap = (errors := np.abs(write(folder, exact) - logits)).max()
            relative = float(np.linalg.norm(errors) / (np.linalg.norm(logits) + 1e-9))
            entries["relative_difference"] = relative
        hf_tokenizer.model_max_length = tokenizer.max_length
        hf_tokenizer.save_pretrained(folder)
        config.save_pretrained(folder)
        if trust:
            trust.write(folder)
    size = sum(entry.stat().st_size for entry in folder.iterdir())
    result = {"task": task, "int8": int8, "megabytes": round(size / 1e6, 1)}
    result |= {"difference": float(gap), "largest_logit": largest}
    return entries | {"result": result}


def _probes(tokenizer: Tokenizer, uneven: bool) -> list[Packed]:
    """Make test batches of other sizes and lengths than the traced one, up to the limit."""
    rng, longest = np.random.default_rng(0), min(tokenizer.max_length, 512)
    (before, after), hf_tokenizer = tokenizer.frame, tokenizer.hf_tokenizer
    ordinary = np.setdiff1d(np.arange(len(hf_tokenizer)), hf_tokenizer.all_special_ids)
    batches = []
    for lengths in [3], [40, 33, 17, 17, 6], [longest, longest // 2, 5]:
        sizes = np.minimum(lengths if uneven else lengths[:1] * len(lengths), longest)
        inner = np.maximum(sizes - len(before) - len(after), 1)
        rows = [[*before, *rng.choice(ordinary, size), *after] for size in inner]
        halves = [[place > len(row) // 2 for place in range(len(row))] for row in rows]
        is_pair = tokenizer.has_segments and tokenizer.encode([("a", "a")])["segments"].values.any()
        segments = Ragged.from_rows(halves, np.int64) if is_pair else None
        batches.append(pack(Ragged.from_rows(rows, np.int64), segments))
    return batches


@torch.no_grad()
def _logits(model: Any, batch: Packed) -> Any:
    """Compute the Hugging Face model's logits or vectors, one row at a time."""
    named = {"input_ids": batch.tokens, "token_type_ids": batch.segments}
    rows = {k: torch.from_numpy(v).split(batch.lengths) for k, v in named.items() if v is not None}
    calls = ({k: v[row][None] for k, v in rows.items()} for row in range(len(batch.lengths)))
    outputs = [stock.logits_of(model.hf_model(**call)) for call in calls]
    if isinstance(model, Embedder):
        outputs = [model.project(model.pool(x, x.new_ones(x.shape[:2]))) for x in outputs]
    return torch.cat([output.flatten(0, -2) for output in outputs]).numpy()
