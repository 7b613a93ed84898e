"""The default settings of pre-training, which docs/pretraining.md lists."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from snugfit.jobs.defaults import fine_tuning_lr
from snugfit.jobs.options import PretrainOptions

# Where a new model differs from the defaults that the options declare. None leaves it to the plan.
_TUNED: dict[str, Any] = {"optimizer": "muon", "adam_beta2": 0.98, "weight_decay": None}
# From these sizes the output layer is a small part of a step, so more targets cost little.
_MORE_MASKED = {"small": 0.3, "base": 0.3, "large": 0.3}
_SAFE_EPOCHS = 10
_FEWEST_STEPS, _SMALLEST_BATCH = 300, 8


def is_tuned(options: PretrainOptions) -> bool:
    """Return whether a run gets the defaults and the initial weights that were tuned here."""
    return bool(options.arch) and options.preset is None and options.optimizer != "lamb"


def with_defaults(
    options: PretrainOptions, given: Collection[str], earlier: Mapping[str, Any] | None
) -> PretrainOptions:
    """Fill in the tuned options that were not `given`, or those of the `earlier` run to resume."""
    values = dict(_TUNED) if is_tuned(options) else {}
    if values and options.arch != "t5" and options.size in _MORE_MASKED:
        values["mask_rate"] = _MORE_MASKED[options.size]
    if earlier and earlier["options"].get("arch"):
        values = {name: earlier["options"][name] for name in (*_TUNED, "mask_rate")}
        if "preset" not in earlier["options"]:  # which a recipe of its release did not name either
            options = replace(options, preset=None)
    return replace(options, **{name: x for name, x in values.items() if name not in given})


def usual_batch_size(options: PretrainOptions, tokens: int) -> int:
    return options.batch_size or (32 if tokens < 10**8 else 256)


def most_examples(options: PretrainOptions, rows: int, batch_size: int) -> int:
    """Return how many examples a phase takes, unless a budget cuts it short."""
    limits = [] if options.max_steps is None else [options.max_steps * batch_size]
    if options.epochs is not None:
        limits.append(math.ceil(round(options.epochs * rows, 6)))
    steps, most = (10_000, 20 if is_tuned(options) else 40) if options.arch else (1000, 10)
    epochs = 40 if options.budget else min(math.ceil(steps * batch_size / rows), most)
    return min(limits, default=rows * epochs)


def batch_size(options: PretrainOptions, usual: int, examples: int) -> int:
    """Halve the batch of a run that would have few steps, unless the user counted in steps."""
    size = usual
    if is_tuned(options) and options.batch_size is None and options.max_steps is None:
        while size > _SMALLEST_BATCH and examples < _FEWEST_STEPS * size:
            size //= 2
    return size


def lr(options: PretrainOptions, config: Any, steps: int) -> float:
    if options.lr is not None:
        return options.lr
    if is_tuned(options):
        return _tuned_lr(options, config, steps)
    if options.optimizer == "lamb":  # whose step is a share of each tensor's size
        return 2e-3 if options.arch else 5e-4
    if config.is_encoder_decoder:  # T5's weights start far larger than BERT's
        return 1e-3 if options.arch else 3e-4
    if not options.arch:
        return fine_tuning_lr(config)
    # 1e-3 for 4 layers of width 256, down to BERT-base's 1e-4.
    scale = (256 / config.hidden_size) ** 1.5 * math.sqrt(4 / config.num_hidden_layers)
    return float(f"{1e-3 * min(scale, 1):.2g}")


def _tuned_lr(options: PretrainOptions, config: Any, steps: int) -> float:
    """Scale the best rate of a short run at `tiny` down with the width, the depth and the steps.

    The exponents bring BERT-base at 100,000 steps to 2.3e-4, among its published rates.
    """
    rate = 1e-2 if config.is_encoder_decoder else 6e-3
    rate *= (128 / config.hidden_size) ** 0.75 * (2 / config.num_hidden_layers) ** 0.25
    rate *= (300 / max(steps, 300)) ** 0.25
    return float(f"{rate if options.optimizer == 'muon' else rate / 2:.2g}")


def may_overfit(options: PretrainOptions, epochs: float) -> bool:
    """Return whether the tuned defaults could begin to learn the text by heart."""
    return is_tuned(options) and epochs > _SAFE_EPOCHS


def dropout(options: PretrainOptions, epochs: float) -> float | None:
    """Return the dropout rate, or None for the config's own. It only pays on text that repeats."""
    if options.dropout is None and is_tuned(options):
        return 0.1 if may_overfit(options, epochs) else 0.0
    return options.dropout


def weight_decay(options: PretrainOptions, lr: float, steps: int, epochs: float) -> float:
    """Return the weight decay: 0.1, or against overfitting enough to forget within 16 epochs."""
    if options.weight_decay is not None:
        return options.weight_decay
    if not lr or not may_overfit(options, epochs):
        return 0.1
    return float(f"{min(max(epochs / (16 * lr * steps), 0.1), 1):.2g}")


def eval_share(tokens: int) -> float:
    """Return the fraction to hold out: 0.1%, but 32,768 to a million tokens, and never over 5%."""
    return min(max(tokens / 1000, 1 << 15), 1e6, 0.05 * tokens) / tokens


def eval_every(batch_size: int, steps: int, eval_rows: int) -> int:
    """Space the validations: at most 20, taking no more than about a twentieth of the run."""
    return max(math.ceil(7 * eval_rows / batch_size), math.ceil(steps / 20), 1)
