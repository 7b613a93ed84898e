"""A labelled file of 1.8 million rows against one a tenth that size: start-up time and memory.

The rows are Banking77's, each made different by a number. It prints a Markdown table.
"""

import argparse
import csv
import tempfile
from itertools import cycle, islice
from pathlib import Path

from corpora import CORPORA
from measure import DATA, download_model, snugfit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_800_000)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model()
    rows = CORPORA["banking77"](args.data)[0]
    print(f"| Rows | Command | Seconds | Private memory, MB |\n{'|---' * 4}|")
    for count in (args.rows // 10, args.rows):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.csv")
            with path.open("w", encoding="utf-8", newline="") as file:
                writer, many = csv.writer(file), enumerate(islice(cycle(rows), count))
                writer.writerow(["text", "label"])
                writer.writerows([f"{text} {n}", label] for n, (text, label) in many)
            train = "train", path, "--out", Path(folder, "run"), "--overwrite"
            train += "--max-steps=1", "--no-warm-start"
            cache = Path(folder, "cache")
            runs = {
                "check": snugfit("check", path),
                "train, one step": snugfit(*train, cache=cache),
                "the same again": snugfit(*train, cache=cache),
            }
        for name, run in runs.items():
            print(f"| {count:,} | {name} | {run.seconds:.0f} | {run.private_megabytes:,.0f} |")


if __name__ == "__main__":
    main()
