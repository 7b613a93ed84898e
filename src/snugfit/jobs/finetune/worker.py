"""A worker's part in fine-tuning: any trials, then the run itself, and saving the model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from math import inf
from typing import Any

from snugfit.core.console import log
from snugfit.core.errors import counted
from snugfit.core.places import place_of
from snugfit.data.dataset.cached_rows import CachedRows, row_from_json
from snugfit.data.schema.rows import Row
from snugfit.data.tokens.store import Store
from snugfit.engine.loop import Validation
from snugfit.jobs.defaults import Hyperparameters
from snugfit.jobs.finetune.baselines import against_start
from snugfit.jobs.finetune.budget import FORWARD
from snugfit.jobs.finetune.parts import Parts, StartPayload, fit, head_started, load_parts
from snugfit.jobs.finetune.race import Plan, Race, RacePayload
from snugfit.jobs.inference.scoring import MetricStates, Scorer, check_scores
from snugfit.jobs.inference.trust_file import Trust
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.report.findings import Findings, findings_of
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training import setup
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.spec import JobSpec, from_json
from snugfit.jobs.training.stages import Stages
from snugfit.jobs.training.trust import trust_of
from snugfit.launch.launcher import Json, WorkerContext
from snugfit.tasks.metrics import calibration
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.search import Search
from snugfit.tasks.task import MetricState, Supervised


@dataclass(frozen=True)
class FinetunePayload:
    """The addresses of the staged inputs, and the choices that were made from the data."""

    starts: Sequence[Json]  # each a `StartPayload`; several only with --budget
    race: Json | None  # a `RacePayload`
    held_out: str | None  # the address of the cached validation rows
    rows: int
    eval_rows: int
    halves: Sequence[str]
    sample: Sequence[Any]  # training rows to check for a collapse, if none are held out
    loss: str | None = None  # of a search task or a student, in words


def run_worker(spec: JobSpec, worker: WorkerContext) -> TrainResult:
    payload = from_json(FinetunePayload, spec.payload)
    options = from_json(TrainOptions, spec.options)
    starts = [from_json(StartPayload, start) for start in payload.starts]
    if payload.race is None:
        return train(spec, payload, options, worker, Plan(starts[0], []))
    # Trials stay out of the user's tracker, as they do out of metrics.jsonl.
    stages = Stages(spec, options, replace(worker, on_log=lambda _: None))
    race = Race(stages, options, starts, from_json(RacePayload, payload.race), payload.rows)
    plan = race.run([len(Store.at(place_of(start.store))) for start in starts], payload.eval_rows)
    result = train(spec, payload, options, worker, plan)
    stages.clear()
    return result


def train(
    spec: JobSpec,
    payload: FinetunePayload,
    options: TrainOptions,
    worker: WorkerContext,
    plan: Plan,
    describe: Callable[[Scorer, Any, dict[str, float]], dict[str, Any]] = lambda *_: {},
) -> TrainResult:
    """Train, score and save. `describe(scorer, model, metrics)` gives more keys for the result."""
    parts, name = load_parts(plan.start, options), plan.start.model[0]
    with setup.train_context(spec, options, worker, parts.model) as context:
        _announce_model(parts, context)
        if not plan.steps:
            _announce_plan(parts, payload)
        with head_started(parts, context, parts.store):
            before, max_seconds = _score_start(parts, payload, context), inf
            if plan.steps:
                hparams, max_seconds = plan.steps()
                parts = replace(parts, hparams=from_json(Hyperparameters, hparams))
                _announce_plan(parts, payload)
            scored = _fit_and_score(parts, payload, context, max_seconds)
        findings: Findings = {}
        more: dict[str, Any] = {"loss": payload.loss} if payload.loss else {}
        more |= {"kept_start": False} if isinstance(parts.task, Search) else {}
        warnings: list[str] = []
        if before and payload.held_out:
            rows = CachedRows.at(payload.held_out)
            scored, compared, findings, warnings = against_start(parts, rows, before, scored)
            more |= compared
        settings = plan.start.hparams | asdict(parts.hparams) | {"model": name}
        task = parts.tuned(scored) if payload.held_out else parts.task
        is_tuned = task.settings != parts.task.settings
        task = task.after_training(parts.model)
        _announce_tuning(task, is_tuned=bool(payload.held_out))
        scorer, metrics = context.scorer(task, parts.tokenizer), {}
        if payload.held_out:
            scored = _calibrated(parts, scored)
            rows = CachedRows.at(payload.held_out)
            findings |= findings_of(scorer, scored.total, rows, is_tuned)
            metrics = scored.metrics(task)
        other = " or --class-weights balanced" if isinstance(task, Classify) else ""
        other = " or more --unlabeled texts" if options.teacher else other
        advice = f"If the labels are right, try another --lr or more --epochs{other}."
        warnings += check_scores(task, scored, advice) if scored.total else []
        more |= describe(scorer, parts.model, metrics)
        return context.finish(
            parts.tokenizer.hf_tokenizer,
            parts.hparams.max_length,
            task=task.name,
            rows=payload.rows,
            eval_rows=payload.eval_rows,
            warnings=warnings,
            metrics=metrics,
            findings=findings,
            trust=_trust(parts, context, scored.total if payload.held_out else {}),
            more={"model": name, "candidates": plan.candidates} | more,
            decoding=task.settings,
            settings=spec.manifest["settings"] | settings,
        )


def _score_start(
    parts: Parts, payload: FinetunePayload, context: TrainContext
) -> MetricStates | None:
    """Score a search model before it trains. A resumed run has not yet restored its weights."""
    if not (isinstance(parts.task, Search) and payload.held_out):
        return None
    scorer = context.scorer(parts.task, parts.tokenizer)
    return scorer.score(CachedRows.at(payload.held_out), payload.eval_rows, quiet=True)


def _fit_and_score(
    parts: Parts, payload: FinetunePayload, context: TrainContext, max_seconds: float
) -> MetricStates:
    """Train, and return the metric states of the final model."""
    hparams, state = parts.hparams, context.state
    scorer = context.scorer(parts.task, parts.tokenizer)
    held_out: Iterable[Row] = CachedRows.at(payload.held_out) if payload.held_out else ()
    latest: dict[int, MetricStates] = {}  # of the best model and the last; saves scoring one twice

    def score() -> MetricStates:
        quiet = 0 < state.step < hparams.steps
        return scorer.score(held_out, payload.eval_rows, payload.halves, quiet)

    def validate() -> dict[str, float]:
        for step in latest.keys() - {state.best_step}:
            del latest[step]
        scored = latest[state.step] = score()
        return scored.metrics(parts.tuned(scored))

    validation = Validation(validate, hparams.eval_every, hparams.patience) if held_out else None
    fit(parts, context, parts.store, validation, max_seconds)
    if held_out:
        return latest.get(state.best_step or state.step) or score()
    if not payload.sample:
        return MetricStates({}, {})
    return scorer.score(map(row_from_json, payload.sample), len(payload.sample), quiet=True)


def _calibrated(parts: Parts, scored: MetricStates) -> MetricStates:
    """Fold a temperature into a classifier's last layer, so that any library's scores have it."""
    is_trained = parts.hparams.steps or parts.hparams.warm_start_rows
    if not (isinstance(parts.task, Classify) and is_trained):
        return scored
    total = calibration.tempered(scored.total) if parts.model.can_warm_start else scored.total
    if (temperature := total.get("temperature", 1)) != 1:
        for parameter in parts.model.output.parameters():
            parameter.data.div_(temperature)
        log.info(f"Divided the logits by {temperature:.2f}, so that scores match accuracy.")
    return replace(scored, total=total)


def _trust(parts: Parts, context: TrainContext, validated: MetricState) -> Trust | None:
    if not isinstance(parts.task, Classify):
        return None
    hparams, layers = parts.hparams, getattr(parts.model.hf_model.config, "num_hidden_layers", 1)
    trained = context.state.step * hparams.batch_size * max(1 - hparams.freeze_layers / layers, 0)
    reads = trained / FORWARD + hparams.warm_start_rows
    return trust_of(context, parts.task, validated, parts.store, reads)


def _announce_model(parts: Parts, context: TrainContext) -> None:
    start, hparams, rank = parts.start, parts.hparams, parts.options.lora
    path = "packed" if parts.model.is_packed else "stock module, grouped by length"
    head = ", keeping its head and labels" if start.keeps_head and start.labels else ""
    lora = f", with LoRA of rank {rank}" if rank else ""
    frozen = f", with {counted(hparams.freeze_layers, 'layer')} frozen" * bool(
        hparams.freeze_layers
    )
    layers = parts.options.keep_layers
    head += f", cut to {counted(layers, 'layer')}" if layers else ""
    log.info(f"Model {start.model[0]} ({path}){head}{frozen}{lora}, on {context.where}")


def _announce_plan(parts: Parts, payload: FinetunePayload) -> None:
    hparams = parts.hparams
    if hparams.steps:
        unit = "rows" if len(parts.store) == payload.rows else f"of {len(parts.store):,} examples"
        limit = "up to" if parts.task.settings.get("overlap") is None else "windows of"
        log.info(
            f"Plan: {counted(hparams.steps, 'step')} of {hparams.batch_size} {unit} (epochs "
            f"{hparams.epochs:g}), learning rate {hparams.lr:g}, "
            f"{limit} {hparams.max_length} tokens"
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
