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
from snugfit.data.dataset.cached_rows import Kept, row_from_json
from snugfit.data.dataset.source import Row
from snugfit.data.tokens.plan import BatchPlan
from snugfit.data.tokens.store import Store
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.loop import Loop, Validation
from snugfit.engine.optim.schedule import Phases
from snugfit.jobs.defaults import Recipe
from snugfit.jobs.inference.runner import Loaded
from snugfit.jobs.inference.scoring import Scorer, Tallies, judged
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.report.findings import findings_of
from snugfit.jobs.results import TrainResult
from snugfit.jobs.tasks import KINDS, changed, saved_settings, with_settings
from snugfit.jobs.training import heads, setup
from snugfit.jobs.training.setup import Leg
from snugfit.jobs.training.spec import Order, model_at, revived
from snugfit.launch.launcher import Seat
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
class Brief:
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
    brief: Brief
    options: TrainOptions
    recipe: Recipe
    tokenizer: Tokenizer
    store: Store
    task: Supervised
    model: Any

    def tuned(self, tallies: Tallies) -> Supervised:
        """The task with the thresholds that suit these scores, unless the user has set them."""
        return with_settings(self.task.tuned(tallies.total), vars(self.options))


def work(order: Order, seat: Seat) -> TrainResult:
    parts = _build(order)
    brief, options, model = parts.brief, parts.options, parts.model
    with setup.leg_of(order, options, seat, model) as leg:
        _announce(parts, leg)
        if not leg.resumed_from and not brief.keeps_head:
            _start_head(parts, leg)
        with ExitStack() as stack:
            if isinstance(parts.task, Regress):
                stack.enter_context(heads.in_standard_units(model, parts.task, brief.keeps_head))
            if options.lora:
                torch.manual_seed(derive_seed(options.seed, "adapters"))
                stack.enter_context(training_adapters(model.stock, options.lora))
            stack.enter_context(training_used_rows(model.stock, parts.store.vocabulary))
            tallies = _fit(parts, leg)

        task = parts.tuned(tallies) if brief.held else parts.task
        _announce_tuning(task, is_tuned=bool(brief.held))
        tallies, findings = _calibrated(parts, tallies), {}
        if brief.held:
            scorer = Scorer.here(Loaded.of(model, task, parts.tokenizer, leg.scoring, leg.team))
            findings = findings_of(scorer, tallies.total, Kept(local_copy(place_of(brief.held))))
        weights = " or --class-weights balanced" if isinstance(task, Classify) else ""
        advice = f"If the labels are right, try another --lr or more --epochs{weights}."
        return leg.finish(
            parts.tokenizer.stock,
            parts.recipe.max_length,
            task=task.name,
            rows=brief.rows,
            eval_rows=brief.eval_rows,
            warnings=judged(task, tallies, advice),
            metrics=tallies.metrics(task) if brief.held else {},
            findings=findings,
            decoding=saved_settings(task),
        )


def _build(order: Order) -> _Parts:
    brief, options = revived(Brief, order.brief), revived(TrainOptions, order.options)
    task: Supervised = revived(KINDS[order.manifest["task"]], brief.task)
    recipe = Recipe(**{f.name: order.manifest["settings"][f.name] for f in fields(Recipe)})
    store, folder = Store.at(place_of(brief.store)), model_at(*brief.model)
    config = load_config(folder)
    set_dropout(config, options.dropout, options.attention_dropout)
    stock = load_tokenizer(model_at(*brief.tokenizer), config, for_words=task.name == "tag")

    torch.manual_seed(derive_seed(options.seed, "head"))
    model = load_for_task(folder, config, task.name, None if brief.keeps_head else brief.labels)
    if isinstance(task, Regress) and not heads.has_bias(model):
        task = changed(task, mean=0.0, spread=1.0)
    if isinstance(task, Seq2Seq):
        model.set_generation(task.max_new_tokens, task.beams)
    return _Parts(brief, options, recipe, Tokenizer(stock, recipe.max_length), store, task, model)


def _start_head(parts: _Parts, leg: Leg) -> None:
    if isinstance(parts.task, Classify) and parts.recipe.warm_start_rows:
        rows, steps = parts.recipe.warm_start_rows, parts.recipe.steps
        heads.warm_start(leg, parts.task, parts.store, rows, soften=steps > 0)
    elif parts.brief.head_bias:
        heads.set_bias(parts.model, parts.brief.head_bias)


def _fit(parts: _Parts, leg: Leg) -> Tallies:
    """Run the loop, and return the tallies of the model that it leaves."""
    brief, options, recipe, state = parts.brief, parts.options, parts.recipe, leg.state
    scorer = Scorer.here(Loaded.of(parts.model, parts.task, parts.tokenizer, leg.scoring, leg.team))
    held: Iterable[Row] = Kept(local_copy(place_of(brief.held))) if brief.held else ()
    latest: dict[int, Tallies] = {}  # of the best model and the last; saves scoring one twice
    plan = BatchPlan(len(parts.store), recipe.batch_size, options.seed)

    def batch_at(step: int) -> Examples:
        examples = parts.store.take(plan.batch(step))
        return examples.take(leg.team.share(examples["tokens"].lengths))

    def score() -> Tallies:
        quiet = 0 < state.step < recipe.steps
        return scorer.tally(held, brief.eval_rows, brief.halves, quiet)

    def validate() -> dict[str, float]:
        for step in latest.keys() - {state.best_step}:
            del latest[step]
        tallies = latest[state.step] = score()
        return tallies.metrics(parts.tuned(tallies))

    Loop(
        learner=leg.learner(parts.task),
        batch_at=batch_at,
        schedule=Phases((setup.schedule(options, recipe.lr, recipe.steps, recipe.warmup_steps),)),
        seed=options.seed,
        validation=Validation(validate, recipe.eval_every, recipe.patience) if held else None,
        keeper=leg.keeper,
        state=state,
    ).run()
    if held:
        return latest.get(state.best_step or state.step) or score()
    return scorer.tally(map(row_from_json, brief.sample), len(brief.sample), quiet=True)


def _calibrated(parts: _Parts, tallies: Tallies) -> Tallies:
    """Fold a temperature into a classifier's last layer, so that any library's scores have it."""
    is_trained = parts.recipe.steps or parts.recipe.warm_start_rows
    if not (isinstance(parts.task, Classify) and parts.brief.held and is_trained):
        return tallies
    total = calibration.tempered(tallies.total) if parts.model.can_warm_start else tallies.total
    if (temperature := total.get("temperature", 1)) != 1:
        heads.divide_logits(parts.model, temperature)
        log.info(f"Divided the logits by {temperature:.2f}, so that scores match accuracy.")
    return replace(tallies, total=total)


def _announce(parts: _Parts, leg: Leg) -> None:
    brief, recipe, rank = parts.brief, parts.recipe, parts.options.lora
    path = "packed" if parts.model.is_packed else "stock module, grouped by length"
    head = ", keeping its head and labels" if brief.keeps_head and brief.labels else ""
    lora = f", with LoRA of rank {rank}" if rank else ""
    log.info(f"Model {brief.model[0]} ({path}){head}{lora}, on {leg.where}")
    if recipe.steps:
        unit = "rows" if len(parts.store) == brief.rows else f"of {len(parts.store):,} examples"
        log.info(
            f"Plan: {counted(recipe.steps, 'step')} of {recipe.batch_size} {unit} (epochs "
            f"{recipe.epochs:g}), learning rate {recipe.lr:g}, up to {recipe.max_length} tokens"
        )
    elif not recipe.warm_start_rows:
        log.warning("With no steps and no warm start, the model is saved without any training.")


def _announce_tuning(task: Supervised, is_tuned: bool) -> None:
    settings = saved_settings(task)
    if settings.get("no_answer_threshold") is not None:
        log.info(f"The no-answer threshold is {settings['no_answer_threshold']:g}.")
    if "thresholds" in settings and is_tuned:
        log.info("The thresholds are tuned on the validation rows, which flatters their scores.")
    elif "thresholds" in settings and not settings["thresholds"]:
        log.warning("With no validation rows to tune them on, every threshold stays at 0.5.")
