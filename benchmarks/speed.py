"""snugfit against the Hugging Face Trainer, in fp32, with all-MiniLM-L6-v2.

Run it on an otherwise idle machine. It prints Markdown tables.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from corpora import write_corpus
from measure import DATA, Measured, download_model, released, snugfit, trainer

_CPU = "--device=cpu"
PEERS = {
    "grouped": ("Trainer, grouped by length", "--grouped"),
    "stock": ("Trainer",),
    "compiled": ("Trainer, grouped, with `torch_compile=True`", "--grouped", "--compile"),
}


def one_epoch(train: Path, out: Path, peers: list[str]) -> None:
    """The same work on both sides: every row, every layer, batch 32, the model's own dropout."""
    same = "--epochs", 1, "--batch-size", 32, "--lr", 1e-4
    only_training = "--precision=fp32", "--no-warm-start", "--eval-share=0", "--overwrite"

    def ours() -> Measured:
        return snugfit("train", train, "--out", out, *same, *only_training, _CPU)

    # A shared machine's speed drifts, so each peer runs between two runs of ours.
    runs, theirs = [ours()], {}
    for name, *flags in map(PEERS.get, peers):
        theirs[name] = trainer(train, *same, *flags)
        runs.append(ours())
    peak = max(run.peak_megabytes for run in runs)
    mean = Measured(fmean(run.seconds for run in runs), peak, runs[0].result)
    _heading("One epoch", "Steps")
    name = f"snugfit, mean of {', '.join(f'{run.seconds:.0f}' for run in runs)} s"
    _row(name, mean, mean, mean.result["steps"])
    for name, run in theirs.items():
        _row(name, run, mean, run.result["steps"])


def to_accuracy(train: Path, test: Path, out: Path, budget: float) -> None:
    """From the training file to a test score. snugfit's time is that of two commands."""

    def scored(command: Callable[..., Measured], flag: str) -> Measured:
        training = command("train", train, "--out", out / flag, flag, "--precision=fp32", _CPU)
        scoring = command("evaluate", out / flag, test, _CPU)
        peak = max(training.peak_megabytes, scoring.peak_megabytes)
        return Measured(training.seconds + scoring.seconds, peak, scoring.result["metrics"])

    ours, earlier = scored(snugfit, f"--budget={budget:g}"), scored(released, "--epochs=1")
    _heading("To a test score", "Accuracy")
    _row(f"snugfit, `--budget {budget:g}`", ours, ours, f"{ours.result['accuracy']:.4f}")
    _row("Released, `--epochs 1`", earlier, ours, f"{earlier.result['accuracy']:.4f}")
    peer = trainer(train, "--test", test, "--epochs=3", "--lr=3e-4", "--grouped")
    _row("Trainer, 3 epochs at 3e-4, grouped", peer, ours, f"{peer.result['accuracy']:.4f}")


def _heading(title: str, last: str) -> None:
    print(f"\n| {title} | Seconds | Times snugfit's | Peak memory, MB | {last} |\n{'|---' * 5}|")


def _row(name: str, run: Measured, ours: Measured, last: object) -> None:
    figures = f"{run.seconds:.0f} | {run.seconds / ours.seconds:.2f} | {run.peak_megabytes:,.0f}"
    print(f"| {name} | {figures} | {last} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", nargs="?", default="banking77", help="or ag_news:3000, a sample")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--only", choices=["epoch", "accuracy"])
    parser.add_argument("--budget", type=float, default=0.85, help="minutes, to a test score")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model()
    with tempfile.TemporaryDirectory() as folder:
        train, test = write_corpus(args.corpus, args.data, Path(folder))
        if args.only != "accuracy":
            one_epoch(train, Path(folder, "epoch"), args.peers)
        if args.only != "epoch":
            to_accuracy(train, test, Path(folder, "accuracy"), args.budget)


if __name__ == "__main__":
    main()
