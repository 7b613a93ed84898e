"""Writing with t5-small: the model and its exports against the stock `generate`.

Run it on an otherwise idle machine. It prints a Markdown table for each data set. E2E NLG gets a
briefly fine-tuned model, and DialogSum the published one with its "summarize: " prefix. Times are
those of whole processes. "After start-up" leaves out the time that a side takes for one token.
"""

import argparse
import json
import random
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import fmean

from measure import DATA, download_model, released, script, snugfit
from task_data import T5

from snugfit import read_table
from snugfit.tasks.metrics.text_scores import text_metric_state, text_metrics

PEER = "Stock `generate`"
ROWS = {"e2e": 256, "dialogsum": 128}
LIMIT = 128  # new tokens


def references_by_text(case: str, data: Path) -> dict[str, list[str]]:
    found = defaultdict(list)
    if case == "e2e":
        for row in read_table(data / "e2e_nlg/testset_w_refs.csv"):
            found[row["mr"]].append(row["ref"])
    else:
        for row in read_table(data / "dialogsum/dialogsum.test.jsonl"):
            found[f"summarize: {row['dialogue']}"] += [row[f"summary{n}"] for n in (1, 2, 3)]
    return found


def prepare(case: str, data: Path, folder: Path) -> Path | str:
    """Make the model and its exports, unless they are there. Return the model."""
    model = folder / "model" if case == "e2e" else T5
    if case == "e2e" and not (folder / "model").exists():
        brief = "--max-steps=40", "--batch-size=16", "--lr=1e-3", "--eval-share=0"
        snugfit("train", data / "e2e_nlg/devset.csv", "--model", T5, "--out", model, *brief)
    for name, flags in ("fp32", []), ("int8", ["--int8"]):
        if not (folder / name).exists():
            snugfit("export", model, "--out", folder / name, *flags)
    return model


def write_texts(path: Path, texts: list[str]) -> Path:
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts), encoding="utf-8")
    return path


def compare(case: str, args: argparse.Namespace, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model, references = prepare(case, args.data, folder), references_by_text(case, args.data)
    sample = random.Random(0).sample(list(references), args.rows or ROWS[case])
    texts, out = write_texts(folder / "texts.jsonl", sample), folder / "written.jsonl"
    one = write_texts(folder / "one.jsonl", ["Hello."])
    ours = "predict", "--overwrite", "--device=cpu"
    sides = {
        PEER: partial(script, "generate_peer.py", model),
        "`predict`, released": partial(released, *ours, model),
        "`predict`": partial(snugfit, *ours, model),
        "`predict`, export": partial(snugfit, *ours, folder / "fp32"),
        "`predict`, int8 export": partial(snugfit, *ours, folder / "int8"),
    }
    runs, starts, written = defaultdict(list), defaultdict(list), {}
    for name in list(sides) * args.rounds:  # a shared machine's speed drifts, so they take turns
        run = partial(sides[name], "--out", out, "--beams", args.beams)
        starts[name].append(run(one, "--max-new-tokens=1").seconds)
        runs[name].append(run(texts, f"--max-new-tokens={LIMIT}"))
        written[name] = [json.loads(line)["text"] for line in out.read_bytes().splitlines()]

    whole = {name: fmean(run.seconds for run in runs[name]) for name in sides}
    after = {name: whole[name] - fmean(starts[name]) for name in sides}
    print(
        f"\n| {case}, {len(sample)} rows, --beams {args.beams} | Seconds | Lead | After start-up "
        f"| Lead | Peak memory, MB | Equal texts | ROUGE-L |\n{'|---' * 8}|"
    )
    for name in sides:
        equal = fmean(a == b for a, b in zip(written[name], written[PEER], strict=True))
        scores = text_metrics(text_metric_state(written[name], [references[x] for x in sample]))
        print(
            f"| {name} | {whole[name]:.1f} | {whole[PEER] / whole[name]:.2f} | {after[name]:.1f} "
            f"| {after[PEER] / after[name]:.2f} | {runs[name][-1].peak_megabytes:,.0f} "
            f"| {equal:.1%} | {scores['rouge_l']:.4f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(ROWS))
    parser.add_argument("--rows", type=int, help=f"by default {ROWS}")
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models and exports")
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    download_model(T5)
    with tempfile.TemporaryDirectory() as folder:
        for case in args.cases:
            compare(case, args, (args.keep or Path(folder)) / case)


if __name__ == "__main__":
    main()
