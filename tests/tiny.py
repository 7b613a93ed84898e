"""Tiny random models, and a made-up task that they can learn in seconds."""

import csv
import random

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from snugfit.core.examples import Examples, Ragged
from snugfit.models.ops import attention_kernels, primitives, sparse_relu
from snugfit.models.ops.native import gate

TOPICS = {
    "fruit": ["apple", "pear", "plum", "fig"],
    "metal": ["iron", "zinc", "tin", "lead"],
    "river": ["nile", "rhine", "volga", "indus"],
}
FILLER = ["the", "a", "of", "some", "old", "new", "very", "near", "with", "and"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER]
WORDS += [word for words in TOPICS.values() for word in words] + [f"rare{n}" for n in range(13)]

_SHAPE = {
    "hidden_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "intermediate_size": 40,
    "max_position_embeddings": 200,
}
_SPECIAL = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
# Distances up to 4 have a bucket each, and those from 100 on share the last.
_DEBERTA = _SHAPE | {
    "model_type": "deberta-v2",
    "relative_attention": True,
    "position_buckets": 8,
    "max_relative_positions": 100,
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
}
PACKED = {
    "bert": _SHAPE,
    "roberta": _SHAPE,
    "xlm-roberta": _SHAPE,
    "camembert": _SHAPE,
    "mpnet": _SHAPE,
    "electra": _SHAPE | {"embedding_size": 16},
    "albert": _SHAPE
    | {"embedding_size": 16, "num_hidden_layers": 4, "num_hidden_groups": 2, "inner_group_num": 2},
    "distilbert": {"dim": 24, "n_layers": 2, "n_heads": 3, "hidden_dim": 40},
    "deberta-v3": _DEBERTA,
    "modernbert": _SHAPE | _SPECIAL | {"cls_token_id": 2, "sep_token_id": 3, "local_attention": 8},
}
STOCK = {
    "deberta-v2": _SHAPE | {"pooler_hidden_size": 24, "type_vocab_size": 2},  # not relative
    "fnet": _SHAPE,  # padding changes its outputs
    "xlnet": {"d_model": 24, "n_layer": 2, "n_head": 3, "d_inner": 40},  # reads the last slot
}
WITH_SEGMENTS = {"bert", "electra", "albert", "deberta-v2", "fnet", "xlnet"}


def config(family, **changes):
    sizes = {"model_type": family, "vocab_size": len(WORDS)} | (PACKED | STOCK)[family]
    return transformers.AutoConfig.for_model(**sizes | changes)


def classifier(family, **changes):
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_config(
        config(family, num_labels=3, **changes), attn_implementation="eager"
    )
    return shaken(model)


def shaken(model):
    """In float64, and with no weight left at 0 or 1, where a mistake could hide."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model.double().eval()


def save_pretrained(folder, family="bert", kind="AutoModel", **changes):
    """A model, by default without a head, and its tokenizer, as the hub would give them."""
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(
        config(family, initializer_range=0.15, **changes)
    )
    model.save_pretrained(folder)
    names = ["input_ids", "attention_mask"] + ["token_type_ids"] * (family in WITH_SEGMENTS)
    vocab = {word: index for index, word in enumerate(WORDS)}
    transformers.BertTokenizer(vocab=vocab, model_input_names=names).save_pretrained(folder)
    return folder


def examples(lengths, segments=True, seed=0, vocabulary=None):
    """Random rows of these lengths, each a pair, with one of three classes."""
    rng = np.random.default_rng(seed)
    tokens = [rng.integers(6, vocabulary or len(WORDS), length) for length in lengths]
    columns = {
        "tokens": Ragged.from_rows(tokens, np.int32),
        "class": Ragged.from_scalars(rng.integers(0, 3, len(lengths)).astype(np.int32)),
    }
    if segments:
        second = [np.arange(length) > length // 2 for length in lengths]
        columns["segments"] = Ragged.from_rows(second, np.uint8)
    return Examples(columns)


def as_lists(ragged):
    return [row.tolist() for row in np.split(ragged.values, ragged.offsets[1:-1])]


def stock_logits(model, batch):
    """The plain reference: the stock model on one row at a time."""
    names = {"tokens": "input_ids", "segments": "token_type_ids"}
    columns = {names[name]: as_lists(batch[name]) for name in names if name in batch.columns}
    rows = [{k: torch.tensor([v[i]]) for k, v in columns.items()} for i in range(len(batch))]
    return torch.cat([model(**row).logits for row in rows])


def tolerance(model, least=1e-9):
    # Even in float64, these do a part of their work in float32.
    rough = model.config.model_type in ("modernbert", "t5", "mt5", "deberta-v2")
    return dict.fromkeys(("rtol", "atol"), max(least, 2e-4 * rough))


def assert_same_outputs_and_gradients(model, ours, stock, least=1e-9):
    limits = tolerance(model, least)
    torch.testing.assert_close(ours, stock, **limits)
    parameters = dict(model.named_parameters())
    gradients = [
        torch.autograd.grad(x.sin().sum(), list(parameters.values()), materialize_grads=True)
        for x in (ours, stock)
    ]
    named = [dict(zip(parameters, each, strict=True)) for each in gradients]
    torch.testing.assert_close(*named, **limits)


def scale_instead_of_dropping(monkeypatch):
    """Make dropout, ours and torch's, a plain factor that shows where it is and at what rate."""

    def scale(x, p=0.5, training=True, inplace=False):
        return x * (1 - p) if training else x

    monkeypatch.setattr(torch.nn.functional, "dropout", scale)
    monkeypatch.setattr(gate, "works", lambda: False)
    for module in (primitives, attention_kernels, sparse_relu):
        monkeypatch.setattr(module, "dropout_mask", lambda rate, out: out.fill_(1 - rate))


def rows(count, seed=0, labels=tuple(TOPICS)):
    """Texts of uneven length whose label is the topic of the words in them."""
    rng = random.Random(seed)
    made = []
    for index in range(count):
        label = labels[index % len(labels)]
        words = rng.choices(FILLER, k=rng.randint(1, 6)) + rng.choices(TOPICS[label], k=3)
        rng.shuffle(words)
        made.append({"text": " ".join(words), "label": label})
    return made


def write_csv(path, records):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)
    return path


def weights(folder):
    return load_file(folder / "model.safetensors")


def assert_same_weights(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
