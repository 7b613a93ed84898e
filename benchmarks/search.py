"""Search models beside sentence-transformers: training, embedding, and a large batch's memory.

Run it on an otherwise idle machine. Each part prints a Markdown table. `snugfit evaluate` scores
the models of both sides, on the test files.
"""

import argparse
import csv
import random
import tempfile
from functools import partial
from pathlib import Path

from measure import DATA, download_model, script, snugfit
from search_peer import read

EMBEDDER, RERANKER = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
# The task, the start, and the learning rate that both sides get.
SETS = {"medquad": ("embed", EMBEDDER, 5e-5), "trec_qa": ("rank", RERANKER, 2e-5)}
ON_CPU = "--device=cpu", "--precision=fp32"


def table(*names: str) -> None:
    print(f"\n| {' | '.join(names)} |\n{'|---' * len(names)}|")


def line(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def scores(model: object, task: str, file: Path) -> list[str]:
    metrics = snugfit("evaluate", model, file, "--task", task)
    return [f"{metrics.result['metrics'][name]:.4f}" for name in ("ndcg_10", "map")]


def epoch(side: str, name: str, data: Path, folder: Path) -> None:
    task, model, lr = SETS[name]
    file, same = data / name / "train.csv", ("--model", model, "--lr", lr, "--out")
    own = "--task", task, "--epochs=1", "--batch-size=32", "--eval-share=0", *ON_CPU
    if side == "peer":
        run = script("search_peer.py", task, file, *same, folder / side)
    else:
        run = snugfit("train", file, *own, *same, folder / side)
    table(f"One epoch of {name}", "Seconds", "Peak memory, MB", "ndcg_10", "map")
    figures = f"{run.seconds:.0f}", f"{run.peak_megabytes:,.0f}"
    line(side, *figures, *scores(folder / side, task, data / name / "test.csv"))


def no_flags(name: str, data: Path, folder: Path) -> None:
    task, test = SETS[name][0], data / name / "test.csv"
    run = snugfit("train", data / name / "train.csv", "--task", task, "--out", folder / "run")
    table(f"No flags on {name}", "Seconds", "ndcg_10", "map")
    line("The start", "", *scores(run.result["model"], task, test))
    line("Trained", f"{run.seconds:.0f}", *scores(folder / "run", task, test))


def write(path: Path, names: list[str], rows: list[list[str]]) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([names, *rows])
    return path


def mixed_texts(data: Path) -> list[str]:
    """10,000 texts, shuffled: short questions, sentences, news items and long answers."""
    with (data / "ag_news/test.csv").open(encoding="utf-8", newline="") as file:
        news = [f"{title}. {text}" for _, title, text in csv.reader(file)]
    parts = [
        ([row["text"] for row in read(data / "banking77/train.csv")], 4000),
        ([row["atext"] for row in read(data / "trec_qa/train.csv")], 2500),
        (news, 2500),
        ([row["answer"] for row in read(data / "medquad/train.csv")], 1000),
    ]
    rng = random.Random(0)
    texts = [text for part, count in parts for text in rng.sample(sorted(set(part)), count)]
    return rng.sample(texts, len(texts))


def embedding(data: Path, folder: Path) -> None:
    texts = write(folder / "texts.csv", ["text"], [[text] for text in mixed_texts(data)])
    out, int8 = ("--out", folder / "vectors.npy"), folder / "int8"
    snugfit("export", EMBEDDER, "--int8", "--out", int8)
    sides = {
        "`encode`": partial(script, "search_peer.py", "encode", texts, "--model", EMBEDDER, *out),
        "`predict`": partial(snugfit, "predict", EMBEDDER, texts, *out, "--overwrite", *ON_CPU),
        "`predict`, int8 export": partial(snugfit, "predict", int8, texts, *out, "--overwrite"),
    }
    table("10,000 texts", "Seconds", "Peak memory, MB")
    for side, embed in sides.items():
        line(side, f"{(run := embed()).seconds:.1f}", f"{run.peak_megabytes:,.0f}")
    table("MedQuAD", "ndcg_10", "map")
    for side, model in {"The model": EMBEDDER, "int8": int8}.items():
        line(side, *scores(model, "embed", data / "medquad/test.csv"))


def memory(data: Path, folder: Path) -> None:
    """Short texts are the hard case, since a batch of 32 then needs so little."""
    file = data / "banking77/test.csv"
    train = partial(snugfit, "train", file, "--task=embed", "--eval-share=0", *ON_CPU)
    table("Batch", "Peak memory, MB")
    for size, steps in (32, 3), (1024, 1):
        run = train(f"--batch-size={size}", f"--max-steps={steps}", "--out", folder / str(size))
        line(size, f"{run.peak_megabytes:,.0f}")


def main() -> None:
    parts = {f"{name}:{x}": partial(epoch, x, name) for name in SETS for x in ("snugfit", "peer")}
    parts |= {f"{name}:no-flags": partial(no_flags, name) for name in SETS}
    parts |= {"embedding": partial(embedding), "memory": partial(memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    given = parser.parse_args()
    for model in (EMBEDDER, RERANKER):
        download_model(model)
    for name in given.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](given.data, Path(folder))


if __name__ == "__main__":
    main()
