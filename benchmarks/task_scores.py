"""Real runs of each task, for comparing with published scores and with the Trainer's."""

import argparse
import tempfile
from pathlib import Path

from measure import DATA, Measured, download_model, script, snugfit
from task_data import DISTILBERT_SQUAD, MINILM, T5, TRAINING_FILES, write_sample

BERT, DISTILBERT = "google-bert/bert-base-uncased", "distilbert/distilbert-base-uncased"
# The model, the data and the metric.
CHECKPOINTS = {
    "sst2-checkpoint": (f"{DISTILBERT}-finetuned-sst-2-english", "glue/SST-2", "accuracy"),
    "squad-checkpoint": (DISTILBERT_SQUAD, "squad/dev-v1.1.json", "f1"),
}
# The same, and the test file. Each folder has a dev file, which is scored where there is no other.
RUNS = {
    "cola": (BERT, "glue/CoLA", "matthews", None),
    "mrpc": (DISTILBERT, "glue/MRPC", "f1", None),
    "stsb": (DISTILBERT, "glue/STS-B", "spearman", None),
    "goemotions": (MINILM, "goemotions", "macro_f1", "test.tsv"),
    "wnut17": ("distilbert/distilroberta-base", "wnut17", "f1", "emerging.test.annotated"),
}
# Fewer epochs than the default, to save time.
FLAGS = {"cola": "--epochs=2", "mrpc": "--epochs=1 --batch-size=16", "stsb": "--epochs=2"}
# The task, its rows to train on, the settings of both sides, the test file and its rows.
AGAINST_TRAINER = {
    "squad": ("qa", 2000, f"--model {MINILM} --lr 1e-4", "squad/dev-v1.1.json", 1500),
    "e2e": ("seq2seq", 1000, f"--model {T5} --lr 3e-4", "e2e_nlg/testset_w_refs.csv", None),
}


def show(name: str, timed: Measured, scored: Measured, *metrics: str) -> None:
    scores = ", ".join(f"{metric} {scored.result['metrics'][metric]:.4f}" for metric in metrics)
    print(f"| {name} | {timed.processor_seconds / 60:.1f} | {scores} |", flush=True)


def checkpoint(name: str, data: Path, _folder: Path) -> None:
    model, file, metric = CHECKPOINTS[name]
    download_model(model)
    run = snugfit("evaluate", model, data / file)
    show(name, run, run, metric)


def with_defaults(name: str, data: Path, folder: Path) -> None:
    model, files, metric, test = RUNS[name]
    flags = FLAGS.get(name, "").split()
    download_model(model)
    run = snugfit("train", data / files, "--model", model, "--out", folder, *flags)
    show(f"{name}, dev", run, run, metric)
    if test:
        show(f"{name}, test", run, snugfit("evaluate", folder, data / files / test), metric)


def against_trainer(name: str, data: Path, folder: Path) -> None:
    """One epoch on each side. `snugfit evaluate` scores both models."""
    task, size, settings, test, test_size = AGAINST_TRAINER[name]
    download_model(settings.split()[1])
    rows = write_sample(data / TRAINING_FILES[task], size, folder)
    test_rows = write_sample(data / test, test_size, folder)
    same = rows, "--task", task, *settings.split(), "--epochs=1", "--batch-size=16"
    same += ("--precision=fp32",)
    metrics = ("f1", "exact_match") if task == "qa" else ("bleu", "rouge_l")
    for side in ("snugfit", "Trainer"):
        if side == "snugfit":
            run = snugfit("train", *same, "--out", folder / side, "--eval-share=0")
        else:
            run = script("trainer_tasks.py", *same, "--out", folder / side)
        limit = ["--max-new-tokens=100"] * (task == "seq2seq")
        scored = snugfit("evaluate", folder / side, test_rows, *limit)
        show(f"{name}, {side}", run, scored, *metrics)


def main() -> None:
    parts = dict.fromkeys(CHECKPOINTS, checkpoint) | dict.fromkeys(RUNS, with_defaults)
    parts |= dict.fromkeys(AGAINST_TRAINER, against_trainer)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(parts), help=", ".join(parts))
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--out", type=Path, help="keep the runs here, so that they can resume")
    args = parser.parse_args()
    print(f"| Run | Processor minutes | Score |\n{'|---' * 3}|")
    for name in args.names:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(args.out or temporary, name)
            folder.mkdir(parents=True, exist_ok=True)
            parts[name](name, args.data, folder)


if __name__ == "__main__":
    main()
