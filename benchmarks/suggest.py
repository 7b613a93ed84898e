"""What rows from `snugfit suggest` are worth, against as many picked at random.

Banking77 starts from 3 random rows of each class. Its other training texts are the pool, and their
labels stand in for a person's. Each round trains, suggests, and fills the sheet in. The last
models are trained with no flags, and scored on the test file.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

from measure import DATA, download_model, snugfit

from snugfit import read_table

FIRST_ROWS, ROUNDS, COUNT = 3, 3, 100


def write(path: Path, rows: list[dict[str, Any]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def accuracies(data: Path, folder: Path, seed: int, flags: list[str]) -> tuple[float, float]:
    """Return the accuracy after suggested rows, and after random ones."""
    rows, first, pool = list(read_table(data / "train.csv")), [], []
    random.Random(seed).shuffle(rows)
    for row in rows:
        has = sum(other["category"] == row["category"] for other in first)
        (first if has < FIRST_ROWS else pool).append(row)
    files = [write(folder / "first.csv", first)]
    texts = write(folder / "pool.csv", [{"text": row["text"]} for row in pool])
    for number in range(ROUNDS):
        run, sheet = folder / f"run-{number}", folder / f"round-{number}.csv"
        snugfit("train", *files, "--out", run, "--seed", seed, *flags)
        excluded = [word for file in files for word in ("--exclude", file)]
        snugfit("suggest", run, texts, "--count", COUNT, *excluded, "--out", sheet)
        filled = [x | {"label": pool[int(x["row"]) - 1]["category"]} for x in read_table(sheet)]
        files.append(write(sheet, filled))

    def accuracy(name: str, *labelled: Path) -> float:
        snugfit("train", *labelled, "--out", folder / name, "--seed", seed)
        return snugfit("evaluate", folder / name, data / "test.csv").result["metrics"]["accuracy"]

    drawn = write(folder / "drawn.csv", random.Random(seed).sample(pool, ROUNDS * COUNT))
    return accuracy("suggested", *files), accuracy("random", files[0], drawn)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="Suggest with --epochs 0 models.")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model()
    print("| Seed | Suggested | Random |\n|---|---|---|")
    scores = []
    for seed in range(args.seeds):
        with tempfile.TemporaryDirectory() as folder:
            flags = ["--epochs=0"] * args.quick
            scores.append(accuracies(args.data / "banking77", Path(folder), seed, flags))
        print(f"| {seed} | {scores[-1][0]:.3f} | {scores[-1][1]:.3f} |", flush=True)
    print("| Mean | {:.3f} | {:.3f} |".format(*map(fmean, zip(*scores, strict=True))))


if __name__ == "__main__":
    main()
