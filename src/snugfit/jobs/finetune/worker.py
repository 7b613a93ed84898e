"""A worker's part in fine-tuning: it builds the parts, runs the loop, and saves the model."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields, replace
from typing import Any

import torch

from snugfit.core.cache import local_copy
from snugfit.core.console import log
from snugfit.core.errors import counted
from snugfit.core.examples import Examples
from snugfit.core.places import place_of
from snugfit.core.seeds import derive_seed
from snugfit.data.dataset.cached_rows import CachedRows, row_from_json
from snugfit.data.dataset.source import Row
from snugfit.data.tokens.plan import BatchPlan
from snugfit.data.tokens.store import Store
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.loop import Loop, Validation
from snugfit.engine.optim.schedule import Phases
from snugfit.jobs.defaults import Hyperparameters
from snugfit.jobs.inference.runner import ModelRunner
from snugfit.jobs.inference.scoring import MetricStates, Scorer, judged
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.report.findings import findings_of
from snugfit.jobs.results import TrainResult
from snugfit.jobs.tasks import KINDS, changed, saved_settings, with_settings
from snugfit.jobs.training import heads, setup
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.spec import JobSpec, model_at, revived
from snugfit.launch.launcher import WorkerContext
from snugfit.models.config import set_dropout
from snugfit.models.embedding import training_used_rows
from snugfit.models.loading import load_config, load_for_task, load_tokenizer
from snugfit.models.lora import training_adapters
from snugfit.tasks.metrics import calibration
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.regress import Regress
from snugfit.tasks.supervised.seq2seq import Seq2Seq
from snugfit.tasks.task import Supervised


@dataclass(frozen=True)
class FinetunePayload:
    """What the job has found out and made ready."""

    model: Sequence[str]  # its name and its address
    tokenizer: Sequence[str]
    store: str
    held: str | None  # where the validation rows are kept
    rows: int
    eval_rows: int
    halves: Sequence[str]
    sample: Sequence[Any]  # of the training rows, to look at if there are none to validate on
    task: dict[str, Any]  # its fields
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

    def tuned(self, tallies: MetricStates) -> Supervised:
        """The task with the thresholds that suit these scores, unless the user has set them."""
        return with_settings(self.task.tuned(tallies.total), vars(self.options))


def run_worker(spec: JobSpec, worker: WorkerContext) -> TrainResult:
    parts = _build(spec)
    payload, options, model = parts.payload, parts.options, parts.model
    with setup.train_context(spec, options, worker, model) as context:
        _announce(parts, context)
        if not context.resumed_from and not payload.keeps_head:
            _start_head(parts, context)
        with ExitStack() as stack:
            if isinstance(parts.task, Regress):
                stack.enter_context(heads.in_standard_units(model, parts.task, payload.keeps_head))
            if options.lora:
                torch.manual_seed(derive_seed(options.seed, "adapters"))
                stack.enter_context(training_adapters(model.stock, options.lora))
            stack.enter_context(training_used_rows(model.stock, parts.store.vocabulary))
            tallies = _fit(parts, context)

        task = parts.tuned(tallies) if payload.held else parts.task
        _announce_tuning(task, is_tuned=bool(payload.held))
        tallies, findings = _calibrated(parts, tallies), {}
        if payload.held:
            scorer = Scorer.here(
                ModelRunner.of(model, task, parts.tokenizer, context.scoring, context.comm)
            )
            findings = findings_of(
                scorer, tallies.total, CachedRows(local_copy(place_of(payload.held)))
            )
        weights = " or --class-weights balanced" if isinstance(task, Classify) else ""
        advice = f"If the labels are right, try another --lr or more --epochs{weights}."
        return context.finish(
            parts.tokenizer.stock,
            parts.hparams.max_length,
            task=task.name,
            rows=payload.rows,
            eval_rows=payload.eval_rows,
            warnings=judged(task, tallies, advice),
            metrics=tallies.metrics(task) if payload.held else {},
            findings=findings,
            decoding=saved_settings(task),
        )


def _build(spec: JobSpec) -> _Parts:
    payload, options = revived(FinetunePayload, spec.payload), revived(TrainOptions, spec.options)
    task: Supervised = revived(KINDS[spec.manifest["task"]], payload.task)
    hparams = Hyperparameters(
        **{f.name: spec.manifest["settings"][f.name] for f in fields(Hyperparameters)}
    )
    store, folder = Store.at(place_of(payload.store)), model_at(*payload.model)
    config = load_config(folder)
    set_dropout(config, options.dropout, options.attention_dropout)
    stock = load_tokenizer(model_at(*payload.tokenizer), config, for_words=task.name == "tag")

    torch.manual_seed(derive_seed(options.seed, "head"))
    model = load_for_task(folder, config, task.name, None if payload.keeps_head else payload.labels)
    if isinstance(task, Regress) and not heads.has_bias(model):
        task = changed(task, mean=0.0, spread=1.0)
    if isinstance(task, Seq2Seq):
        model.set_generation(task.max_new_tokens, task.beams)
    return _Parts(
        payload, options, hparams, Tokenizer(stock, hparams.max_length), store, task, model
    )


def _start_head(parts: _Parts, context: TrainContext) -> None:
    if isinstance(parts.task, Classify) and parts.hparams.warm_start_rows:
        rows, steps = parts.hparams.warm_start_rows, parts.hparams.steps
        heads.warm_start(context, parts.task, parts.store, rows, soften=steps > 0)
    elif parts.payload.head_bias:
        heads.set_bias(parts.model, parts.payload.head_bias)


def _fit(parts: _Parts, context: TrainContext) -> MetricStates:
    """Run the loop, and return the tallies of the model that it leaves."""
    payload, options, hparams, state = parts.payload, parts.options, parts.hparams, context.state
    scorer = Scorer.here(
        ModelRunner.of(parts.model, parts.task, parts.tokenizer, context.scoring, context.comm)
    )
    held: Iterable[Row] = CachedRows(local_copy(place_of(payload.held))) if payload.held else ()
    latest: dict[int, MetricStates] = {}  # of the best model and the last; saves scoring one twice
    plan = BatchPlan(len(parts.store), hparams.batch_size, options.seed)

    def batch_at(step: int) -> Examples:
        examples = parts.store.take(plan.batch(step))
        return examples.take(context.comm.local_indices(examples["tokens"].lengths))

    def score() -> MetricStates:
        quiet = 0 < state.step < hparams.steps
        return scorer.tally(held, payload.eval_rows, payload.halves, quiet)

    def validate() -> dict[str, float]:
        for step in latest.keys() - {state.best_step}:
            del latest[step]
        tallies = latest[state.step] = score()
        return tallies.metrics(parts.tuned(tallies))

    Loop(
        learner=context.learner(parts.task),
        batch_at=batch_at,
        schedule=Phases(
            (setup.schedule(options, hparams.lr, hparams.steps, hparams.warmup_steps),)
        ),
        seed=options.seed,
        validation=Validation(validate, hparams.eval_every, hparams.patience) if held else None,
        recorder=context.recorder,
        state=state,
    ).run()
    if held:
        return latest.get(state.best_step or state.step) or score()
    return scorer.tally(map(row_from_json, payload.sample), len(payload.sample), quiet=True)


def _calibrated(parts: _Parts, tallies: MetricStates) -> MetricStates:
    """Fold a temperature into a classifier's last layer, so that any library's scores have it."""
    is_trained = parts.hparams.steps or parts.hparams.warm_start_rows
    if not (isinstance(parts.task, Classify) and parts.payload.held and is_trained):
        return tallies
    total = calibration.tempered(tallies.total) if parts.model.can_warm_start else tallies.total
    if (temperature := total.get("temperature", 1)) != 1:
        heads.divide_logits(parts.model, temperature)
        log.info(f"Divided the logits by {temperature:.2f}, so that scores match accuracy.")
    return replace(tallies, total=total)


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
    settings = saved_settings(task)
    if settings.get("no_answer_threshold") is not None:
        log.info(f"The no-answer threshold is {settings['no_answer_threshold']:g}.")
    if "thresholds" in settings and is_tuned:
        log.info("The thresholds are tuned on the validation rows, which flatters their scores.")
    elif "thresholds" in settings and not settings["thresholds"]:
        log.warning("With no validation rows to tune them on, every threshold stays at 0.5.")
