"""A worker's part in pre-training: it settles the plan, runs the loop, and saves the model."""

import math
from dataclasses import replace
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import counted
from snugfit.core.examples import Examples
from snugfit.engine.evaluation import evaluate
from snugfit.engine.loop import Validation
from snugfit.engine.optim.schedule import Phases
from snugfit.engine.state import diverged
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.pretrain.budget import budgeted
from snugfit.jobs.pretrain.parts import Parts, PretrainPayload
from snugfit.jobs.pretrain.plan import Plan
from snugfit.jobs.report.fills import fills_of
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training import setup
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.spec import JobSpec, from_json
from snugfit.jobs.training.stages import Stages
from snugfit.launch.launcher import WorkerContext
from snugfit.models.config import set_dropout
from snugfit.models.initialization import initialize
from snugfit.tasks.pretraining.denoising import Denoising


def run_worker(spec: JobSpec, worker: WorkerContext) -> TrainResult:
    options, settings = from_json(PretrainOptions, spec.options), spec.manifest["settings"]
    payload = from_json(PretrainPayload, spec.payload)
    parts, plan, seconds = Parts.of(payload, options, settings), Plan.stored_in(settings), math.inf
    if options.budget:
        stages = Stages(spec, replace(options, weight_decay=plan.weight_decay), worker)
        plan, seconds = budgeted(stages, parts, plan, payload.started)

    options = replace(options, weight_decay=plan.weight_decay)
    model, start, tokenizer = parts.model(plan.dropout), parts.start, parts.tokenizer
    with setup.train_context(spec, options, worker, model) as context:
        path = "packed" if model.is_packed else "stock module"
        title = start.name if start else f"new {options.arch}, {options.size}"
        size = sum(parameter.numel() for parameter in model.parameters())
        log.info(f"Model {title} ({size / 1e6:.1f}M parameters, {path}), on {context.where}")
        _announce(parts, plan)
        if parts.is_tuned and not context.resumed_from:
            initialize(model.hf_model, parts.token_counts(plan.phases[0]))
        task = parts.objective.task(parts.config)
        metrics = _fit(context, task, parts, plan, seconds)
        if not math.isfinite(metrics.get("loss", 0)):
            raise diverged("the model's outputs are not finite")
        train, held_out = parts.splits[-1].train, parts.splits[-1].held_out
        shown, is_main = held_out if held_out.rows else train, context.comm.is_main
        findings = fills_of(model, task, shown, tokenizer, context.scoring) if is_main else {}
        _restore_dropout(model.hf_model.config, parts)
        longest = max(phase.max_length for phase in plan.phases)
        return context.finish(
            tokenizer,
            # A new model has learnt no position past its longest phase.
            max(longest, tokenizer.model_max_length) if start else longest,
            task=parts.objective.name,
            rows=parts.splits[0].train.rows,
            eval_rows=held_out.rows,
            metrics=metrics,
            warnings=[],
            findings=findings,
            settings=settings | plan.settings,
        )


def _fit(
    context: TrainContext, task: Denoising, parts: Parts, plan: Plan, max_seconds: float
) -> dict[str, float]:
    """Run the training loop, and return the metrics of the final model."""
    comm, options = context.comm, context.options
    schedules = [setup.schedule(options, p.lr, p.steps, p.warmup_steps) for p in plan.phases]
    schedule = Phases(tuple(schedules))
    latest: dict[int, dict[str, float]] = {}  # by step; saves scoring the final model twice

    def batch_at(step: int) -> Examples:
        index, own_step = schedule.locate(step)
        return parts.batch(index, plan.phases[index], own_step, comm)

    def validate() -> dict[str, float]:
        """Validate at the sequence length of the phase that took the last step."""
        step = context.state.step
        own = parts.splits[schedule.locate(step - 1)[0]].held_out.chunks(comm.rank, comm.size)
        latest.clear()
        latest[step] = task.metrics(evaluate(context.model, task, own, context.scoring, comm))
        return latest[step]

    validation = None
    if all(split.held_out.rows for split in parts.splits):
        validation = Validation(validate, plan.eval_every, patience=0, keeps_best=plan.keeps_best)
    updates = parts.updates(context.model)
    ranked = replace(task, metric="loss") if plan.keeps_best else task
    context.fit(ranked, batch_at, schedules, options.seed, validation, updates, max_seconds)
    kept = context.state.best_step or context.state.step
    return (latest.get(kept) or validate()) if validation else {}


def _restore_dropout(config: Any, parts: Parts) -> None:
    """Give a config its own dropout rates, for fine-tuning, except those that the user set."""
    for name, rate in parts.config.to_dict().items():
        if "dropout" in name:
            setattr(config, name, rate)
    set_dropout(config, parts.options.dropout, parts.options.attention_dropout)


def _announce(parts: Parts, plan: Plan) -> None:
    for number, (phase, split) in enumerate(zip(plan.phases, parts.splits, strict=True), 1):
        title = f"Phase {number}" if len(plan.phases) > 1 else "Plan"
        log.info(
            f"{title}: {parts.objective.name}, {counted(phase.steps, 'step')} of "
            f"{phase.batch_size:,} rows of {phase.max_length} tokens "
            f"({phase.examples / split.train.rows:.3g} epochs of "
            f"{split.train.rows:,} rows, {split.held_out.rows:,} more held out), "
            f"{parts.settings['optimizer']} at {phase.lr:g}"
        )
