"""How near each task's training comes to the processor's best matrix product, in fp32.

The peak is measured between the steps, since a shared machine's speed drifts. The last steps run
under torch's profiler instead, to show where the time goes. It prints a Markdown table.
"""

import argparse
import logging
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import flops
import torch
from measure import DATA
from task_data import MINILM, T5, TRAINING_FILES

import snugfit
from snugfit.engine.learner import Learner

BERT, TEXT = "google-bert/bert-base-uncased", "wikitext-2-raw/wiki.valid.raw"
CASES = {  # the file, the model, the rows in a batch, and the steps that are timed
    "banking77": ("banking77/train.csv", MINILM, 32, 20),
    "ag_news": ("ag_news/train_part_10k.tsv", MINILM, 32, 8),
    "rte": ("glue/RTE/train.tsv", MINILM, 32, 6),
    "regress": ("glue/STS-B/train.tsv", MINILM, 32, 10),
    "multilabel": ("goemotions/train.tsv", MINILM, 32, 16),
    "tag": (TRAINING_FILES["tag"], MINILM, 16, 16),
    "qa": (TRAINING_FILES["qa"], MINILM, 16, 5),
    "seq2seq": (TRAINING_FILES["seq2seq"], T5, 16, 5),
    "span": (TEXT, T5, 16, 4),
    "bert-base-banking77": ("banking77/train.csv", BERT, 32, 6),
    "bert-base-mlm": (TEXT, BERT, 16, 3),
}
_WARM, _PROFILED = 2, 1  # steps
_PARTS = {  # by words in the names of torch's operations, and of ours
    "Products": ("mm", "LinearInPlace"),
    "Attention": ("Attend", "attention", "softmax"),
    "Optimizer": ("adam",),
}


class Watcher:
    """Stands in for `Learner.step`. What the loop does between two steps counts as the second's."""

    def __init__(self, steps: int, predicts_tokens: bool) -> None:
        self.seconds: list[float] = []
        self.flops: list[float] = []
        self.peaks: list[float] = []
        self.parts: Counter[str] = Counter()
        self._steps, self._predicts_tokens = steps, predicts_tokens
        self._step, self._since = Learner.step, 0.0

    def step(self, learner: Any, examples: Any, *rest: Any) -> torch.Tensor:
        if len(self.seconds) == _WARM + self._steps:
            return self._profile(learner, examples, *rest)
        figures = self._step(learner, examples, *rest)
        self.seconds.append(time.perf_counter() - self._since)
        batch, config = learner.task.collate(examples).inputs, learner.model.hf_model.config
        self.flops.append(flops.of_step(config, batch, self._predicts_tokens))
        self.peaks.append(flops.rate_of_product(torch.device("cpu"), torch.float32, 1152, 4))
        self._since = time.perf_counter()
        return figures

    def _profile(self, *arguments: Any) -> torch.Tensor:
        with torch.profiler.profile() as profile:
            figures = self._step(*arguments)
        for event in profile.key_averages():
            parts = (part for part, words in _PARTS.items() if any(w in event.key for w in words))
            self.parts[next(parts, "Rest")] += event.self_cpu_time_total
        return figures


def watch(case: str, data: Path, out: str) -> Watcher:
    name, model, rows, steps = CASES[case]
    watcher = Watcher(steps, predicts_tokens=name == TEXT)
    options = {"model": model, "batch_size": rows, "max_steps": _WARM + steps + _PROFILED}
    options |= {"precision": "fp32", "device": "cpu", "eval_share": 0}
    with patch.object(Learner, "step", lambda *arguments: watcher.step(*arguments)):
        if name == TEXT:
            snugfit.pretrain(data / name, out, max_length=128, **options)
        else:
            snugfit.train(data / name, out, warm_start=False, **options)
    return watcher


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    logging.getLogger("snugfit").setLevel(logging.ERROR)
    parts = [*_PARTS, "Rest"]
    print(f"| Case | GFLOP/s | Peak | Utilisation | {' | '.join(parts)} |\n{'|---' * 8}|")
    for case in args.cases:
        with tempfile.TemporaryDirectory() as out:
            seen = watch(case, args.data, out)
        rate, peak = sum(seen.flops[_WARM:]) / sum(seen.seconds[_WARM:]), fmean(seen.peaks)
        shares = " | ".join(f"{seen.parts[part] / seen.parts.total():.0%}" for part in parts)
        figures = f"{rate / 1e9:.0f} | {peak / 1e9:.0f} | {rate / peak:.0%}"
        print(f"| {case} | {figures} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
