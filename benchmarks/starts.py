"""`train` with no flags and with a budget, beside the released default and the Trainer."""

import argparse
import csv
import json
import random
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from corpora import write_corpus
from measure import DATA, Measured, download_model, released, script, snugfit, trainer
from task_data import MINILM

from snugfit.jobs.api.convert import convert
from snugfit.jobs.options import ConvertOptions
from snugfit.models.hub import locate
from snugfit.models.starts import STARTS

Rows = list[dict[str, Any]]
FILLER_TOKENS = 512


def after_filler(rows: Rows, data: Path) -> Rows:
    """Swap each text's opening for Wikipedia's prose, and keep those that go on after it."""
    from transformers import AutoTokenizer

    tokenizer, rng = AutoTokenizer.from_pretrained(locate("fast").path), random.Random(0)
    prose = (data / "wikitext-2-raw/wiki.valid.raw").read_text(encoding="utf-8").split()

    def split(text: str) -> tuple[str, str]:
        offsets = tokenizer(text, add_special_tokens=False, verbose=False).encodings[0].offsets
        end = offsets[FILLER_TOKENS][0] if len(offsets) > FILLER_TOKENS else len(text)
        return text[:end], text[end:]

    def filler() -> str:
        start = rng.randrange(len(prose) - FILLER_TOKENS)
        return split(" ".join(prose[start : start + FILLER_TOKENS]))[0]

    tails = ((row, split(row["text"])[1]) for row in rows)
    return [row | {"text": f"{filler()} {tail}"} for row, tail in tails if tail]


class Work(NamedTuple):
    train: str  # a file, or without `test` a name in corpora.py
    test: str | None = None
    metric: str = "accuracy"
    rows: int | None = None  # a sample of the training file
    test_rows: int | None = None
    change: Callable[[Rows, Path], Rows] = lambda rows, _: rows
    flags: tuple[str, ...] = ()


WORKS = {
    "rte": Work("glue/RTE/train.tsv", "glue/RTE/dev.tsv", rows=500),
    "german": Work("sib200/deu_Latn/train.tsv", "sib200/deu_Latn/test.tsv"),
    "spanish": Work("sib200/spa_Latn/train.tsv", "sib200/spa_Latn/test.tsv"),
    "chinese": Work("sib200/zho_Hans/train.tsv", "sib200/zho_Hans/test.tsv"),
    "policyqa": Work("policyqa/dev.json", "policyqa/test.json", "f1", 300, 500),
    "wnut17": Work("wnut17/wnut17train.conll", "wnut17/emerging.test.annotated", "f1"),
    "chinese-ner": Work(
        "uner_chinese/zh_gsdsimp-ud-train.iob2", "uner_chinese/zh_gsdsimp-ud-test.iob2", "f1"
    ),
    "banking77": Work("banking77/train.csv", "banking77/test.csv"),
    "ag-news": Work("ag_news"),
    "sst2": Work("glue/SST-2/train.tsv", "glue/SST-2/dev.tsv", rows=500),
    "bbc": Work("bbc/train.csv", "bbc/test.csv", change=after_filler, flags=("--epochs=2",)),
}
FLAGS = {"auto": [], "budget": ["--budget=10"], "released": []}


def write_rows(work: Work, file: Path, size: int | None, data: Path, path: Path) -> Rows:
    rows = [row for chunk in convert(str(file), ConvertOptions()) for row in chunk]
    rows = work.change(random.Random(0).sample(rows, size) if size else rows, data)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return rows


def with_trainer(work: Work, rows: Rows, test: Rows, folder: Path) -> tuple[Measured, float]:
    """Train three epochs of 16 rows, grouped by length, and return the run with its score."""
    settings = f"--model={MINILM}", "--epochs=3", "--lr=1e-4", "--batch-size=16"
    if work.metric == "accuracy":
        files = [as_csv(x, folder / name) for x, name in ((rows, "train.csv"), (test, "test.csv"))]
        run = trainer(files[0], "--test", files[1], *settings, "--grouped")
        return run, run.result["accuracy"]
    task, out = "tag" if "tags" in rows[0] else "qa", folder / "trainer"
    settings += f"--task={task}", "--precision=fp32", f"--out={out}"
    run = script("trainer_tasks.py", folder / "train.jsonl", *settings)
    return run, snugfit("evaluate", out, folder / "test.jsonl").result["metrics"][work.metric]


def as_csv(rows: Rows, path: Path) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def measure(name: str, sides: Iterable[str], data: Path, folder: Path) -> None:
    work = WORKS[name]
    files = (
        (data / work.train, data / work.test)
        if work.test
        else write_corpus(work.train, data, folder)
    )
    rows = write_rows(work, files[0], work.rows, data, folder / "train.jsonl")
    test = write_rows(work, files[1], work.test_rows, data, folder / "test.jsonl")
    for side in sides:
        if side == "trainer":
            run, score = with_trainer(work, rows, test, folder)
        else:
            flags, command = (
                (*FLAGS[side], *work.flags),
                released if side == "released" else snugfit,
            )
            run = command("train", folder / "train.jsonl", "--out", folder / side, *flags)
            scored = command("evaluate", folder / side, folder / "test.jsonl")
            score = scored.result["metrics"][work.metric]
        start, times = run.result.get("model", MINILM), (run.seconds, run.processor_seconds)
        cells = name, side, start, f"{work.metric} {score:.3f}", *(f"{x:.0f}" for x in times)
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> None:
    sides = [*FLAGS, "trainer"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WORKS), help=", ".join(WORKS))
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--out", type=Path, help="keep the runs here")
    args = parser.parse_args()
    for start in STARTS:
        download_model(start.name)
    print(f"| Work | Side | Start | Score | Seconds | Processor seconds |\n{'|---' * 6}|")
    for name in args.names:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(args.out or temporary, name)
            folder.mkdir(parents=True, exist_ok=True)
            measure(name, args.sides, args.data, folder)


if __name__ == "__main__":
    main()
