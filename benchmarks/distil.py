"""How much of the gap between a small model and its teacher `train --teacher` closes.

All three models get the same 500 random training rows, and no flag but --model. The student also
gets the other training texts, without their labels. Each is scored on rows that none has seen.
The speed is the teacher's processor time in `evaluate` over the student's. Set OMP_NUM_THREADS=1.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

import transformers
from measure import DATA

import snugfit
from snugfit.data.dataset.source import open_source
from snugfit.data.schema.columns import Columns

LABELLED = 500
# The training file, the test file and the metric.
SETS = {
    "sst2": ("glue/SST-2/train.tsv", "glue/SST-2/dev.tsv", "accuracy"),
    "wnut17": ("wnut17/wnut17train.conll", "wnut17/emerging.test.annotated", "f1"),
}


def write_rows(train: Path, folder: Path, most: int | None) -> tuple[Path, Path]:
    source = open_source(train, Columns())
    rows = [record for row in source.rows() for record in source.schema.write(row)]
    random.Random(0).shuffle(rows)
    texts = [dict([next(iter(row.items()))]) for row in rows[LABELLED:][:most]]
    paths = folder / "labelled.jsonl", folder / "unlabelled.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    for path, records in zip(paths, (rows[:LABELLED], texts), strict=True):
        path.write_text("".join(json.dumps(each) + "\n" for each in records), encoding="utf-8")
    return paths


def first_layers(name: str, count: int, folder: Path) -> Path:
    """Save what --keep-layers starts from, but of the teacher's start, which has seen no label."""
    transformers.AutoModel.from_pretrained(name, num_hidden_layers=count).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def compare(name: str, folder: Path, args: argparse.Namespace) -> str:
    train, test, metric = SETS[name]
    labelled, pool = write_rows(args.data / train, folder, args.unlabeled)
    start, student, suffix = args.student, {"model": args.student}, ""
    if args.keep_layers:
        student, suffix = {"keep_layers": args.keep_layers}, f"-{args.keep_layers}"
        start = first_layers(args.teacher, args.keep_layers, folder / f"start{suffix}")
    runs = {"teacher": {"model": args.teacher}, f"alone{suffix}": {"model": start}}
    runs[f"student{suffix}"] = student | {"teacher": folder / "teacher", "unlabeled": pool}
    scores, seconds = [], []
    for run, options in runs.items():
        result = snugfit.train(labelled, folder / run, **options)
        began = time.process_time()
        scores.append(snugfit.evaluate(folder / run, args.data / test)["metrics"][metric])
        seconds.append(time.process_time() - began)
    teacher, alone, taught = scores
    return (
        f"| {name}, {metric} | {result['unlabeled_rows']:,} | {alone:.3f} | {taught:.3f} "
        f"| {teacher:.3f} | {(taught - alone) / (teacher - alone):.1%} "
        f"| {seconds[0] / seconds[2]:.1f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=" or ".join(SETS))
    parser.add_argument("--teacher", default="FacebookAI/roberta-base", help="Its start.")
    parser.add_argument("--student", default="fast")
    parser.add_argument("--keep-layers", type=int, help="Instead of --student.")
    parser.add_argument("--unlabeled", type=int, help="Use at most so many texts.")
    parser.add_argument("--keep", type=Path, help="A folder for the runs, which resume from it.")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        lines = [compare(name, (args.keep or Path(temporary)) / name, args) for name in args.sets]
    print("| Data | Unlabelled | Alone | Student | Teacher | Gap closed | Speed |")
    print("|---" * 7 + "|", *lines, sep="\n")


if __name__ == "__main__":
    main()
