"""SetFit: contrastive training on pairs of texts, then a head fitted on their embeddings."""

import numpy as np

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.examples import Examples
from snugfit.data.tokens.plan import sample_rows
from snugfit.jobs.fewshot.context import FewshotContext, rows_at
from snugfit.jobs.fewshot.plan import MOST_SHOTS, PAIRS
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training import heads
from snugfit.models.embedding import training_used_rows
from snugfit.tasks.fewshot.contrast import Contrast, Pairs, paired
from snugfit.tasks.supervised.classify import Classify


def run(job: FewshotContext) -> TrainResult:
    plan, task, model, seed = job.plan, Classify(job.labels), job.new_student(), job.seed("pairs")
    if not model.can_warm_start:
        raise UserError(
            f"{job.student.folder.name} gives no one vector for a text, which SetFit needs. Use a "
            "sentence encoder, such as --model fast."
        )
    store = job.store("rows", job.student.tokenizer, task.encode, "classes")
    job.report_cut(store, job.student, "labelled rows")
    sample = sample_rows(len(store), MOST_SHOTS, job.options.seed)
    pairs = Pairs(np.concatenate([chunk["class"].values for chunk in store.chunks(sample)]))

    def batch(step: int) -> Examples:
        # Each row is the anchor of as many positive pairs as negative ones.
        firsts, alike = np.divmod(rows_at(step, PAIRS * len(sample), plan.batch_size, seed), PAIRS)
        rng = np.random.default_rng(job.seed("partners", step))
        rows = np.stack([firsts, pairs.partners(firsts, alike % 2 == 1, rng)], 1)
        return paired(store.take(sample[rows.ravel()]))

    with job.stages.context("setfit", model) as context:
        log.info(f"Training {job.student.folder.name} on pairs, on {context.where}")
        with training_used_rows(model.hf_model, store.vocabulary):
            job.fit(context, Contrast(job.labels), batch, plan.steps[0], plan.lr, seed)
        heads.warm_start(context, task, store, MOST_SHOTS, soften=False, precise=True)
        return job.finish(context, task, job.student, [])
