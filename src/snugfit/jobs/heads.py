"""Giving a head a good start, so that its first gradients do not upset the encoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from snugfit.core.console import log, progress
from snugfit.data.labelled import Labelled
from snugfit.data.plan import sample_rows
from snugfit.data.store import Store
from snugfit.engine.device import Device
from snugfit.engine.evaluation import infer
from snugfit.jobs.defaults import Recipe
from snugfit.models.classifier import Classifier, Headed
from snugfit.tasks.classify import Classify
from snugfit.tasks.regress import Regress
from snugfit.tasks.sequence import Batch
from snugfit.tasks.warm_start import fit_head


def warm_start(
    model: Classifier, task: Classify, store: Store, recipe: Recipe, device: Device, seed: int
) -> None:
    if not model.can_warm_start:
        log.info("No warm start: this model's head is not one linear layer on each row's state.")
        return

    def features_of(batch: Batch) -> torch.Tensor:
        return model.features(batch.inputs).float()

    sample = sample_rows(len(store), recipe.warm_start_rows, seed)
    log.info(f"Warm start: fitting the head on {len(sample):,} rows")
    features, classes, weights = [], [], []
    with progress("Warm start", len(sample), "rows") as advance:
        for chunk in store.chunks(sample):
            for rows, states in infer(features_of, task, chunk, device):
                features.append(states)
                classes.append(chunk["class"].values[rows].astype(np.int64))
                weights.append(task.weights(chunk)[rows])
            advance(len(chunk))
    x, y, w = (torch.from_numpy(np.concatenate(part)) for part in (features, classes, weights))
    fit_head(model, x, y, w, soften=recipe.steps > 0)


@torch.no_grad()
def start_at_frequencies(model: Headed, rows: Labelled) -> None:
    """Most labels of a row are off and most words are O, which a head need not spend steps on."""
    if not has_bias(model):
        return
    counts = dict.fromkeys(rows.labels, 1.0)
    for spelling, count in rows.found.counts.items():
        counts[rows.names[spelling]] += count
    logits = np.log(present := np.array(list(counts.values())))
    if rows.source.task == "multilabel":
        logits -= np.log(np.maximum(rows.found.rows + 2 - present, 1))
    else:
        logits -= logits.mean()
    output: Any = model.output
    output.bias.copy_(torch.from_numpy(logits))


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
