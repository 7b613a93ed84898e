"""`auto` on pairs that an inference model already tells apart: it keeps its trained head."""

import numpy as np
import torch

from snugfit.core.console import log
from snugfit.core.errors import UserError
from snugfit.core.examples import Examples
from snugfit.data.tokens.plan import sample_rows
from snugfit.jobs.fewshot.context import FewshotContext, rows_at
from snugfit.jobs.fewshot.plan import HEAD_ROWS
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training.stages import Scoring
from snugfit.models.embedding import training_used_rows
from snugfit.models.heads.classifier import Classifier
from snugfit.tasks.fewshot.inference import name_weights, regress_on_logits
from snugfit.tasks.fewshot.probe import Probe
from snugfit.tasks.supervised.classify import Classify


def run(job: FewshotContext) -> TrainResult:
    plan, task, seed = job.plan, Classify(job.labels), job.seed("student")
    model = _with_fitted_head(job, task)
    with job.stages.context("student", model) as context:
        if job.count("rows"):
            store = job.store("rows", job.student.tokenizer, task.encode, "classes")
            job.report_cut(store, job.student, "labelled rows")

            def batch(step: int) -> Examples:
                return store.take(rows_at(step, len(store), plan.student_batch_size, seed))

            log.info(f"Training {job.student.folder.name}, on {context.where}")
            with training_used_rows(model.hf_model, store.vocabulary):
                job.fit(context, task, batch, plan.student_steps, plan.student_lr, seed)
        return job.finish(context, task, job.student, [])


def _with_fitted_head(job: FewshotContext, task: Classify) -> Classifier:
    """Compose the trained output layer with a regression from its logits to the labels."""
    trained, relations = job.inference_model(), job.relations
    logits, classes = np.zeros((0, len(relations))), np.zeros(0, np.int64)
    if job.count("rows"):
        store = job.store("rows", job.student.tokenizer, task.encode, "classes")
        examples = store.take(sample_rows(len(store), HEAD_ROWS, job.options.seed))

        def start() -> Scoring:
            run = job.runner(trained, Probe(compute=trained))
            return lambda rows: run(examples.take(rows)).values

        logits = job.stages.scored("inference", "Inferring", len(examples), start).whole()
        classes = examples["class"].values
    prior = name_weights(list(job.payload.meanings.values()), relations)
    slopes, biases = (torch.tensor(x).float() for x in regress_on_logits(logits, classes, prior))

    model = job.new_student()
    old, new = trained.output, model.output
    if old is None or new is None:
        raise UserError(f"{job.nli.folder.name} has no linear output layer. Use another model.")
    with torch.no_grad():
        new.weight.copy_(slopes @ old.weight.cpu())
        if model.has_bias:
            new.bias.copy_(slopes @ old.bias.cpu() + biases)
    return model
