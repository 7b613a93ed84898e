"""Giving a head a good start, so that its first gradients do not upset the encoder."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError
from snugfit.data.dataset.labelled import Labelled
from snugfit.data.tokens.plan import sample_rows
from snugfit.data.tokens.store import Store
from snugfit.engine.evaluation import infer, joined
from snugfit.jobs.training.setup import TrainContext
from snugfit.models.heads.classifier import Classifier, Headed
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.regress import Regress
from snugfit.tasks.supervised.sequence import Batch
from snugfit.tasks.warm_start import SOFTENING, fit_head

_CHUNK_ROWS = 1024


def warm_start(
    context: TrainContext,
    task: Classify,
    store: Store,
    size: int,
    soften: bool,
    precise: bool = False,
) -> None:
    """Fit the head on `size` rows. `soften` is for one that fine-tuning will go on from.

    `precise` is for a model that the workers have already trained: see `fit_head`.
    """
    model: Classifier = context.model
    if not model.can_warm_start:
        log.info("No warm start: this model's head is not one linear layer on each row's state.")
        return

    model.eval()

    def features_of(batch: Batch) -> torch.Tensor:
        return model.features(batch.inputs).float()

    sample, comm = sample_rows(len(store), size, context.options.seed), context.comm
    log.info(f"Warm start: fitting the head on {len(sample):,} rows")
    # Workers take whole chunks, so that the features do not depend on their number even by a
    # rounding, which the fit would magnify.
    parts: list[tuple[Any, ...]] = []
    with progress("Warm start", len(sample), "rows") as advance:
        for start in range(comm.rank * _CHUNK_ROWS, len(sample), comm.size * _CHUNK_ROWS):
            chunk = store.take(sample[start : start + _CHUNK_ROWS])
            classes, weights = chunk["class"].values.astype(np.int64), task.weights(chunk)
            for rows, states in infer(features_of, task, chunk, context.device):
                parts.append((start + rows, states, classes[rows], weights[rows]))
            advance(min(comm.size * _CHUNK_ROWS, len(sample) - start))
    places, *columns = joined(comm, parts)
    x, y, w = (torch.from_numpy(column[np.argsort(places)]) for column in columns)
    if not x.isfinite().all():
        raise UserError(
            "The model's outputs are not finite, so its head cannot be fitted.\n"
            "Try --precision fp32, or else another --model: this one's weights may be damaged."
        )
    fit_head(model, x, y, w, SOFTENING if soften else 1, precise)


def frequencies(rows: Labelled) -> list[float]:
    """Most labels of a row are off and most words are O, which a head need not spend steps on."""
    counts = dict.fromkeys(rows.labels, 1.0)
    for spelling, count in rows.found.counts.items():
        counts[rows.names[spelling]] += count
    logits = np.log(present := np.array(list(counts.values())))
    if rows.source.task == "multilabel":
        return (logits - np.log(np.maximum(rows.found.rows + 2 - present, 1))).tolist()
    return (logits - logits.mean()).tolist()


@torch.no_grad()
def set_bias(model: Headed, logits: Sequence[float]) -> None:
    if has_bias(model):
        output: Any = model.output
        output.bias.copy_(torch.tensor(logits))


@torch.no_grad()
def divide_logits(model: Classifier, temperature: float) -> None:
    output: Any = model.output
    for parameter in output.parameters():
        parameter.div_(temperature)


def has_bias(model: Headed) -> bool:
    return model.output is not None and model.output.bias is not None


@contextmanager
def in_standard_units(model: Headed, task: Regress, is_trained: bool) -> Iterator[None]:
    """Afterwards the output layer gives the values themselves, as a stock model's should."""
    output: Any = model.output
    if (task.mean, task.spread) == (0, 1):
        yield
        return
    if is_trained:
        with torch.no_grad():
            output.weight.div_(task.spread)
            output.bias.sub_(task.mean).div_(task.spread)
    yield
    with torch.no_grad():
        output.weight.mul_(task.spread)
        output.bias.mul_(task.spread).add_(task.mean)
