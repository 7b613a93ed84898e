"""For each task, made-up rows that a tiny model can learn, and tokenizers of each family."""

import functools
import random

import numpy as np
import tiny
import torch
import transformers

from snugfit.core.examples import Ragged
from snugfit.data.corpus.vocabulary import train_tokenizer
from snugfit.data.schema.rows import Row

TASKS = "classify", "multilabel", "regress", "tag", "qa", "seq2seq"
TOPIC_OF = {word: topic for topic, words in tiny.TOPICS.items() for word in words}
_T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 2}
_BART = {"d_model": 32, "max_position_embeddings": 200, "bos_token_id": 2, "forced_eos_token_id": 3}
for _side in ("encoder", "decoder"):
    _BART |= {f"{_side}_layers": 1, f"{_side}_attention_heads": 4, f"{_side}_ffn_dim": 64}
WRITERS = {"t5": _T5, "bart": _BART | {"init_std": 0.15}}
ODD_WORDS = ["Zürich", "cafe\u0301", "😀", "👨\u200d👩\u200d👧", "你好", "#tag", "don't", "İzmir"]
PLAIN_WORDS = ["the", "river", "unsplittable", "kalo", "Paris", "1990"]


def rows(task, count, seed=0):
    if task == "classify":
        return tiny.rows(count, seed)
    rng = random.Random(seed)
    return [_row(task, rng) for _ in range(count)]


def _row(task, rng):
    topics = rng.sample(list(tiny.TOPICS), rng.randint(1, 2))
    chosen = [rng.choice(tiny.TOPICS[topic]) for topic in topics]
    words = chosen + rng.choices(tiny.FILLER, k=rng.randint(2, 7))
    rng.shuffle(words)
    text = " ".join(words)
    if task == "multilabel":
        return {"text": text, "labels": topics}
    if task == "regress":
        return {"text": text, "price": 1000.5 + 100 * sum(map(list(tiny.TOPICS).index, topics))}
    if task == "tag":
        tags = [f"B-{TOPIC_OF[word]}" if word in chosen else "O" for word in words]
        return {"tokens": words, "tags": tags}
    if task == "seq2seq":
        return {"source": text, "summary": f"the old {' and '.join(sorted(chosen))} near"}
    words = [word for word in words if word not in chosen[1:]]
    start = len(" ".join([*words[: words.index(chosen[0])], ""]))
    answers = {"text": chosen[:1], "answer_start": [start]}
    return {"question": "with a", "context": " ".join(words), "answers": answers}


def inputs(records):
    """What `predict` takes for these rows."""
    return [
        (row["question"], row["context"]) if "context" in row else next(iter(row.values()))
        for row in records
    ]


def writer(family="t5", **changes):
    torch.manual_seed(0)
    tokens = {"pad_token_id": 0, "eos_token_id": 3, "decoder_start_token_id": 2}
    sizes = WRITERS[family] | tokens | {"vocab_size": len(tiny.WORDS)} | changes
    config = transformers.AutoConfig.for_model(family, **sizes)
    return transformers.AutoModelForSeq2SeqLM.from_config(config, attn_implementation="eager")


def save_writer(folder, family="t5"):
    writer(family).save_pretrained(folder)
    vocab = {word: index for index, word in enumerate(tiny.WORDS)}
    names = ["input_ids", "attention_mask"]
    transformers.BertTokenizer(vocab=vocab, model_input_names=names).save_pretrained(folder)
    return folder


@functools.cache
def tokenizer(kind):
    """WordPiece (which lower-cases and strips accents), byte-level BPE or Unigram."""
    sample = [" ".join(PLAIN_WORDS[:2] + ODD_WORDS[:2] + tiny.FILLER) + " abcdefgklnopstuP019"] * 9
    size = {"wordpiece": 80, "bpe": 280, "unigram": 50}[kind]
    backend, *_ = train_tokenizer(sample, kind, size, lowercase=kind == "wordpiece")
    unknown = "[UNK]" if kind == "wordpiece" else "<unk>"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, unk_token=unknown)


def labelled(labels, texts=("a",)):
    return [Row(texts, label, 0, number) for number, label in enumerate(labels)]


def giving(outputs):
    """A stand-in for the model, with one output for each example."""
    return lambda _examples: Ragged.from_scalars(np.asarray(outputs))
