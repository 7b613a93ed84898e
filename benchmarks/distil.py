"""How much of the gap between a small model and its teacher `train --teacher` closes.

All three models get the same 500 random training rows, and no flag but --model. The student also
gets the other training texts, without their labels. Each is scored on rows that none has seen.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from measure import DATA, download_model, snugfit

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=list(SETS), help=" or ".join(SETS))
    parser.add_argument("--teacher", default="FacebookAI/roberta-base", help="Its start.")
    parser.add_argument("--student", default="fast")
    parser.add_argument("--unlabeled", type=int, help="Use at most so many texts.")
    parser.add_argument("--keep", type=Path, help="A folder for the runs, which resume from it.")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model(args.teacher)
    download_model(args.student)
    print(f"| Data | Unlabelled | Alone | Student | Teacher | Gap closed | Speed |\n{'|---' * 7}|")
    with tempfile.TemporaryDirectory() as temporary:
        for name in args.sets:
            folder, (train, test, metric) = (args.keep or Path(temporary)) / name, SETS[name]
            labelled, pool = write_rows(args.data / train, folder, args.unlabeled)
            taught = "--teacher", folder / "teacher", "--unlabeled", pool
            runs = {"teacher": [args.teacher], "alone": [args.student]}
            runs["student"], scores = [args.student, *taught], {}
            for run, flags in runs.items():
                result = snugfit("train", labelled, "--out", folder / run, "--model", *flags).result
                scored = snugfit("evaluate", folder / run, args.data / test).result
                scores[run] = scored["metrics"][metric]
            teacher, alone, student = scores.values()
            speed = result["student"]["rows_per_second"] / result["teacher"]["rows_per_second"]
            print(
                f"| {name}, {metric} | {result['unlabeled_rows']:,} | {alone:.3f} | {student:.3f} "
                f"| {teacher:.3f} | {(student - alone) / (teacher - alone):.0%} | {speed:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
