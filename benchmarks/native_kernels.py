"""What each native CPU kernel gives a whole fp32 training step.

Every batch is trained on once with all the kernels, once without each and once without any, in an
order that rotates, so that a machine's drift falls on all alike. It prints a Markdown table of how
much longer a step takes without a kernel: the median over the batches.
"""

import argparse
import inspect
import logging
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any
from unittest.mock import patch

import torch
from measure import DATA
from utilisation import CASES, TEXT

import snugfit
from snugfit.engine.learner import Learner
from snugfit.models.ops.native import gate

# By the function that asks `gate.suits` whether to use it.
_KERNELS = {"Attention": "__init__", "Products": "suits_product"}
_OFF = {"Nothing": (), **{name: (asker,) for name, asker in _KERNELS.items()}}
_OFF |= {"All": tuple(_KERNELS.values())}
# Pre-training narrow models, where the least of a step is matrix products.
_NEW_MODELS = {size: (TEXT, size, 16, 15) for size in ("tiny", "mini")}


def time_steps(case: str, data: Path, out: str) -> dict[str, list[float]]:
    """The seconds of each step but the first, by what was turned off."""
    file, model, rows, steps = (CASES | _NEW_MODELS)[case]
    step, suits, seconds = Learner.step, gate.suits, defaultdict[str, list[float]](list)

    def without(off: tuple[str, ...]) -> Any:
        return lambda x: inspect.currentframe().f_back.f_code.co_name not in off and suits(x)

    def each_way(*arguments: Any) -> torch.Tensor:
        names, turn = list(_OFF), len(seconds["All"]) % len(_OFF)
        for name in names[turn:] + names[:turn]:
            with patch.object(gate, "suits", without(_OFF[name])):
                started = time.perf_counter()
                figures = step(*arguments)
                seconds[name].append(time.perf_counter() - started)
        return figures

    options = {"batch_size": rows, "max_steps": 1 + 2 * max(steps, len(_OFF)), "eval_share": 0}
    options |= {"precision": "fp32", "device": "cpu"}
    with patch.object(Learner, "step", each_way):
        if case in _NEW_MODELS:
            snugfit.pretrain(data / file, out, arch="bert", size=model, **options)
        else:
            snugfit.train(data / file, out, model=model, warm_start=False, **options)
    return {name: times[1:] for name, times in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["banking77", "qa", *_NEW_MODELS])
    parser.add_argument("--data", type=Path, default=DATA)
    args = parser.parse_args()
    logging.getLogger("snugfit").setLevel(logging.ERROR)
    _, *names = _OFF
    print(f"| Case | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for case in args.cases:
        with tempfile.TemporaryDirectory() as out:
            seconds = time_steps(case, args.data, out)
        pairs = (zip(seconds[name], seconds["Nothing"], strict=True) for name in names)
        losses = (median(off / on for off, on in each) - 1 for each in pairs)
        print(f"| {case} | {' | '.join(f'{loss:+.0%}' for loss in losses)} |", flush=True)


if __name__ == "__main__":
    main()
