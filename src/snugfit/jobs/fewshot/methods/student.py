"""Distillation: an ordinary classifier learns the teachers' soft labels for the pool."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit.core.console import log
from snugfit.core.errors import listed
from snugfit.core.examples import Examples, Indices
from snugfit.data.tokens.plan import sample_rows
from snugfit.jobs.fewshot.context import FewshotContext, rows_at
from snugfit.jobs.fewshot.plan import HEAD_ROWS, WARM_START_ROWS
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.soft_labels import with_soft_labels
from snugfit.jobs.training.stages import Scoring
from snugfit.models.embedding import training_used_rows
from snugfit.tasks.fewshot.probe import Probe
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.distil import Distil
from snugfit.tasks.warm_start import fit_head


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
    """Train and save the student. `logits` cover the pool, in parts."""
    plan, model, seed = job.plan, job.new_student(), job.seed("student")
    task = Distil(job.labels, temperature=plan.temperature)
    embeddings = embedded(job) if model.can_warm_start and not plan.is_published else None
    texts, wins = job.texts("pool", job.student), np.zeros(len(job.labels), np.int64)
    job.report_cut(texts, job.student, "rows to learn from")
    with (
        job.stages.context("student", model) as context,
        with_soft_labels(texts, task, _counting_wins(logits, wins)) as soft_labels,
    ):
        warnings = _warn_of_unused(job.labels, wins)
        log.info(f"Teaching {job.student.folder.name}, on {context.where}")
        if embeddings and not context.resumed_from:
            rows, vectors = embeddings
            shares = task.head_targets(soft_labels.take(rows))
            features, targets = torch.tensor(vectors), torch.tensor(shares)
            weights = torch.ones(len(targets))
            fit_head(model, features, targets, weights, plan.temperature, precise=True)

        def batch(step: int) -> Examples:
            return soft_labels.take(rows_at(step, len(soft_labels), plan.student_batch_size, seed))

        with training_used_rows(model.hf_model, soft_labels.vocabulary):
            job.fit(context, task, batch, plan.student_steps, plan.student_lr, seed)
        return job.finish(context, Classify(job.labels), job.student, warnings)


def _counting_wins(logits: Iterable[NDArray[Any]], wins: Indices) -> Iterator[NDArray[Any]]:
    for part in logits:
        wins += np.bincount(part.argmax(1), minlength=len(wins))
        yield part


def _warn_of_unused(labels: Sequence[str], wins: Indices) -> list[str]:
    """Warn of labels that are never the argmax."""
    if not (never := [label for label, count in zip(labels, wins, strict=True) if not count]):
        return []
    warning = f"The teachers gave no row {listed(never)}, so the model will seldom do so."
    log.warning(f"{warning} Try other words for it, or more rows of it.")
    return [warning]
