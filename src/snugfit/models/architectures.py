"""The configs of new models, by architecture and size."""

from typing import Any

# The tokenizer that each takes when neither a store nor an option brings one.
TOKENIZERS = {
    "bert": "google-bert/bert-base-uncased",
    "roberta": "FacebookAI/roberta-base",
    "modernbert": "answerdotai/ModernBERT-base",
    "t5": "google-t5/t5-small",
}
# Layers and width, with heads 64 wide. BERT's are those of Turc et al. 2019.
_SIZES = {
    "tiny": (2, 128),
    "mini": (4, 256),
    "small": (4, 512),
    "base": (12, 768),
    "large": (24, 1024),
}
_OWN_DEPTHS = {("t5", "small"): 6, ("modernbert", "base"): 22, ("modernbert", "large"): 28}


def describe(arch: str, size: str, tokenizer: Any, separator: int, length: int) -> dict[str, Any]:
    """Return `AutoConfig.for_model`'s arguments for a model that takes `length` tokens or more."""
    layers, width = _SIZES[size]
    layers, heads = _OWN_DEPTHS.get((arch, size), layers), width // 64
    pad, start = tokenizer.pad_token_id, tokenizer.cls_token_id
    common = {"model_type": arch, "vocab_size": len(tokenizer), "pad_token_id": pad}
    if arch == "t5":
        shape = {"num_layers": layers, "d_model": width, "num_heads": heads, "d_ff": 4 * width}
        return common | shape | {"eos_token_id": separator, "decoder_start_token_id": pad}

    common |= {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    ends = {"bos_token_id": start, "eos_token_id": separator}
    if arch == "modernbert":
        modernbert = {
            "intermediate_size": 2624 if size == "large" else 3 * width // 2,
            "max_position_embeddings": max(length, 8192),
            "cls_token_id": start,
            "sep_token_id": separator,
            "classifier_pooling": "mean",
        }
        return common | ends | modernbert
    common |= {"intermediate_size": 4 * width, "max_position_embeddings": max(length, 512)}
    if arch == "bert":
        return common
    roberta = {
        "max_position_embeddings": max(length, 512) + pad + 1,
        "type_vocab_size": 1 + ("token_type_ids" in tokenizer.model_input_names),
        "layer_norm_eps": 1e-5,
    }
    return common | ends | roberta
