"""The warm start: fitting a new head first, so that its gradients do not upset the encoder."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from snugfit.core.console import log, progress
from snugfit.core.errors import UserError
from snugfit.core.examples import Examples
from snugfit.data.tokens.plan import sample_rows
from snugfit.data.tokens.store import Store
from snugfit.engine.evaluation import infer, joined
from snugfit.jobs.training.setup import TrainContext
from snugfit.models.heads.classifier import Classifier
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.distil import Distil
from snugfit.tasks.supervised.sequence import Batch
from snugfit.tasks.warm_start import SOFTENING, fit_head

_CHUNK_ROWS = 1024


def warm_start(
    context: TrainContext,
    task: Classify,
    store: Store | Examples,
    size: int,
    soften: bool,
    precise: bool,
    rough: bool = False,
) -> tuple[Tensor, Tensor] | None:
    """Fit the head on the frozen features of `size` rows, and return those with their classes.

    `soften` is for a head that fine-tuning continues from. `precise` is for a model that the
    workers have already trained, and `rough` saves time: see `fit_head`.
    """
    model: Classifier = context.model
    if not model.can_warm_start:
        log.info("No warm start: this model's head is not one linear layer on each row's state.")
        return None

    x, y, w = frozen_features(context, task, store, size)
    scale = task.temperature if isinstance(task, Distil) else SOFTENING if soften else 1
    fit_head(model, x, y, w, scale, precise, rough)
    return x, y


def frozen_features(
    context: TrainContext, task: Classify, store: Store | Examples, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the head's inputs for a sample of `size` rows, with their classes and weights."""
    model: Classifier = context.model.eval()

    def features_of(batch: Batch) -> Tensor:
        # The head is nearly linear, so on this mean it gives the mean of the windows' logits.
        return batch.pooled(model.features(batch.inputs).float(), lambda states: states.mean(0))

    sample, comm = sample_rows(len(store), size, context.options.seed), context.comm
    log.info(f"Warm start: fitting the head on {len(sample):,} rows")
    # Workers take whole chunks, so that the features do not depend on their number even by a
    # rounding, which the fit would magnify.
    parts: list[tuple[Any, ...]] = []
    with progress("Warm start", len(sample), "rows") as advance:
        for start in range(comm.rank * _CHUNK_ROWS, len(sample), comm.size * _CHUNK_ROWS):
            chunk = store.take(sample[start : start + _CHUNK_ROWS])
            classes, weights = task.head_targets(chunk), task.weights(chunk)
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
    return x, y, w
