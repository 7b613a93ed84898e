"""What a model's config.json says, read without loading the model."""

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


def has_sequence_head(config: dict[str, Any]) -> bool:
    names = config.get("architectures") or ()
    return any(name.endswith("ForSequenceClassification") for name in names)


def fills_masks(config: dict[str, Any]) -> bool:
    names = config.get("architectures") or ()
    # ELECTRA's pre-training model tells replaced tokens apart, and predicts none.
    endings = ("ForMaskedLM", "BertForPreTraining", "AlbertForPreTraining")
    return any(name.endswith(endings) for name in names)


def trained_labels(config: dict[str, Any]) -> tuple[str, ...] | None:
    """The labels of a fine-tuned classifier that picks one class; None for any other model."""
    names = config.get("id2label") or {str(n): f"LABEL_{n}" for n in range(2)}
    single = config.get("problem_type") in (None, "single_label_classification") and len(names) > 1
    if not has_sequence_head(config) or not single:
        return None
    return tuple(str(names[index]) for index in sorted(names, key=int))


def position_limit(config: Any) -> int | None:
    """The longest sequence that the model can take; None if it has no such limit."""
    positions = getattr(config, "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        return None
    if config.model_type in _POSITIONS_AFTER_PADDING:
        return positions - config.pad_token_id - 1
    return positions


def set_dropout(config: Any, every_kind: float | None, attention: float | None) -> None:
    """Each architecture has its own names for its rates. One that is None follows another."""
    for name, value in config.to_dict().items():
        if _DROPOUT.search(name) and type(value) in (int, float):
            rate = attention if attention is not None and _ATTENTION.search(name) else every_kind
            if rate is not None:
                setattr(config, name, float(rate))
