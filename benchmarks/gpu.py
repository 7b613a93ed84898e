"""BERT-base's training steps on a GPU, in bf16, against the stock model at its best.

It needs no network and no data: weights and tokens are random. The peer takes the Trainer's step
(SDPA, batches grouped by length, `torch.compile`, clipping, fused AdamW) without its bookkeeping.
Neither side has attention dropout. Compilation is timed apart. It prints a Markdown table.
"""

import argparse
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import flops
import numpy as np
import torch
import transformers
from transformers.trainer_pt_utils import get_length_grouped_indices

from snugfit.core.examples import Examples, Ragged
from snugfit.engine.device import Device, choose_device
from snugfit.engine.learner import Learner
from snugfit.engine.optimizer import Optimizer
from snugfit.engine.updates import OptimizerSettings
from snugfit.models.classifier import wrap_classifier
from snugfit.models.compiled import compiling
from snugfit.models.language import LanguageModel
from snugfit.tasks.classify import Classify
from snugfit.tasks.language import HiddenTokens

_LR, _LENGTH, _MASKS = 1e-5, 128, 19
_SMALL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
_SMALL |= {"intermediate_size": 128, "vocab_size": 1000}


def draw(rows: int, vocabulary: int, masked: bool) -> Examples:
    """Full rows with masks, or labelled ones as uneven as news items: 45 tokens at the median."""
    rng = np.random.default_rng(0)
    uneven = rng.lognormal(np.log(45), 0.4, rows).clip(4, 256).astype(int)
    lengths = [_LENGTH] * rows if masked else uneven
    columns = {"tokens": [rng.integers(1, vocabulary, length) for length in lengths]}
    if masked:
        columns["positions"] = [np.sort(rng.permutation(_LENGTH)[:_MASKS]) for _ in lengths]
        columns["targets"] = list(rng.integers(1, vocabulary, (rows, _MASKS)))
    else:
        columns["class"] = list(rng.integers(0, 2, (rows, 1)))
    return Examples({name: Ragged.from_rows(values, np.int32) for name, values in columns.items()})


def stock_model(config: Any, masked: bool, device: Device) -> Any:
    kind = "AutoModelForMaskedLM" if masked else "AutoModelForSequenceClassification"
    model = getattr(transformers, kind).from_config(config, attn_implementation="sdpa")
    return model.to(device.where).train()


def our_learner(model: Any, masked: bool, device: Device) -> Learner:
    optimizer = Optimizer(model, OptimizerSettings())
    if masked:  # only scoring reads a vocabulary
        return Learner(LanguageModel(model), HiddenTokens(None), optimizer, device)
    return Learner(wrap_classifier(model), Classify(("a", "b")), optimizer, device)


def padded(examples: Examples) -> dict[str, torch.Tensor]:
    lengths = examples["tokens"].lengths
    real = np.arange(lengths.max()) < lengths[:, None]
    ids, labels = np.zeros(real.shape, np.int64), np.full(real.shape, -100)
    ids[real] = examples["tokens"].values
    if "class" in examples.columns:
        arrays = {"labels": examples["class"].values, "attention_mask": real}
    else:  # no mask, which lets SDPA take its flash kernel
        places, targets = (examples[n].values.reshape(-1, _MASKS) for n in ("positions", "targets"))
        np.put_along_axis(labels, places, targets, 1)
        arrays = {"labels": labels}
    return {name: torch.from_numpy(x).long() for name, x in (arrays | {"input_ids": ids}).items()}


def peer_step(model: Any, device: Device, compiled: bool) -> Callable[[Any], None]:
    optimizer = torch.optim.AdamW(model.parameters(), _LR, fused=True)
    forward = torch.compile(model) if compiled else model

    def step(batch: dict[str, torch.Tensor]) -> None:
        inputs = {name: x.to(device.where, non_blocking=True) for name, x in batch.items()}
        with device.autocast():
            loss = forward(**inputs).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def timed(step: Callable[[Any], Any], batches: list[Any], device: Device) -> tuple[float, float]:
    """Seconds to warm up, and for a pass after that. A CUDA graph is recorded on its second use."""
    started = time.perf_counter()
    for _ in range(3):
        last = flops.now(device.where)
        for batch in batches:
            step(batch)
    return last - started, flops.now(device.where) - last


def compare(config: Any, masked: bool, rows: int, steps: int, device: Device, peak: float) -> None:
    examples = draw(rows * steps, config.vocab_size, masked)
    ours = [examples.take(part) for part in np.arange(len(examples)).reshape(steps, rows)]
    grouped = get_length_grouped_indices(examples["tokens"].lengths.tolist(), rows)
    theirs = [padded(examples.take(part)) for part in np.reshape(grouped, (steps, rows))]
    on_gpu, times = device.where.type == "cuda", {}
    theirs = [{k: x.pin_memory() if on_gpu else x for k, x in each.items()} for each in theirs]
    learner = our_learner(stock_model(config, masked, device), masked, device)
    for compiled in (False, True)[: 1 + on_gpu]:
        how = ", compiled" * compiled
        with ExitStack() as stack:
            if compiled:
                with device.autocast():
                    stack.enter_context(compiling(learner.model))
            times[f"snugfit{how}"] = timed(lambda x: learner.step(x, _LR, 0), ours, device)
        peer = peer_step(stock_model(config, masked, device), device, compiled)
        times[f"Stock{how}"] = timed(peer, theirs, device)

    work = sum(flops.of_step(config, learner.task.collate(x).inputs, masked) for x in ours)
    best = min(seconds for name, (_, seconds) in times.items() if name.startswith("Stock"))
    for name, (warming, seconds) in times.items():
        print(
            f"| {'Masked LM' if masked else 'Fine-tuning'}, {rows} rows | {name} | {warming:.0f} "
            f"| {examples.tokens / seconds:,.0f} | {best / seconds:.2f} "
            f"| {work / seconds / peak:.0%} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the script")
    args = parser.parse_args()
    device = choose_device("auto" if args.small else "cuda", "bf16", None, training=True)
    config = transformers.BertConfig(attention_probs_dropout_prob=0, **_SMALL if args.small else {})
    size, fewer = (128, 16) if args.small else (8192, 1)
    peak = flops.rate_of_product(device.where, torch.bfloat16, size, 50)
    print(f"The peak on {device} is {peak / 1e12:.3g} TFLOP/s.\n")
    print("| Work | Side | Warm-up, s | Tokens a second | Times the best stock | Utilisation |")
    print(f"{'|---' * 6}|")
    compare(config, False, 32 // fewer, args.steps, device, peak)
    compare(config, True, 256 // fewer, args.steps, device, peak)


if __name__ == "__main__":
    main()
