"""Public data sets, rewritten as plain CSV files so that both sides read the same rows."""

import csv
import random
from collections.abc import Callable
from pathlib import Path

Rows = list[list[str]]  # one or two texts, then the label


def _read(path: Path, *columns: int, header: bool = True) -> Rows:
    tabs = path.suffix == ".tsv"
    with path.open(encoding="utf-8-sig", newline="") as file:
        quoting = csv.QUOTE_NONE if tabs else csv.QUOTE_MINIMAL
        rows = list(csv.reader(file, delimiter="\t" if tabs else ",", quoting=quoting))
    return [[row[column] for column in columns] for row in rows[header:]]


def _banking77(data: Path) -> tuple[Rows, Rows]:
    return _read(data / "banking77/train.csv", 0, 1), _read(data / "banking77/test.csv", 0, 1)


def _ag_news(data: Path) -> tuple[Rows, Rows]:
    # The training part has no titles, so the test rows are scored without theirs.
    names = (data / "ag_news/classes.txt").read_text(encoding="utf-8").splitlines()
    test = _read(data / "ag_news/test.csv", 2, 0, header=False)
    train = _read(data / "ag_news/train_part_10k.tsv", 0, 1, header=False)
    return train, [[text, names[int(number) - 1]] for text, number in test]


def _glue(task: str, *columns: int) -> Callable[[Path], tuple[Rows, Rows]]:
    return lambda data: (
        _read(data / "glue" / task / "train.tsv", *columns),
        _read(data / "glue" / task / "dev.tsv", *columns),
    )


CORPORA = {
    "banking77": _banking77,
    "ag_news": _ag_news,
    "sst2": _glue("SST-2", 0, 1),
    "mrpc": _glue("MRPC", 3, 4, 0),
}


def write_corpus(name: str, data: Path, folder: Path) -> tuple[Path, Path]:
    """Write the training and test files of `name`; "sst2:500" samples 500 training rows."""
    corpus, _, size = name.partition(":")
    train, test = CORPORA[corpus](data)
    if size:
        train = random.Random(0).sample(train, int(size))
        seen = {row[-1] for row in train}
        test = [row for row in test if row[-1] in seen]
    header = ["text", "label"] if len(train[0]) == 2 else ["sentence1", "sentence2", "label"]
    paths = folder / f"{corpus}{size}-train.csv", folder / f"{corpus}{size}-test.csv"
    for path, rows in zip(paths, (train, test), strict=True):
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])
    return paths
