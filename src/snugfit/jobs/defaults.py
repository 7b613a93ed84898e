"""Default hyperparameters, from the model and the data. docs/training.md lists the rules."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from snugfit.core.errors import UserError
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.schema.rows import Row, as_pair
from snugfit.data.schema.task_schemas import SEARCH_TASKS
from snugfit.jobs.options import TrainOptions
from snugfit.models.config import position_limit
from snugfit.tasks.registry import TASKS

_USUAL_LENGTH = 512
_SEARCH_STEPS = 50  # a model that can search already takes one epoch, or as many as give these
_STUDENT_STEPS = 1000  # soft labels are hard to overfit
_SEARCH_RATES = {"embed": 0.5, "rank": 0.2}


@dataclass(frozen=True)
class Hyperparameters:
    """The resolved settings of a fine-tuning run.

    They are stored with the run, so that it resumes unchanged even if a later release has other
    rules.
    """

    max_length: int
    batch_size: int
    epochs: float
    steps: int
    lr: float
    warmup_steps: int
    eval_every: int
    patience: int
    warm_start_rows: int
    freeze_layers: int = 0


def eval_share(rows: int) -> float:
    """Return the fraction to hold out: 5%, but 40 to 2,000 rows, and never over a tenth."""
    return min(max(0.05 * rows, 40), 2000, 0.1 * rows) / rows


def topic_rows(reads: float) -> int:
    """Return how many texts to read for --off-topic, after training for as long as `reads` take."""
    return int(min(max(0.02 * reads, 48), 1000))


def max_length(
    given: int | None,
    config: Any,
    tokenizer: Any,
    texts: int,
    rows: Iterable[Row] | None = None,
    own: int | None = None,
) -> int:
    """Check or choose the token limit for rows of `texts` texts each.

    Only long rows pay for a high limit, so the default is all that the model allows. Given
    training `rows`, a model that allows over 512 tokens gets only what 99% of them need, so that
    a rare giant does not set the memory peak. An embedding model's `own` limit overrides both.
    """
    limit = position_limit(config)
    if given is not None:
        least = tokenizer.num_special_tokens_to_add(pair=texts > 1) + texts
        if given < least or (limit is not None and given > limit):
            most = "" if limit is None else f" and at most {limit:,}"
            raise UserError(
                f"--max-length {given} does not suit this model: it takes at least {least}{most} "
                "tokens. Choose a length in that range, or leave the option out."
            )
        return given
    stated = own or (tokenizer.model_max_length if tokenizer.model_max_length < 1e6 else None)
    limit = min(filter(None, (limit, stated)), default=_USUAL_LENGTH)
    if rows is None or limit <= _USUAL_LENGTH:
        return limit
    lengths = [len(tokenizer.encode(*as_pair(r.texts), verbose=False)) for r in islice(rows, 2000)]
    needed = np.quantile(lengths or [1], 0.99)
    return min(limit, max(_USUAL_LENGTH, 1 << math.ceil(math.log2(needed))))


def training_length(
    options: TrainOptions, config: Any, tokenizer: Any, rows: Labelled, own: int | None = None
) -> int:
    """Return the token limit for fine-tuning, which defaults to at most the task's window."""
    if rows.source.task in SEARCH_TASKS:
        texts = len(rows.source.schema.inputs)
        return max_length(options.max_length, config, tokenizer, texts, own=own)
    texts, window = len(rows.source.columns.text), TASKS[rows.source.task].window
    length = max_length(options.max_length, config, tokenizer, texts, None if window else rows)
    return min(length, window) if window and not options.max_length else length


def overlap(options: TrainOptions) -> int | None:
    """Return the overlap for `Supervised.with_overlap`. --max-length by itself truncates.

    Windows that are pooled need none. It costs time, and drowns a short last window in text that
    was already read.
    """
    return 0 if options.overlap is None and not options.max_length else options.overlap


@dataclass(frozen=True)
class DataSizes:
    """The facts about the data on which the defaults depend."""

    rows: int  # of the store, where a long text's windows each count
    labels: int
    pairs: bool = False  # for a model that has not learnt to compare two texts
    held_out_rows: int = 0  # 0 if the user gave validation data
    task: str = "classify"
    new_head: bool = True
    knows_task: bool = False  # whether the start was trained on this kind of task
    adds_classes: bool = False  # to a trained head
    lacks_classes: bool = False  # whether it does, and has no row of some of the old ones
    has_teacher: bool = False


def choose_hyperparameters(
    options: TrainOptions, config: Any, length: int, data: DataSizes
) -> Hyperparameters:
    # Such a model's frozen features say little about how two texts relate, and on MRPC a warm start
    # gained nothing. With no steps to follow, though, it is all the training there is.
    helps = not data.pairs or 0 in (options.epochs, options.max_steps)
    wanted = helps if options.warm_start is None else options.warm_start
    info = TASKS[data.task]
    warm_start = data.adds_classes or (data.new_head and wanted and "warm_start" in info.options)

    batch_size = options.batch_size or (16 if data.rows < 2000 or info.small_batches else 32)
    steps_per_epoch = -(-data.rows // batch_size)
    open_ended = options.epochs is None and options.max_steps is None
    least_steps = 75 if data.knows_task else 150 if warm_start else 300
    least_steps = _STUDENT_STEPS if data.has_teacher else least_steps
    epochs = _epochs(data.rows, steps_per_epoch, least_steps) if open_ended else options.epochs
    if open_ended and data.task in SEARCH_TASKS and data.knows_task:
        epochs = min(math.ceil(_SEARCH_STEPS / steps_per_epoch), 10)
    if open_ended and data.lacks_classes:  # which fine-tuning would make the model forget
        epochs = 0
    limits = [] if epochs is None else [math.ceil(round(epochs * steps_per_epoch, 6))]
    steps = min(limits + ([] if options.max_steps is None else [options.max_steps]))
    # The warm start's sample need only be large when no fine-tuning follows it.
    sample = min(max(2000, 200 * data.labels), 50_000) if steps else 50_000
    return Hyperparameters(
        max_length=length,
        batch_size=batch_size,
        epochs=round(steps / steps_per_epoch, 3),
        steps=steps,
        lr=_lr(options, config, data) if options.lr is None else options.lr,
        warmup_steps=warmup_steps(options.warmup, steps),
        eval_every=options.eval_every or _eval_every(options, data, steps, steps_per_epoch),
        # A length that the user chose is not cut short unless they ask.
        patience=(3 if open_ended else 0) if options.patience is None else options.patience,
        warm_start_rows=min(data.rows, sample) if warm_start else 0,
        freeze_layers=_freeze_layers(options, config, data),
    )


def _freeze_layers(options: TrainOptions, config: Any, data: DataSizes) -> int:
    count, depth = options.freeze_layers or 0, getattr(config, "num_hidden_layers", math.inf)
    if count == depth and data.task == "embed":
        raise UserError(f"--freeze-layers {count} leaves nothing to train. Choose fewer.")
    if count > depth:
        raise UserError(
            f"--freeze-layers {count} does not suit this model, whose encoder has {depth} layers. "
            f"Choose at most {depth}."
        )
    return count


def _lr(options: TrainOptions, config: Any, data: DataSizes) -> float:
    """Choose the learning rate. T5's weights are far larger than BERT's, and LoRA starts at 0."""
    rate = 3e-4 if config.model_type in ("t5", "mt5", "umt5") else fine_tuning_lr(config)
    if data.task in SEARCH_TASKS and data.knows_task:  # so that it forgets little
        rate = float(f"{rate * _SEARCH_RATES[data.task]:.2g}")
    if options.freeze_layers and not config.is_encoder_decoder:
        rate = frozen_lr(rate, options.freeze_layers, getattr(config, "num_hidden_layers", 12))
    return float(f"{min(10 * rate, 1e-3):.2g}") if options.lora else rate


def frozen_lr(lr: float, frozen: int, layers: int) -> float:
    """Raise a rate in proportion as fewer layers train, up to 1e-3."""
    return float(f"{min(lr * layers / max(layers - frozen, 1), 1e-3):.2g}")


def warmup_steps(warmup: float, steps: int) -> int:
    """Convert --warmup, a count or (below 1) a fraction, to a number of steps."""
    return min(math.ceil(round(warmup * steps if warmup < 1 else warmup, 6)), steps)


def _eval_every(options: TrainOptions, data: DataSizes, steps: int, steps_per_epoch: int) -> int:
    # Between epochs, the score of a few dozen rows moves by chance alone. Choosing by it would
    # often keep an early model, so a small default hold-out scores only the final model.
    if 0 < data.held_out_rows < 200 and options.eval_share is None and not options.patience:
        return max(steps, 1)
    # At most ten validations, so that patience does not run out while the rate is still rising;
    # unless that leaves very long gaps.
    return min(steps_per_epoch * math.ceil(max(steps / steps_per_epoch, 1) / 10), 2000)


def _epochs(rows: int, steps_per_epoch: int, least_steps: int) -> int:
    """Choose the epochs: enough updates on small data (Mosbach et al. 2021), and few on large."""
    usual = 3 if rows <= 50_000 else 2 if rows <= 500_000 else 1
    return min(max(usual, math.ceil(least_steps / steps_per_epoch)), 20)


def fine_tuning_lr(config: Any) -> float:
    """Return 1e-4 for 6 layers of width 384, scaled by 1/width and 1/sqrt(depth).

    That gives 5e-5 for DistilBERT, 3.5e-5 for BERT-base and 1.9e-5 for BERT-large, each inside
    the range that its authors searched.
    """
    width, depth = getattr(config, "hidden_size", 768), getattr(config, "num_hidden_layers", 12)
    return float(f"{min(1e-4 * 384 / width * math.sqrt(6 / depth), 1e-3):.2g}")
