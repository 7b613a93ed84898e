"""Facts from a model's config.json, read without loading the model."""

import re
from typing import Any

_DROPOUT = re.compile(r"dropout|pdrop|dropatt")
_ATTENTION = re.compile(r"attention|attn|dropatt")
# These count positions from just after the padding token's id.
_POSITIONS_AFTER_PADDING = {
    "camembert",
    "data2vec-text",
    "esm",
    "ibert",
    "longformer",
    "luke",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
}


def trained_task(config: dict[str, Any]) -> str | None:
    """Return the task that a model has a head for; None for no head, or a pre-training one."""
    names = " ".join(config.get("architectures") or ())
    if "ForSequenceClassification" in names:
        if config.get("problem_type") == "multi_label_classification":
            return "multilabel"
        return "regress" if len(trained_labels(config)) == 1 else "classify"
    if "ForTokenClassification" in names:
        return "tag"
    if "ForQuestionAnswering" in names:
        return "qa"
    writes = re.search("ForConditionalGeneration|LMHead|MTModel|EncoderDecoderModel", names)
    return "seq2seq" if writes and config.get("is_encoder_decoder") else None


def fills_masks(config: dict[str, Any]) -> bool:
    names = config.get("architectures") or ()
    # ELECTRA's pre-training model tells replaced tokens apart, and predicts none.
    endings = ("ForMaskedLM", "BertForPreTraining", "AlbertForPreTraining")
    return any(name.endswith(endings) for name in names)


def trained_labels(config: dict[str, Any]) -> tuple[str, ...]:
    count = config.get("num_labels") or config.get("_num_labels") or 2
    names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(count)}
    return tuple(str(names[index]) for index in sorted(names, key=int))


def depth_and_width(config: dict[str, Any]) -> tuple[int, int]:
    """Return an encoder's number of layers and their width, whatever its family calls them."""
    depths = ("num_hidden_layers", "n_layers", "num_layers", "encoder_layers", "n_layer")
    widths = ("hidden_size", "dim", "d_model", "emb_dim", "n_embd")
    depth, width = (next(filter(None, map(config.get, names)), 0) for names in (depths, widths))
    return depth or 12, width or 768


def position_limit(config: Any) -> int | None:
    """Return the longest sequence that the model can take, or None if it has no limit."""
    positions = getattr(config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        return None
    if config.model_type in _POSITIONS_AFTER_PADDING:
        return positions - config.pad_token_id - 1
    return positions


def set_dropout(config: Any, every_kind: float | None, attention: float | None) -> None:
    """Set a config's dropout rates, whatever their names. A None there follows another rate."""
    for name, value in config.to_dict().items():
        if _DROPOUT.search(name) and type(value) in (int, float):
            rate = attention if attention is not None and _ATTENTION.search(name) else every_kind
            if rate is not None:
                setattr(config, name, float(rate))


def fits_fp16(config: Any) -> bool:
    """Return False for the T5 family, trained in bf16, whose activations exceed fp16's 65,504."""
    return "t5" not in config.model_type
