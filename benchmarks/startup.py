"""The wait for one prediction, and for a run's first step: against the release and the pipeline.

Run it on an otherwise idle machine. It prints a Markdown table of medians.
"""

import argparse
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

from measure import ROOT, download_model, released, script, snugfit

TEXT = "I was billed twice in March"
TRAIN = "train", ROOT / "examples" / "tickets.csv", "--model=fast", "--max-steps=1", "--overwrite"


def compare(models: Path, rounds: int, folder: Path) -> None:
    run, export, texts = models / "run", models / "export", folder / "texts.csv"
    if not export.exists():
        released(*TRAIN, "--out", run)  # so that both sources open it
        snugfit("export", run, "--out", export)
    texts.write_text(f"text\n{TEXT}\n", encoding="utf-8")
    predict, step = ("predict", run, "--input", TEXT), "Step 1:"
    sides = {
        "The pipeline": partial(script, "pipeline.py", run, texts, "--out", folder / "out.jsonl"),
        "`predict`, released": partial(released, *predict),
        "`predict`": partial(snugfit, *predict),
        "`predict`, export": partial(snugfit, "predict", export, "--input", TEXT),
        "`train` to step 1, released": partial(released, *TRAIN, "--out", folder / "a", mark=step),
        "`train` to step 1": partial(snugfit, *TRAIN, "--out", folder / "b", mark=step),
    }
    runs = defaultdict(list)
    for name in list(sides) * rounds:  # a shared machine's speed drifts, so they take turns
        runs[name].append(sides[name]())
    print(f"| Side | Seconds | Least | Most | Peak memory, MB |\n{'|---' * 5}|")
    for name, each in runs.items():
        seconds = [one.marked_seconds or one.seconds for one in each]
        figures = " | ".join(f"{pick(seconds):.2f}" for pick in (median, min, max))
        print(f"| {name} | {figures} | {each[-1].peak_megabytes:,.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, help="keeps the run and its export for another time")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    download_model()
    with tempfile.TemporaryDirectory() as folder:
        compare(args.models or Path(folder), args.rounds, Path(folder))


if __name__ == "__main__":
    main()
