"""Distillation: an ordinary classifier learns the teachers' soft labels for the pool."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.core.console import log
from snugfit.core.errors import listed
from snugfit.core.examples import Examples, Indices, Ragged
from snugfit.core.places import scratch
from snugfit.data.tokens.plan import sample_rows
from snugfit.data.tokens.store import Store, write_store
from snugfit.jobs.fewshot.context import FewshotContext, rows_at
from snugfit.jobs.fewshot.plan import HEAD_ROWS, WARM_START_ROWS
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.stages import PART_ROWS, Scoring
from snugfit.models.embedding import training_used_rows
from snugfit.tasks.fewshot.ensemble import softmax
from snugfit.tasks.fewshot.probe import Probe
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.distil import Distil
from snugfit.tasks.warm_start import fit_head

_SHARD_VALUES = 1 << 24  # a shard is built in memory, and a row may have more logits than tokens


def embedded(job: FewshotContext) -> tuple[Indices, NDArray[Any]]:
    """Return a sample of the pool and the student's features for it.

    If the student is also the encoder of `auto`, which has embedded every row, that is all of it.
    """
    store = job.texts("pool", job.student)
    name, size = "embedding", len(store) if job.method == "auto" else WARM_START_ROWS
    if job.student is not job.encoder:
        name, size = "features", HEAD_ROWS
    sample = sample_rows(len(store), size, job.options.seed)

    def start() -> Scoring:
        model = job.new_student()
        run = job.runner(model, Probe(compute=model.features))
        return lambda rows: run(store.take(sample[rows])).values

    return sample, job.stages.scored(name, "Embedding", len(sample), start).whole()


def distil(job: FewshotContext, logits: Iterable[NDArray[Any]]) -> TrainResult:
    """Train and save the student. `logits` cover the pool, in parts of `PART_ROWS` rows."""
    plan, model, seed = job.plan, job.new_student(), job.seed("student")
    task = Distil(job.labels, temperature=plan.temperature)
    embeddings = embedded(job) if model.can_warm_start and not plan.is_published else None
    with scratch("lesson") as folder, job.stages.context("student", model) as context:
        soft_labels, warnings = _soft_label_store(job, logits, folder)
        log.info(f"Teaching {job.student.folder.name}, on {context.where}")
        if embeddings and not context.resumed_from:
            rows, vectors = embeddings
            scores = soft_labels.take(rows)["logits"].values.reshape(len(rows), -1)
            features, targets = map(torch.tensor, (vectors, softmax(scores / plan.temperature)))
            weights = torch.ones(len(targets))
            fit_head(model, features, targets, weights, plan.temperature, precise=True)

        def batch(step: int) -> Examples:
            return soft_labels.take(rows_at(step, len(soft_labels), plan.student_batch_size, seed))

        with training_used_rows(model.hf_model, soft_labels.vocabulary):
            job.fit(context, task, batch, plan.student_steps, plan.student_lr, seed)
        return job.finish(context, Classify(job.labels), job.student, warnings)


def _soft_label_store(
    job: FewshotContext, logits: Iterable[NDArray[Any]], folder: Path
) -> tuple[Store, list[str]]:
    """Store the pool with a "logits" column, and warn of labels that are never the argmax."""
    texts, wins = job.texts("pool", job.student), np.zeros(len(job.labels), np.int64)
    job.report_cut(texts, job.student, "rows to learn from")

    def chunks() -> Iterator[Examples]:
        for chunk, part in zip(texts.chunks(size=PART_ROWS), logits, strict=True):
            wins[:] += np.bincount(part.argmax(1), minlength=len(wins))
            offsets = np.arange(len(part) + 1) * len(wins)
            column = Ragged(part.astype(np.float32).ravel(), offsets)
            yield Examples(chunk.columns | {"logits": column})

    write_store(folder, chunks(), texts.fingerprint, _SHARD_VALUES // (len(wins) + 16))
    warnings = []
    if never := [label for label, count in zip(job.labels, wins, strict=True) if not count]:
        warnings = [f"The teachers gave no row {listed(never)}, so the model will seldom do so."]
        log.warning(f"{warnings[0]} Try other words for it, or more rows of it.")
    return Store.at(folder), warnings
