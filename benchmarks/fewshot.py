"""`snugfit fewshot` against the `setfit` package and plain fine-tuning, and PET against its parts.

Every method sees the same few labelled rows and no others. Run it on an otherwise idle machine.
It prints a Markdown table, with the target of each row that has one. Times are of whole processes,
without the scoring of the test rows.
"""

import argparse
import csv
import json
import random
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from corpora import CORPORA, Rows
from measure import DATA, download_model, script, snugfit

from snugfit.models import starts

MASKED_LM = "distilbert/distilroberta-base"
NUMBERED, WITH_POOL = "auto, with the labels 0 and 1", "auto, with a pool"
TARGETS = {("sst2", "auto"): 0.86, ("RTE", "auto"): 0.76, ("RTE", WITH_POOL): 0.76}
TARGETS |= {("CB", "auto"): 0.80}
SHOTS = {"ag_news": 8, "sst2": 8, "banking77": 5}  # for each class
NAMES = {"0": "negative", "1": "positive"}  # SST-2's
POOL, PET_POOL, PET_TEST = 2000, 1000, 2000
PET_PATTERNS = ("{mask} News: {text}", "[Category: {mask}] {text}", "{mask}: {text}")
PET_WORDS = "World=World", "Sports=Sports", "Business=Business", "Sci/Tech=Tech"


class Result(NamedTuple):
    method: str
    accuracy: float
    seconds: float
    processor_seconds: float


class Draw(NamedTuple):
    shots: Path
    pool: Path
    test: Path
    labels: list[str]


def write(path: Path, rows: Rows, header: tuple[str, ...] = ("text", "label")) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header[: len(rows[0])], *rows])
    return path


def draw(
    corpus: str,
    data: Path,
    folder: Path,
    seed: int,
    shots: int,
    pool: int,
    names: dict[str, str] = NAMES,
) -> Draw:
    """So many labelled rows in all, split evenly, and a pool of other training rows."""
    train, test = (
        [[text, names.get(label, label)] for text, label in rows] for rows in CORPORA[corpus](data)
    )
    random.Random(seed).shuffle(train)
    labels = sorted({label for _, label in train})
    by_label = [[row for row in train if row[1] == label] for label in labels]
    chosen = [by_label[n % len(labels)][n // len(labels)] for n in range(shots)]
    others = [row[:1] for row in train if row not in chosen][:pool]
    files = {"shots.csv": chosen, "pool.csv": others, "test.csv": test}
    return Draw(*(write(folder / name, rows) for name, rows in files.items()), labels)


def ours(method: str, test: Path, folder: Path, *arguments: object) -> Result:
    run = snugfit(*arguments, "--out", folder / "run", "--overwrite")
    scored = snugfit("evaluate", folder / "run", test)
    return Result(method, scored.result["metrics"]["accuracy"], run.seconds, run.processor_seconds)


def against_setfit(corpus: str, data: Path, folder: Path, seed: int) -> Iterator[Result]:
    classes = len({label for _, label in CORPORA[corpus](data)[0]})
    shots, pool, test, labels = draw(corpus, data, folder, seed, SHOTS[corpus] * classes, POOL)
    peer = script("setfit_peer.py", shots, test, "--seed", seed)
    seconds = peer.seconds - peer.result["scoring_seconds"]
    yield Result(
        "SetFit", peer.result["accuracy"], seconds, peer.processor_seconds * seconds / peer.seconds
    )
    plain = "--no-warm-start", "--eval-share=0", "--seed", seed
    yield ours("Plain fine-tuning", test, folder, "train", shots, *plain)
    auto = "--unlabeled", pool, "--seed", seed
    yield ours("auto", test, folder, "fewshot", shots, *auto)
    if corpus == "ag_news":
        budget = "--budget", seconds / 60
        yield ours("auto, in SetFit's time", test, folder, "fewshot", shots, *auto, *budget)
        names = "--labels", ",".join(labels)
        yield ours("auto, from label names alone", test, folder, "fewshot", *names, *auto)
    if corpus == "sst2":
        draw(corpus, data, folder, seed, SHOTS[corpus] * classes, POOL, names={})
        yield ours(NUMBERED, test, folder, "fewshot", shots, *auto)


def pet(_name: str, data: Path, folder: Path, seed: int) -> Iterator[Result]:
    shots, pool, test, _ = draw("ag_news", data, folder, seed, 10, PET_POOL)
    write(test, random.Random(0).sample(CORPORA["ag_news"](data)[1], PET_TEST))
    same = "fewshot", shots, "--seed", seed, *(f"--verbalizer={entry}" for entry in PET_WORDS)
    for pattern in PET_PATTERNS:
        untrained = f"--pattern={pattern}", "--max-steps=0", "--no-distill"
        yield ours(f"Untrained, `{pattern}`", test, folder, *same, *untrained)
    same += "--unlabeled", pool, "--repetitions=1", *(f"--pattern={p}" for p in PET_PATTERNS)
    same += "--pool-rows", PET_POOL
    yield ours("PET", test, folder, *same, "--method=pet")
    yield ours("iPET", test, folder, *same, "--method=ipet")


def fewglue(task: str, data: Path, folder: Path, seed: int) -> Iterator[Result]:
    """FewGLUE has no pool for these two, so PET ends in its first pattern's model."""
    train, test = (data / "fewglue" / task / name for name in ("train.jsonl", "val.jsonl"))
    yield ours("auto", test, folder, "fewshot", train, "--seed", seed)
    if task == "RTE":  # SuperGLUE's training rows can serve as one
        lines = (data / "superglue/RTE/train.jsonl").read_text(encoding="utf-8").splitlines()
        pairs = [[row["premise"], row["hypothesis"]] for row in map(json.loads, lines)]
        pool = write(folder / "pool.csv", pairs, ("premise", "hypothesis"))
        yield ours(WITH_POOL, test, folder, "fewshot", train, "--unlabeled", pool, "--seed", seed)
    same = train, "--model", MASKED_LM, "--seed", seed
    yield ours("Plain fine-tuning", test, folder, "train", *same, "--eval-share=0")
    yield ours("PET", test, folder, "fewshot", *same, "--method=pet", "--no-distill")


def main() -> None:
    cases = dict.fromkeys(SHOTS, against_setfit) | {"pet": pet, "RTE": fewglue, "CB": fewglue}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases), help=", ".join(cases))
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model()
    download_model(MASKED_LM)
    for start in starts.ranked((starts.INFERENCE,), is_english=True, is_large=True):
        download_model(start.name)
    columns = "Data", "Method", "Accuracy", "Target", "Each draw", "Seconds", "Processor seconds"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for case in args.cases:
        results = defaultdict(list)
        for seed in range(args.draws):
            with tempfile.TemporaryDirectory() as folder:
                for result in cases[case](case, args.data, Path(folder), seed):
                    print(case, seed, *result, file=sys.stderr, flush=True)
                    results[result.method].append(result)
        for method, runs in results.items():
            _, scores, *times = zip(*runs, strict=True)
            target = f"{TARGETS[case, method]:.2f}" if (case, method) in TARGETS else ""
            each = ", ".join(f"{score:.3f}" for score in scores)
            figures = f"{fmean(scores):.3f}", target, each, *(f"{fmean(x):.0f}" for x in times)
            print(f"| {' | '.join([case, method, *figures])} |", flush=True)


if __name__ == "__main__":
    main()
