"""Test accuracy of `snugfit train` with no flags, beside an expert's Trainer run."""

import argparse
import tempfile
from pathlib import Path

from corpora import write_corpus
from measure import DATA, download_model, snugfit, trainer

# The Trainer always groups by length, warms up for 10% of the steps, and trains on every row.
EXPERT = {
    "banking77": "--epochs 3 --lr 3e-4",
    "ag_news": "--epochs 3 --lr 1e-4 --bf16",
    "sst2": "--epochs 3 --lr 1e-4 --bf16",
    "mrpc": "--epochs 3 --lr 1e-4 --bf16",
    "banking77:500": "--epochs 20 --lr 3e-4 --batch-size 16 --bf16",
    "ag_news:500": "--epochs 10 --lr 1e-4 --batch-size 16 --bf16",
    "sst2:500": "--epochs 10 --lr 1e-4 --batch-size 16 --bf16",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", default=list(EXPERT), help=", ".join(EXPERT))
    parser.add_argument("--only", choices=["snugfit", "trainer"])
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model()
    print(f"| Data | snugfit | Trainer | The Trainer's settings |\n{'|---' * 4}|")
    for name in args.corpora:
        ours = peer = float("nan")
        with tempfile.TemporaryDirectory() as folder:
            train, test = write_corpus(name, args.data, Path(folder))
            if args.only != "trainer":
                snugfit("train", train, "--out", Path(folder, "run"))
                ours = snugfit("evaluate", Path(folder, "run"), test).result["metrics"]["accuracy"]
            if args.only != "snugfit":
                run = trainer(train, "--test", test, "--grouped", *EXPERT[name].split())
                peer = run.result["accuracy"]
        print(f"| {name} | {ours:.4f} | {peer:.4f} | `{EXPERT[name]}` |", flush=True)


if __name__ == "__main__":
    main()
