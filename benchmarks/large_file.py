"""A labelled file of 1.8 million rows against smaller ones: time to the first step, and memory.

The rows are Banking77's, each made different by a number. It prints a Markdown table.
"""

import argparse
import csv
import tempfile
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path

from corpora import CORPORA, Rows
from measure import DATA, Measured, download_model, snugfit

_COMMANDS = "check", "train", "predict"
_READY = "Plan: "  # the last message before the first step


def write_rows(path: Path, rows: Rows, count: int) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer, many = csv.writer(file), enumerate(islice(cycle(rows), count))
        writer.writerow(["text", "label"])
        writer.writerows([f"{text} {n}", label] for n, (text, label) in many)
    return path


def tiny_classifier(rows: Path, folder: Path) -> Path:
    """It predicts millions of rows in minutes, and its small weights hide no growth in memory."""
    shape = "--arch=bert", "--size=tiny", "--tokenizer=fast", "--text=text"
    snugfit("pretrain", rows, *shape, "--max-steps=1", "--out", folder / "base")
    snugfit("train", rows, "--model", folder / "base", "--max-steps=1", "--out", folder / "tiny")
    return folder / "tiny"


def commands(path: Path, tiny: Path, folder: Path) -> dict[str, Callable[[], Measured]]:
    train = "train", path, "--out", folder / "run", "--overwrite"
    train += "--max-steps=20", "--no-warm-start"
    return {
        "check": lambda: snugfit("check", path),
        "train": lambda: snugfit(*train, cache=folder / "cache", mark=_READY),
        "train again": lambda: snugfit(*train, cache=folder / "cache", mark=_READY),
        "predict": lambda: snugfit("predict", tiny, path, "--out", folder / "labels.jsonl"),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_800_000)
    parser.add_argument("--only", nargs="+", choices=_COMMANDS, default=_COMMANDS)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model()
    rows = CORPORA["banking77"](args.data)[0]
    print(f"| Rows | Command | First step, s | Whole, s | Private memory, MB |\n{'|---' * 5}|")
    with tempfile.TemporaryDirectory() as name:
        tiny = tiny_classifier(write_rows(Path(name, "few.csv"), rows, 1000), Path(name))
        for count in (1000, args.rows // 10, args.rows):  # the first shows the start-up alone
            (folder := Path(name, str(count))).mkdir()
            path = write_rows(folder / "rows.csv", rows, count)
            for command, measure in commands(path, tiny, folder).items():
                if command.split()[0] not in args.only:
                    continue
                run = measure()
                first = f"{run.marked_seconds:.1f}" if run.marked_seconds else ""
                figures = f"{first} | {run.seconds:.0f} | {run.private_megabytes:,.0f}"
                print(f"| {count:,} | {command} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
