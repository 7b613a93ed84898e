"""A worker's part in fine-tuning: it builds the parts, runs the loop, and saves the model."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from snugfit.core.console import log
from snugfit.core.errors import counted
from snugfit.core.examples import Examples
from snugfit.core.places import place_of
from snugfit.core.seeds import derive_seed
from snugfit.data.dataset.cached_rows import CachedRows, row_from_json
from snugfit.data.schema.rows import Row
from snugfit.data.schema.task_schemas import SCHEMAS
from snugfit.data.tokens.plan import BatchPlan
from snugfit.data.tokens.store import Store
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.loop import Validation
from snugfit.jobs.defaults import Hyperparameters
from snugfit.jobs.inference.scoring import MetricStates, check_scores
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.report.findings import findings_of
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training import heads, setup
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.spec import JobSpec, from_json, model_at
from snugfit.launch.launcher import WorkerContext
from snugfit.models.config import set_dropout
from snugfit.models.embedding import training_used_rows
from snugfit.models.loading import load_config, load_for_task, load_tokenizer
from snugfit.models.lora import training_adapters
from snugfit.tasks.metrics import calibration
from snugfit.tasks.registry import TASKS
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.task import Supervised


@dataclass(frozen=True)
class FinetunePayload:
    """The addresses of the staged inputs, and the choices that were made from the data."""

    model: Sequence[str]  # (name, address)
    tokenizer: Sequence[str]
    store: str
    held_out: str | None  # the address of the cached validation rows
    rows: int
    eval_rows: int
    halves: Sequence[str]
    sample: Sequence[Any]  # training rows to check for a collapse, if none are held out
    task: dict[str, Any]  # the task's fields
    labels: Sequence[str]
    keeps_head: bool
    head_bias: Sequence[float] | None


@dataclass(frozen=True)
class _Parts:
    payload: FinetunePayload
    options: TrainOptions
    hparams: Hyperparameters
    tokenizer: Tokenizer
    store: Store
    task: Supervised
    model: Any

    def tuned(self, scored: MetricStates) -> Supervised:
        """Return the task with thresholds tuned on these scores, unless the user has set them."""
        return self.task.tuned(scored.total).with_settings(vars(self.options))


def run_worker(spec: JobSpec, worker: WorkerContext) -> TrainResult:
    parts = _build(spec)
    payload, options, model = parts.payload, parts.options, parts.model
    with setup.train_context(spec, options, worker, model) as context:
        _announce(parts, context)
        if not context.resumed_from and not payload.keeps_head:
            _start_head(parts, context)
        with ExitStack() as stack:
            if options.lora:
                torch.manual_seed(derive_seed(options.seed, "adapters"))
                stack.enter_context(training_adapters(model.hf_model, options.lora))
            stack.enter_context(training_used_rows(model.hf_model, parts.store.vocabulary))
            scored = _fit(parts, context)

        task = parts.tuned(scored) if payload.held_out else parts.task
        task = task.after_training(model)
        _announce_tuning(task, is_tuned=bool(payload.held_out))
        scored, findings = _calibrated(parts, scored), {}
        if payload.held_out:
            scorer = context.scorer(task, parts.tokenizer)
            findings = findings_of(scorer, scored.total, CachedRows.at(payload.held_out))
        weights = " or --class-weights balanced" if isinstance(task, Classify) else ""
        advice = f"If the labels are right, try another --lr or more --epochs{weights}."
        return context.finish(
            parts.tokenizer.hf_tokenizer,
            parts.hparams.max_length,
            task=task.name,
            rows=payload.rows,
            eval_rows=payload.eval_rows,
            warnings=check_scores(task, scored, advice),
            metrics=scored.metrics(task) if payload.held_out else {},
            findings=findings,
            decoding=task.settings,
        )


def _build(spec: JobSpec) -> _Parts:
    payload = from_json(FinetunePayload, spec.payload)
    options = from_json(TrainOptions, spec.options)
    info, schema = TASKS[spec.manifest["task"]], SCHEMAS[spec.manifest["task"]]
    task = from_json(info.kind, payload.task)
    hparams = from_json(Hyperparameters, spec.manifest["settings"])
    store, folder = Store.at(place_of(payload.store)), model_at(*payload.model)
    config = load_config(folder)
    set_dropout(config, options.dropout, options.attention_dropout)
    hf_tokenizer = load_tokenizer(model_at(*payload.tokenizer), config, schema.is_per_word)
    tokenizer = Tokenizer(hf_tokenizer, hparams.max_length)

    torch.manual_seed(derive_seed(options.seed, "head"))
    model = load_for_task(folder, config, info.head, None if payload.keeps_head else payload.labels)
    task = task.before_training(model, payload.keeps_head)
    return _Parts(payload, options, hparams, tokenizer, store, task, model)


def _start_head(parts: _Parts, context: TrainContext) -> None:
    if isinstance(parts.task, Classify) and parts.hparams.warm_start_rows:
        rows, steps = parts.hparams.warm_start_rows, parts.hparams.steps
        heads.warm_start(context, parts.task, parts.store, rows, soften=steps > 0, precise=False)
    elif parts.payload.head_bias:
        parts.model.set_bias(parts.payload.head_bias)


def _fit(parts: _Parts, context: TrainContext) -> MetricStates:
    """Run the training loop, and return the metric states of the final model."""
    payload, options, hparams, state = parts.payload, parts.options, parts.hparams, context.state
    scorer = context.scorer(parts.task, parts.tokenizer)
    held_out: Iterable[Row] = CachedRows.at(payload.held_out) if payload.held_out else ()
    latest: dict[int, MetricStates] = {}  # of the best model and the last; saves scoring one twice
    plan = BatchPlan(len(parts.store), hparams.batch_size, options.seed)

    def batch_at(step: int) -> Examples:
        return context.local_rows(parts.store.take(plan.batch(step)))

    def score() -> MetricStates:
        quiet = 0 < state.step < hparams.steps
        return scorer.score(held_out, payload.eval_rows, payload.halves, quiet)

    def validate() -> dict[str, float]:
        for step in latest.keys() - {state.best_step}:
            del latest[step]
        scored = latest[state.step] = score()
        return scored.metrics(parts.tuned(scored))

    schedule = setup.schedule(options, hparams.lr, hparams.steps, hparams.warmup_steps)
    validation = Validation(validate, hparams.eval_every, hparams.patience) if held_out else None
    context.fit(parts.task, batch_at, [schedule], options.seed, validation)
    if held_out:
        return latest.get(state.best_step or state.step) or score()
    return scorer.score(map(row_from_json, payload.sample), len(payload.sample), quiet=True)


def _calibrated(parts: _Parts, scored: MetricStates) -> MetricStates:
    """Fold a temperature into a classifier's last layer, so that any library's scores have it."""
    is_trained = parts.hparams.steps or parts.hparams.warm_start_rows
    if not (isinstance(parts.task, Classify) and parts.payload.held_out and is_trained):
        return scored
    total = calibration.tempered(scored.total) if parts.model.can_warm_start else scored.total
    if (temperature := total.get("temperature", 1)) != 1:
        for parameter in parts.model.output.parameters():
            parameter.data.div_(temperature)
        log.info(f"Divided the logits by {temperature:.2f}, so that scores match accuracy.")
    return replace(scored, total=total)


def _announce(parts: _Parts, context: TrainContext) -> None:
    payload, hparams, rank = parts.payload, parts.hparams, parts.options.lora
    path = "packed" if parts.model.is_packed else "stock module, grouped by length"
    head = ", keeping its head and labels" if payload.keeps_head and payload.labels else ""
    lora = f", with LoRA of rank {rank}" if rank else ""
    log.info(f"Model {payload.model[0]} ({path}){head}{lora}, on {context.where}")
    if hparams.steps:
        unit = "rows" if len(parts.store) == payload.rows else f"of {len(parts.store):,} examples"
        log.info(
            f"Plan: {counted(hparams.steps, 'step')} of {hparams.batch_size} {unit} (epochs "
            f"{hparams.epochs:g}), learning rate {hparams.lr:g}, up to {hparams.max_length} tokens"
        )
    elif not hparams.warm_start_rows:
        log.warning("With no steps and no warm start, the model is saved without any training.")


def _announce_tuning(task: Supervised, is_tuned: bool) -> None:
    settings = task.settings
    if settings.get("no_answer_threshold") is not None:
        log.info(f"The no-answer threshold is {settings['no_answer_threshold']:g}.")
    if "thresholds" in settings and is_tuned:
        log.info("The thresholds are tuned on the validation rows, which flatters their scores.")
    elif "thresholds" in settings and not settings["thresholds"]:
        log.warning("With no validation rows to tune them on, every threshold stays at 0.5.")
