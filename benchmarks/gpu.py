"""`snugfit train` and `pretrain` against the Hugging Face Trainer at its best, on BERT-base.

It needs no network and no data: weights and words are random. Each side runs in a process of its
own, and is timed over the same steps, after a warm-up that takes in any compiling. It prints a
Markdown table. With `--device cpu` everything is tiny, and only shows that the script works.
"""

import argparse
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that no import starts CUDA before a fork
# One card, or the Trainer would spread a larger batch over all of them.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

import flops
import torch
import trainer_gpu
import transformers
from gpu_work import Work, write_inputs

import snugfit

_TINY = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
_TINY |= {"intermediate_size": 64, "vocab_size": 200}


class Timing(NamedTuple):
    steps: float  # seconds in the timed steps
    whole: float  # seconds from the call to the saved model
    gigabytes: float  # the most that torch held on the GPU


def run_snugfit(work: Work, mark: Callable[[int], None]) -> None:
    """With default settings, but for the run's size and that neither side validates."""
    command = snugfit.pretrain if work.is_masked else snugfit.train
    command(
        work.data,
        work.folder / f"snugfit-{work.name}",
        model=work.model,
        max_steps=work.steps,
        batch_size=work.rows,
        eval_share=0,
        device=work.device,
        on_log=lambda line: mark(line["step"]),
    )


def timed(side: Callable[..., None], work: Work, *settings: Any) -> Timing:
    """Run a side, which calls `mark(step)` after at least every tenth step."""
    multiprocessing.set_start_method("fork", force=True)  # for the peer's data loaders
    os.dup2(2, 1)  # the Trainer prints its log
    marks, device, started = {}, torch.device(work.device), time.perf_counter()

    def mark(step: int) -> None:
        if step in (work.warm_up, work.steps):
            marks[step] = flops.now(device)

    side(work, mark, *settings)
    held = torch.cuda.max_memory_reserved() / 1e9 if device.type == "cuda" else 0.0
    return Timing(marks[work.steps] - marks[work.warm_up], time.perf_counter() - started, held)


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Forked, so that nothing is imported again. This process never starts CUDA."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def describe(device: str) -> tuple[str, float]:
    """The device's name, and its FLOPs a second in a large 16-bit product."""
    name, size = (torch.cuda.get_device_name(), 8192) if device == "cuda" else ("CPU", 64)
    return name, flops.rate_of_product(torch.device(device), trainer_gpu.half(device), size, 50)


def compare(work: Work, peak: float) -> list[str]:
    timings = {"snugfit": in_own_process(timed, run_snugfit, work)}
    for name, settings in trainer_gpu.variants(work).items():
        try:
            timings[name] = in_own_process(timed, trainer_gpu.run, work, settings)
        except torch.OutOfMemoryError:
            print(f"{work.name}: {name} ran out of memory. Try a lower --rows.")
    peers = (timing.steps for name, timing in timings.items() if name != "snugfit")
    best = min(peers, default=math.nan)
    tokens, arithmetic = (x * (work.steps - work.warm_up) for x in work.mean_step())
    return [
        f"| {work.name} | {name} | {tokens / seconds:,.0f} | {best / seconds:.2f} "
        f"| {arithmetic / seconds / peak:.0%} | {held:.1f} | {whole:.0f} |"
        for name, (seconds, whole, held) in timings.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rows", type=int, default=256, help="in a pre-training step")
    args = parser.parse_args()
    config = transformers.BertConfig(**_TINY if args.device == "cpu" else {})
    name, peak = in_own_process(describe, args.device)
    with tempfile.TemporaryDirectory() as folder:
        # Every side starts with nothing tokenized and nothing compiled.
        for cache in ("SNUGFIT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[cache] = str(Path(folder, cache))
        shared = Path(folder), config, args.device
        works = [Work(*shared, False, 32, 200, 600), Work(*shared, True, args.rows, 20, 60)]
        if args.device == "cpu":
            works = [replace(work, rows=2, warm_up=10, steps=20) for work in works]
        in_own_process(write_inputs, works)
        rows = [row for work in works for row in compare(work, peak)]
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    print(f"{name}, {versions}. The peak is {peak / 1e12:.3g} TFLOP/s.\n")
    print("| Work | Side | Tokens a second | Ratio | Utilisation | Peak, GB | Whole run, s |")
    print("|---" * 7 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
