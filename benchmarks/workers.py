"""Two workers against one, and against Ray Train around the Trainer. Each has one thread.

Banking77 in batches of 256, in fp32. Run it on an otherwise idle machine. It prints a table.
"""

import argparse
import os
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from corpora import write_corpus
from measure import DATA, Measured, download_model, script, snugfit

BATCH = 256


def speed(*runs: Measured) -> float:
    return fmean(run.result["train_tokens"] / run.result["train_seconds"] for run in runs)


def show(name: str, runs: Sequence[Measured], two: Sequence[Measured]) -> None:
    each = ", ".join(f"{speed(run):,.0f}" for run in runs)
    apart = fmean(run.seconds - run.result["train_seconds"] for run in runs)
    figures = f"{runs[0].result['workers']} | {each} | {speed(*two) / speed(*runs):.2f}"
    print(f"| {name} | {figures} | {apart:.0f} |", flush=True)


def side_by_side(arguments: Sequence[object], folder: str) -> Measured:
    """Two runs at once that never wait for each other, as one: the most that two workers can do."""
    with ThreadPoolExecutor() as threads:
        a, b = threads.map(lambda name: snugfit(*arguments, "--out", Path(folder, name)), "ab")
    both = {"workers": 2, "train_tokens": 2 * speed(a, b) * a.result["train_seconds"]}
    return replace(a, result=a.result | both)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    download_model()
    with tempfile.TemporaryDirectory() as folder:
        train, _ = write_corpus("banking77", args.data, Path(folder))
        same = train, "--max-steps", args.steps, "--lr=1e-4"
        flags = "train", *same, "--batch-size", BATCH, "--overwrite"
        flags += "--precision=fp32", "--no-warm-start", "--eval-share=0", "--device=cpu"
        ours = *flags, "--out", Path(folder, "run")
        # A shared machine's speed drifts, so the two take turns.
        rounds = [(snugfit(*ours, "--workers=2"), snugfit(*ours)) for _ in range(args.rounds)]
        two, one = zip(*rounds, strict=True)
        columns = "Run | Workers | Real tokens a second | Lead of two workers | Start and end, s"
        print(f"| {columns} |\n{'|---' * 5}|")
        show("snugfit", two, two)
        show("snugfit", one, two)
        show("snugfit, two unconnected runs", [side_by_side(flags, folder)], two)
        if not args.no_peer:
            peer = script("trainer_ray.py", *same, "--batch-size", BATCH // 2)
            show("Ray Train and the Trainer", [peer], two)


if __name__ == "__main__":
    main()
