"""Writing the graphs of a model that writes text, and comparing them with the model."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from snugfit.core.errors import UserError, listed
from snugfit.core.examples import Indices, Ragged
from snugfit.core.packed import Packed, PackedPair, join_pair, pack
from snugfit.data.tokens.bare_target_tokenizer import BareTargetTokenizer
from snugfit.models.generation.settings import unsupported
from snugfit.models.onnx.t5_graphs import write_graphs
from snugfit.models.onnx.t5_runner import ExportedT5

_TARGET_TOKENS = 20, 2, 7  # of the probes' rows in turn, so that the cache grows and rows leave it
_COMPARED_LOGITS = 1000  # at each target token


def t5_entries(name: str, model: Any, hf_tokenizer: Any) -> dict[str, Any]:
    """Return the manifest's entries, or refuse what an export would write in another way."""
    if others := unsupported(model.generation):
        raise UserError(
            f"An export cannot follow the generation config of {name}, because of "
            f"{listed(others)}. Change its generation_config.json, or use the model itself."
        )
    attributes = BareTargetTokenizer.attributes_of(hf_tokenizer)
    bare = BareTargetTokenizer(hf_tokenizer.backend_tokenizer, **attributes)
    texts = ["Well , it isn't 3.5 m ! Is it ?"]
    ids = hf_tokenizer(text_target=texts)["input_ids"]
    rows = [*ids, hf_tokenizer.all_special_ids]
    decoded = [each.batch_decode(rows, skip_special_tokens=True) for each in (bare, hf_tokenizer)]
    if decoded[0] != decoded[1] or bare(texts, verbose=False)["input_ids"] != ids:
        raise UserError(
            f"The tokenizer of {name} does more than its tokenizer.json says, which an export "
            "cannot. Predict with the model itself."
        )
    return {"generation": model.generation, "tokenizer": attributes}


def t5_writer(model: Any, sources: list[Packed]) -> tuple[Any, Callable[[Path, Path | None], Any]]:
    """Return the model's logits on these batches, and a function that writes the graphs.

    That function takes a folder and, for int8, the float32 export's. It returns the graphs' logits.
    """
    probes = [_probe(model.hf_model, batch) for batch in sources]

    def write(folder: Path, exact: Path | None) -> Any:
        write_graphs(folder, model.hf_model, int8=exact is not None)
        export = ExportedT5(folder, model.generation)
        return _centred([export.forced_scores(a, b, normalise=False) for a, b, _ in probes])

    return _centred([logits for *_, logits in probes]), write


def _centred(parts: list[Any]) -> Any:
    """Join logits, and take away each position's mean, whose size would hide an error's."""
    return np.concatenate([logits - logits.mean(1, keepdims=True) for logits in parts])


@torch.no_grad()
def _probe(hf_model: Any, source: Packed) -> tuple[PackedPair, Indices, Any]:
    """Add random targets, and name tokens at each. Give the stock model's logits for those."""
    rng, size = np.random.default_rng(0), len(hf_model.lm_head.weight)
    lengths = np.resize(_TARGET_TOKENS, len(source.lengths))
    targets = Ragged.from_arrays([rng.integers(size, size=n) for n in lengths], np.int64)
    named = rng.integers(size, size=(len(targets.values), _COMPARED_LOGITS))
    rows = zip(Ragged(source.tokens, source.offsets).rows(), targets.rows(), strict=True)
    calls = ([torch.from_numpy(ids)[None] for ids in row] for row in rows)
    logits = torch.cat([hf_model(a, decoder_input_ids=b).logits[0] for a, b in calls])
    return join_pair(source, pack(targets)), named, np.take_along_axis(logits.numpy(), named, 1)
