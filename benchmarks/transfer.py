"""Whether pre-training teaches anything: a tiny BERT on the shared Wikipedia text.

Its held-out loss is set against that of word frequencies alone, and its Banking77 accuracy from
ten rows a class against that of the same model untrained.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
from corpora import CORPORA
from measure import DATA
from raw_text import WIKIPEDIA

import snugfit
from snugfit.data.corpus.store import Corpus
from snugfit.data.corpus.windows import hold_out
from snugfit.jobs.preparation.tokenizers import open_tokenizer, tokenizer_of
from snugfit.tasks.pretraining.objectives import Objective
from snugfit.tasks.pretraining.vocabulary import Vocabulary

LENGTH, HELD_OUT = 32, 0.02


def unigram_loss(store: Path) -> float:
    """On the very targets that the run scores, from add-one counts of its training text."""
    corpus = Corpus(store)
    vocabulary = Vocabulary.of(open_tokenizer(tokenizer_of(corpus.folder)))
    train, held = hold_out(corpus, HELD_OUT)
    counts = np.ones(len(vocabulary))
    for span in zip(train.shards.tolist(), train.starts, train.ends, strict=True):
        counts += np.bincount(corpus.read(*span), minlength=len(counts))
    chunks = Objective("mlm", vocabulary).over(corpus, held, LENGTH).chunks()
    targets = np.concatenate([chunk["targets"].values for chunk in chunks])
    return float(-np.log(counts / counts.sum())[targets].mean())


def few_shot_accuracy(model: Path, data: Path, seed: int) -> float:
    train, test = (
        [{"text": t, "label": x} for t, x in rows] for rows in CORPORA["banking77"](data)
    )
    by_label = defaultdict(list)
    for row in train:
        by_label[row["label"]].append(row)
    rng, out = random.Random(seed), model.with_name(f"{model.name}-{seed}")
    rows = [row for group in by_label.values() for row in rng.sample(group, 10)]
    snugfit.train(rows, out, model=model, seed=seed, eval_share=0, epochs=20, lr=5e-4)
    return snugfit.evaluate(out, test)["metrics"]["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        store = Path(folder, "store")
        snugfit.prepare([args.data / name for name in WIKIPEDIA], store, vocab_size=8192)
        print(f"| Model | Seconds | Held-out loss | Banking77, 3 draws |\n{'|---' * 4}|")
        print(f"| Unigram | | {unigram_loss(store):.3f} | |")
        for name, steps in (("Untrained", 0), ("Pre-trained", args.steps)):
            model = Path(folder, name)
            shape = {"arch": "bert", "size": "tiny", "max_length": LENGTH, "batch_size": 64}
            run = snugfit.pretrain(store, model, **shape, max_steps=steps, eval_share=HELD_OUT)
            scores = [few_shot_accuracy(model, args.data, seed) for seed in range(3)]
            each = ", ".join(f"{score:.3f}" for score in scores)
            figures = f"{run['train_seconds']:.0f} | {run['metrics']['token_loss']:.3f}"
            print(f"| {name} | {figures} | {fmean(scores):.3f} ({each}) |", flush=True)


if __name__ == "__main__":
    main()
