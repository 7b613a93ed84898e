"""What each native CPU kernel gives a whole fp32 training step.

Every batch is trained on twice, with the kernel and without, in an order that alternates, so that a
machine's drift falls on both alike. Each side meets a batch only once, since torch's own operations
are slower on a shape that is new to them. It prints how much longer the steps take without.
"""

import argparse
import inspect
import logging
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from measure import DATA
from utilisation import CASES, TEXT

import snugfit
from snugfit.core.tuning import tune_process
from snugfit.engine.learner import Learner
from snugfit.models.ops.native import gate

# By the function that asks `gate.suits` whether to use it.
_KERNELS = {"GELU": "activate", "Attention": "__init__", "Products": "suits_product"}
# Pre-training narrow models, where the least of a step is matrix products.
_NEW_MODELS = {size: (TEXT, size, 16, 15) for size in ("tiny", "mini")}


def slowdown(case: str, kernel: str, data: Path, seed: int) -> float:
    """Return the time of all steps but the first without a kernel, over their time with it."""
    file, model, rows, steps = (CASES | _NEW_MODELS)[case]
    step, suits, seconds = Learner.step, gate.suits, {True: [], False: []}

    def without(x: torch.Tensor) -> bool:
        return inspect.currentframe().f_back.f_code.co_name != _KERNELS[kernel] and suits(x)

    def both_ways(*arguments: Any) -> torch.Tensor:
        first = len(seconds[True]) % 2 == 0
        for is_on in (first, not first):
            with patch.object(gate, "suits", suits if is_on else without):
                started = time.perf_counter()
                figures = step(*arguments)
                seconds[is_on].append(time.perf_counter() - started)
        return figures

    options = {"batch_size": rows, "max_steps": 1 + 2 * steps, "eval_share": 0, "seed": seed}
    options |= {"precision": "fp32", "device": "cpu"}
    with patch.object(Learner, "step", both_ways), tempfile.TemporaryDirectory() as out:
        if case in _NEW_MODELS:
            snugfit.pretrain(data / file, out, arch="bert", size=model, **options)
        else:
            snugfit.train(data / file, out, model=model, warm_start=False, **options)
    return sum(seconds[False][1:]) / sum(seconds[True][1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["banking77", "qa", "mini"])
    parser.add_argument("--kernels", nargs="+", choices=_KERNELS, default=list(_KERNELS))
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    logging.getLogger("snugfit").setLevel(logging.ERROR)
    tune_process()  # as the command does
    print(f"| Case | {' | '.join(args.kernels)} |\n{'|---' * (len(args.kernels) + 1)}|")
    for case in args.cases:
        ratios = (slowdown(case, name, args.data, n) for n, name in enumerate(args.kernels))
        print(f"| {case} | {' | '.join(f'{ratio - 1:+.1%}' for ratio in ratios)} |", flush=True)


if __name__ == "__main__":
    main()
