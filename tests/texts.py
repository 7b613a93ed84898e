"""Made-up prose, and small token stores of it."""

import itertools
import random

import numpy as np
import transformers

import snugfit
from snugfit.data.corpus.store import Corpus
from snugfit.tasks.pretraining.vocabulary import SENTINELS

_SYLLABLES = ["ka", "lo", "mi", "nu", "pe", "ra", "si", "tu", "vo", "we"]
WORDS = ["".join(parts) for size in (2, 3) for parts in itertools.product(_SYLLABLES, repeat=size)]
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def documents(count, seed=0, sentences=(2, 12)):
    """Each a list of sentences."""
    rng = random.Random(seed)

    def sentence():
        words = rng.choices(WORDS[:200], [1 / rank for rank in range(1, 201)], k=rng.randint(3, 9))
        return " ".join(words).capitalize() + "."

    return [[sentence() for _ in range(rng.randint(*sentences))] for _ in range(count)]


def write_lines(path, count, seed=0):
    """A document on each line. Returns them."""
    lines = [" ".join(document) for document in documents(count, seed)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return lines


def tokenizer(words=WORDS[:40], sentinels=False):
    """WordPiece, in which the other words take two or three tokens."""
    names = [*SPECIAL, ".", *_SYLLABLES, *(f"##{part}" for part in _SYLLABLES), *words]
    made = transformers.BertTokenizer(vocab={name: index for index, name in enumerate(names)})
    if sentinels:
        made.add_tokens(list(reversed(SENTINELS)), special_tokens=True)
    return made


def numbered_store(folder, documents=60, seed=0):
    """A store in which no word comes twice and each is one token, numbered in the text's order.

    Returns:
        The store, its tokenizer, and for each token id its document and its sentence.
    """
    rng, numbers = random.Random(seed), itertools.count()
    text = [
        [[f"w{next(numbers)}" for _ in range(rng.randint(2, 9))] for _ in range(rng.randint(1, 40))]
        for _ in range(documents)
    ]
    sentences = [(index, words) for index, document in enumerate(text) for words in document]
    made = tokenizer([word for _, words in sentences for word in words])
    made.save_pretrained(folder / "tokenizer")
    blocks = ("\n".join(map(" ".join, document)) for document in text)
    (folder / "text").write_text("\n\n".join(blocks), encoding="utf-8")
    snugfit.prepare(
        folder / "text", folder / "store", tokenizer=folder / "tokenizer", format="sentences"
    )
    places = [(index, number) for number, (index, words) in enumerate(sentences) for _ in words]
    places = np.array([(-1, -1)] * made.convert_tokens_to_ids("w0") + places)
    return Corpus(folder / "store"), made, places[:, 0], places[:, 1]


def stored(folder):
    """The token ids of each document in a store."""
    corpus = Corpus(folder)
    shards = (corpus.shard(index)["tokens"] for index in range(len(corpus.sizes)))
    return [row[:-1].tolist() for shard in shards for row in shard.rows()]


def encoded(tokenizer, texts):
    return tokenizer(texts, add_special_tokens=False)["input_ids"]
