"""Whether masked LM on a task's own unlabelled text pays, before fine-tuning on a few labels.

All the training texts are the unlabelled pool. Both sides fine-tune on the same draws of labels.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from corpora import CORPORA
from measure import DATA
from transfer import few_shot_accuracy

import snugfit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", choices=["banking77", "ag_news"], default="banking77")
    parser.add_argument("--model", default="google/bert_uncased_L-2_H-128_A-2", help="A masked LM.")
    parser.add_argument("--epochs", type=float, default=10, help="Of masked LM.")
    parser.add_argument("--pretrain-lr", type=float)
    parser.add_argument("--per-class", type=int, default=10, help="Labelled rows.")
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--tuning-epochs", type=float)
    parser.add_argument("--lr", type=float, help="Of fine-tuning.")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    train, test = CORPORA[args.corpus](args.data)
    with tempfile.TemporaryDirectory() as folder:
        pool, adapted = [{"text": text} for text, _ in train], Path(folder, "adapted")
        run = snugfit.pretrain(
            pool, adapted, model=args.model, epochs=args.epochs, lr=args.pretrain_lr
        )
        print(f"| Start | Masked-LM steps | Accuracy, {args.draws} draws |\n{'|---' * 3}|")
        for name, model, steps in ((args.model, args.model, 0), ("Adapted", adapted, run["steps"])):
            tuning = {"model": model, "epochs": args.tuning_epochs, "lr": args.lr}
            scores = [
                few_shot_accuracy(train, test, args.per_class, seed=seed, **tuning)
                for seed in range(args.draws)
            ]
            each = ", ".join(f"{score:.3f}" for score in scores)
            print(f"| {name} | {steps} | {fmean(scores):.3f} ({each}) |", flush=True)


if __name__ == "__main__":
    main()
