"""Whether `predict --min-accuracy` keeps its word, and which texts `--off-topic` marks.

It trains on Banking77, on Banking77 without every fifth intent, and on a part of SST-2. Then it
checks, on made-up scores, how often an interval holds the truth and a threshold falls short.
"""

import argparse
import csv
import random
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from measure import DATA

import snugfit
from snugfit.tasks.metrics import coverage
from snugfit.tasks.metrics.row_scores import RowScores
from snugfit.tasks.metrics.uncertainty import interval

Rows = list[dict[str, str]]
_NEWS, _SST_ROWS, _REPEATS = 1000, 3000, 500


def read(path: Path, *columns: int, header: bool = True) -> Rows:
    """Read a text, which may span columns, and the label in the last of `columns`."""
    layout: Any = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if path.suffix == ".tsv" else {}
    with path.open(encoding="utf-8", newline="") as file:
        lines = list(csv.reader(file, **layout))[header:]
    return [{"text": " ".join(x[n] for n in columns[:-1]), "label": x[columns[-1]]} for x in lines]


def measure(name: str, model: Path, accuracy: float, test: Rows, others: dict[str, Rows]) -> None:
    predictor = snugfit.load(model, min_accuracy=accuracy, off_topic=True, top_k=1)
    found = predictor.predict([row["text"] for row in test])
    right = np.array([x["top"][0]["label"] == y["label"] for x, y in zip(found, test, strict=True)])
    answered = np.array([each["label"] is not None for each in found])
    cells = [name, f"{right.mean():.3f}", accuracy, f"{answered.mean():.1%}"]
    cells += [f"{right[answered].mean():.3f}", f"{fmean(x['off_topic'] for x in found):.1%}"]
    for title, rows in others.items():
        found = predictor.predict([row["text"] for row in rows])
        marks = [(each["off_topic"], each["label"] is None) for each in found]
        marked, held, either = (*np.mean(marks, 0), np.any(marks, 1).mean())
        cells.append(f"{title}: {marked:.1%} marked, {held:.1%} unanswered, {either:.1%} either")
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def real(data: Path, folder: Path, names: list[str]) -> None:
    train, test = (read(data / f"banking77/{x}.csv", 0, 1) for x in ("train", "test"))
    news = read(data / "ag_news/test.csv", 1, 2, 0, header=False)
    others = {"AG News": random.Random(0).sample(news, _NEWS)}
    print(f"| Model | Accuracy | Asked for | Answered | Right | Marked | Others |\n{'|---' * 7}|")
    if "banking77" in names:
        snugfit.train(data / "banking77/train.csv", model := folder / "banking77")
        measure("Banking77", model, 0.98, test, others)
        snugfit.export(model, folder / "int8", int8=True)
        measure("Its int8 export", folder / "int8", 0.98, test, others)
    if "left-out" in names:
        unseen = sorted({row["label"] for row in train})[::5]
        known = [row for row in train if row["label"] not in unseen]
        snugfit.train(known, model := folder / "left-out", epochs=1)
        seen, new = ([x for x in test if (x["label"] in unseen) == side] for side in (False, True))
        measure(f"Without {len(unseen)} intents", model, 0.95, seen, {"those intents": new})
    if "sst2" in names:
        # The training file is mostly phrases, and the dev file whole sentences.
        phrases = random.Random(0).sample(read(data / "glue/SST-2/train.tsv", 0, 1), _SST_ROWS)
        snugfit.train(phrases, model := folder / "sst2", epochs=2)
        others["Banking77"] = test[::3]
        measure("SST-2", model, 0.9, read(data / "glue/SST-2/dev.tsv", 0, 1), others)


def simulated() -> None:
    rng = np.random.default_rng(0)

    def entities(rows: int) -> RowScores:
        counts = 2 * rng.poisson(1.5, rows)
        return RowScores.of("f1", counts * (rng.random(rows) < 0.8), counts)

    def labels(rows: int) -> RowScores:
        true = rng.random((rows, 4)) < [0.1, 0.2, 0.3, 0.5]
        given = true ^ (rng.random((rows, 4)) < 0.1)
        return RowScores.of("macro_f1", 2 * (true & given), 1 * true + given, labels=tuple("abcd"))

    kinds = {
        "A mean of fractions": lambda rows: RowScores.of("ndcg_10", rng.beta(2, 0.5, rows)),
        "Entity F1": entities,
        "Macro F1": labels,
        "Squared error": lambda rows: RowScores.of("loss", rng.normal(size=rows) ** 2),
    }
    for name, draw in kinds.items():
        truth = draw(1_000_000).value
        for rows in 40, 200:
            found = (interval(draw(rows)) for _ in range(_REPEATS))
            held = fmean(low <= truth <= high for low, high in found)
            print(f"{name}, {rows} rows: the interval holds the truth {held:.1%} of the time")

    population = rng.beta(4, 0.4, 100_000)  # each row is right as often as its score says
    for rows, wanted in (40, 0.9), (500, 0.98), (2000, 0.98):
        drawn = (rng.choice(population, rows) for _ in range(_REPEATS))
        tallies = (coverage.tally(scores, rng.random(rows) < scores) for scores in drawn)
        chosen = (coverage.Coverage.of(each).reaching(wanted) for each in tallies)
        true = np.array([population[population >= x.score].mean() for x in chosen if x])
        print(
            f"--min-accuracy {wanted}, {rows} rows: a threshold in {len(true)} of {_REPEATS} "
            f"draws, below that accuracy in {np.sum(true < wanted)}, and with over 1.5 times "
            f"the errors in {np.sum(1 - true > 1.5 * (1 - wanted))}"
        )


def main() -> None:
    parts = ["banking77", "left-out", "sst2", "simulated"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=parts, help=" or ".join(parts))
    parser.add_argument("--keep", type=Path, help="A folder for the runs, which resume from it.")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        real(args.data, args.keep or Path(temporary), args.parts)
    if "simulated" in args.parts:
        simulated()


if __name__ == "__main__":
    main()
