"""Whether pre-training teaches anything: a tiny BERT on the shared Wikipedia text.

Its held-out loss is set against that of word frequencies alone, and its Banking77 accuracy from
ten rows a class against that of the same model untrained. It is pre-trained by the released code,
and by today's for a share of the steps.
"""

import argparse
import random
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from corpora import CORPORA, Rows
from measure import DATA, released
from measure import snugfit as today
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


def few_shot_accuracy(train: Rows, test: Rows, per_class: int, seed: int, **options: Any) -> float:
    """Fine-tune on a draw of so many rows of each class, and score all the test rows."""
    by_label, rng = defaultdict(list), random.Random(seed)
    for text, label in train:
        by_label[label].append({"text": text, "label": label})
    rows = [row for group in by_label.values() for row in rng.sample(group, per_class)]
    with tempfile.TemporaryDirectory() as out:
        snugfit.train(rows, out, seed=seed, eval_share=0, **options)
        scored = snugfit.evaluate(out, [{"text": text, "label": label} for text, label in test])
    return scored["metrics"]["accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6000, help="Of the released code.")
    parser.add_argument("--share", type=float, default=0.4, help="Of those steps, for today's.")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="An empty folder to leave the runs in.")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    train, test = CORPORA["banking77"](args.data)
    with tempfile.TemporaryDirectory() as temporary:
        store = Path(args.keep or temporary, "store")
        snugfit.prepare([args.data / name for name in WIKIPEDIA], store, vocab_size=8192)
        print(f"| Model | Steps | Processor seconds | Held-out loss | Banking77 |\n{'|---' * 5}|")
        print(f"| Unigram | | | {unigram_loss(store):.3f} | |")
        shape = "--arch=bert", "--size=tiny", f"--max-length={LENGTH}", "--batch-size=64"
        for name, run, steps in (
            ("Untrained", released, 0),
            ("Released", released, args.steps),
            ("Today", today, round(args.share * args.steps)),
        ):
            model, flags = (
                store.with_name(name),
                (f"--max-steps={steps}", f"--eval-share={HELD_OUT}"),
            )
            done = run("pretrain", store, *shape, *flags, "--out", model)
            scores = [
                few_shot_accuracy(train, test, 10, seed, model=model, epochs=20, lr=5e-4)
                for seed in range(args.draws)
            ]
            each = ", ".join(f"{score:.3f}" for score in scores)
            figures = f"{done.processor_seconds:.0f} | {done.result['metrics']['token_loss']:.3f}"
            print(f"| {name} | {steps} | {figures} | {fmean(scores):.3f} ({each}) |", flush=True)


if __name__ == "__main__":
    main()
