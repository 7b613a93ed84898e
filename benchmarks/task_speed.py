"""Tagging, answering and writing against the length-grouped Trainer, and scoring SQuAD, in fp32.

Run it on an otherwise idle machine. It prints Markdown tables.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import fmean

from measure import DATA, download_model, script, snugfit
from task_data import DISTILBERT_SQUAD, MINILM, T5, TRAINING_FILES, write_sample

CASES = {"tag": (MINILM, 1280), "qa": (MINILM, 384), "seq2seq": (T5, 480)}  # with their rows
QUESTIONS = 400


def steps(task: str, data: Path, folder: Path, rounds: int) -> None:
    """One epoch in batches of 16, so that both sides do the same work."""
    model, size = CASES[task]
    download_model(model)
    rows = write_sample(data / TRAINING_FILES[task], size, folder)
    same = rows, "--task", task, "--model", model, "--epochs=1", "--batch-size=16", "--lr=1e-4"
    same += ("--precision=fp32",)
    own = "train", *same, "--out", folder / "ours", "--eval-share=0", "--device=cpu", "--overwrite"
    # A shared machine's speed drifts, so the two sides take turns.
    turns = [
        (snugfit(*own), script("trainer_tasks.py", *same, "--out", folder / "peer"))
        for _ in range(rounds)
    ]
    ours, peer = zip(*turns, strict=True)
    loops = [fmean(run.result["train_seconds"] for run in side) for side in (ours, peer)]
    wholes = [fmean(run.seconds for run in side) for side in (ours, peer)]
    print(
        f"| {task}, {ours[0].result['steps']} and {peer[0].result['steps']} steps "
        f"| {loops[0]:.1f} | {loops[1]:.1f} | {loops[1] / loops[0]:.2f} "
        f"| {wholes[1] / wholes[0]:.2f} |",
        flush=True,
    )


def scoring(data: Path, folder: Path) -> None:
    download_model(DISTILBERT_SQUAD)
    rows = write_sample(data / "squad/dev-v1.1.json", QUESTIONS, folder)
    ours = snugfit("evaluate", DISTILBERT_SQUAD, rows, "--device=cpu")
    peer = script("squad_loop.py", DISTILBERT_SQUAD, rows)
    scores = " and ".join(f"{run.result['metrics']['f1']:.4f}" for run in (ours, peer))
    print(
        f"| Scoring {QUESTIONS} questions, F1 {scores} | {ours.seconds:.1f} | {peer.seconds:.1f} "
        f"| | {peer.seconds / ours.seconds:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[*CASES, "scoring"])
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    print(f"| Work | snugfit, s | Peer, s | Ratio of steps | Of whole processes |\n{'|---' * 5}|")
    for name in args.cases:
        with tempfile.TemporaryDirectory() as folder:
            if name == "scoring":
                scoring(args.data, Path(folder))
            else:
                steps(name, args.data, Path(folder), args.rounds)


if __name__ == "__main__":
    main()
