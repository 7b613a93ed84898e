"""Labelling all 13,083 Banking77 texts: the model and its exports against the stock pipeline.

Run it on an otherwise idle machine. It prints a Markdown table. Accuracy is on the test rows.
"""

import argparse
import csv
import json
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

from corpora import CORPORA, write_corpus
from measure import DATA, download_model, released, script, snugfit

SIDES = {
    "model": "`predict`",
    "fp32": "`predict`, export",
    "int8": "`predict`, int8 export",
    "released": "The same, as released",
}


def accuracy(predictions: Path, labels: list[str]) -> float:
    lines = predictions.read_text(encoding="utf-8").splitlines()[-len(labels) :]
    return fmean(json.loads(x)["label"] == label for x, label in zip(lines, labels, strict=True))


def compare(data: Path, model: Path | None, chosen: list[str], rounds: int, folder: Path) -> None:
    if model is None:
        model, file = folder / "model", write_corpus("banking77", data, folder)[0]
        snugfit("train", file, "--out", model, "--epochs=1")
    train, test = CORPORA["banking77"](data)
    texts, out = folder / "texts.csv", folder / "labels.jsonl"
    with texts.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["text"], *(row[:1] for row in train + test)])
    sides = {"The pipeline": partial(script, "pipeline.py", model)}
    for side in chosen:
        run, place = released if side == "released" else snugfit, model
        if side != "model":
            run("export", model, "--out", place := folder / side, *["--int8"] * (side != "fp32"))
        sides[SIDES[side]] = partial(run, "predict", "--overwrite", "--device=cpu", place)
    runs, scores = defaultdict(list), {}
    for name in list(sides) * rounds:  # a shared machine's speed drifts, so they take turns
        runs[name].append(sides[name](texts, "--out", out))
        scores[name] = accuracy(out, [label for _, label in test])
    seconds = {name: fmean(run.seconds for run in runs[name]) for name in sides}
    print(f"| Side | Seconds | Lead | Peak memory, MB | Accuracy |\n{'|---' * 5}|")
    for name in sides:
        lead, peak = seconds["The pipeline"] / seconds[name], runs[name][-1].peak_megabytes
        print(f"| {name} | {seconds[name]:.1f} | {lead:.2f} | {peak:,.0f} | {scores[name]:.4f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a Banking77 classifier; else one is trained")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model()
    with tempfile.TemporaryDirectory() as folder:
        compare(args.data, args.model, args.sides, args.rounds, Path(folder))


if __name__ == "__main__":
    main()
