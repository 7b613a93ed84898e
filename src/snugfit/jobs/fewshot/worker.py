"""A worker's part in a few-shot run."""

from dataclasses import replace

import numpy as np

from snugfit.core.console import log
from snugfit.core.examples import Examples
from snugfit.core.seeds import row_keys
from snugfit.jobs import defaults
from snugfit.jobs.fewshot.context import FewshotContext, rows_at
from snugfit.jobs.fewshot.methods import auto, pairs, pet, setfit
from snugfit.jobs.fewshot.plan import ADAPT_BATCH
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.spec import JobSpec
from snugfit.launch.launcher import WorkerContext
from snugfit.tasks.pretraining.denoising import Denoising
from snugfit.tasks.pretraining.masking import Masking
from snugfit.tasks.pretraining.vocabulary import Vocabulary


def run_worker(spec: JobSpec, worker: WorkerContext) -> TrainResult:
    job = FewshotContext.of(spec, worker)
    needed = [job.new_student] * job.options.distill + [job.masked_lm] * bool(job.payload.cloze)
    needed += [job.inference_model] * bool(job.payload.nli)
    if job.encoder is not job.student:
        needed += [lambda: job.new_classifier(job.encoder)]
    job.stages.begin(*needed)
    job = _adapted(job) if job.options.adapt else job
    if job.plan.keeps_head:
        return pairs.run(job)
    return {"auto": auto.run, "setfit": setfit.run}.get(job.method, pet.run)(job)


def _adapted(job: FewshotContext) -> FewshotContext:
    """Run MLM on the pool, and swap in the adapted LM, also in any other role that it had."""
    hf_tokenizer, seed = job.cloze.tokenizer.hf_tokenizer, job.seed("adapt")

    def fit(context: TrainContext) -> None:
        store, vocabulary = job.texts("adapt", job.cloze), Vocabulary.of(hf_tokenizer)

        def batch(step: int) -> Examples:
            examples = store.take(rows_at(step, len(store), ADAPT_BATCH, seed))
            keys = row_keys(job.seed("adapt", step), np.arange(len(examples)))
            return Masking(vocabulary).apply(examples, keys)

        log.info(f"Adapting {job.cloze.folder.name} to the pool, on {context.where}")
        lr = defaults.fine_tuning_lr(context.model.hf_model.config)
        job.fit(context, Denoising(vocabulary), batch, job.options.adapt, lr, seed)

    folder = job.stages.trained("adapt", job.masked_lm, fit, hf_tokenizer)()
    cloze = job.cloze._replace(folder=replace(folder, name=job.cloze.folder.name))
    student, encoder = (cloze if x is job.cloze else x for x in (job.student, job.encoder))
    return replace(job, cloze=cloze, student=student, encoder=encoder)
