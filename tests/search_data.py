"""Made-up search data: a query names a topic by one word, and its passage by another."""

import json
import random

import tiny

RARE = [word for word in tiny.WORDS if word.startswith("rare")]
NAMES = [word for words in tiny.TOPICS.values() for word in words]


def _text(rng, word):
    words = [*rng.choices(tiny.FILLER, k=rng.randint(2, 6)), word, word]
    return " ".join(rng.sample(words, len(words)))


def rows(form, count, seed=0):
    """Rows of "pairs", "triplets", "judged", "scored" or "classes"."""
    rng, made = random.Random(seed), []
    for index in range(count):
        topic = index % len(NAMES)
        other = (topic + rng.randrange(1, len(NAMES))) % len(NAMES)
        query = _text(rng, NAMES[topic])
        right, wrong = _text(rng, RARE[topic]), _text(rng, RARE[other])
        high, low = (1, 0) if form == "judged" else (4 + rng.random(), rng.random())
        both = [(right, high), (wrong, low)]
        made += {
            "pairs": [{"query": query, "passage": right}],
            "triplets": [{"anchor": query, "positive": right, "negative": wrong}],
            "judged": [{"query": query, "passage": x, "label": y} for x, y in both],
            "scored": [{"sentence1": query, "sentence2": x, "score": y} for x, y in both][
                index % 2 :
            ][:1],
            "classes": [{"text": rng.choice([query, right]), "label": NAMES[topic]}],
        }[form]
    return made


def save_embedder(folder, family="bert", modes=("mean",), dense=False, normalize=True, **config):
    """A model as sentence-transformers itself saves one."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    encoder = modules.Transformer(str(tiny.save_pretrained(folder / "encoder", family)))
    parts = [encoder, modules.Pooling(24, modes)]
    parts += [modules.Dense(24 * len(modes), 16)] * dense + [modules.Normalize()] * normalize
    model = SentenceTransformer(modules=parts, device="cpu", **config)
    model.max_seq_length = 9
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model"


def read_lines(text):
    return [json.loads(line) for line in text.splitlines()]
