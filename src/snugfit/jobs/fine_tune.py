"""Builds the parts of a fine-tuning run, runs the loop, and saves the model."""

import math
from contextlib import ExitStack
from dataclasses import asdict, dataclass, fields, replace
from itertools import islice
from typing import Any

import torch

from snugfit.core.console import log
from snugfit.core.seeds import derive_seed
from snugfit.data.labelled import keep
from snugfit.data.plan import BatchPlan, sample_rows
from snugfit.data.store import Store
from snugfit.data.tokenizer import Tokenizer
from snugfit.engine.device import Device
from snugfit.engine.learner import Learner
from snugfit.engine.loop import Loop, Validation
from snugfit.engine.optimizer import Optimizer
from snugfit.engine.schedule import Phases
from snugfit.engine.state import diverged
from snugfit.jobs import defaults, heads, running
from snugfit.jobs.defaults import Recipe
from snugfit.jobs.inputs import Inputs
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder, defining
from snugfit.jobs.scoring import Scorer, Tallies
from snugfit.jobs.stores import store_of
from snugfit.jobs.tasks import changed, new_task, saved_settings, with_settings
from snugfit.models.config import set_dropout
from snugfit.models.embedding import training_used_rows
from snugfit.models.loading import load_config, load_for_task, load_tokenizer
from snugfit.models.lora import training_adapters
from snugfit.tasks.classify import Classify, balanced_weights
from snugfit.tasks.regress import Regress
from snugfit.tasks.seq2seq import Seq2Seq
from snugfit.tasks.task import Supervised

_CHECK_ROWS = 128
_FITTED_ROWS = 1_000_000  # the most that a length limit is drawn from


@dataclass(frozen=True)
class _Parts:
    inputs: Inputs
    options: TrainOptions
    recipe: Recipe
    tokenizer: Tokenizer
    store: Store
    task: Supervised
    model: Any
    device: Device
    scoring: Device  # the same device, in the precision that `evaluate` uses

    def tuned(self, tallies: Tallies) -> Supervised:
        """The task with the thresholds that suit these scores, unless the user has set them."""
        return with_settings(self.task.tuned(tallies.total), vars(self.options))


def fine_tune(
    inputs: Inputs, options: TrainOptions, folder: RunFolder, resuming: bool
) -> TrainResult:
    parts = _build(inputs, options, folder.manifest if resuming else None)
    if not resuming:  # only now, so that --overwrite discards nothing for a run that cannot start
        folder.start(_manifest(parts))
    _announce(parts)

    leg, model = running.Leg.begin(folder, options), parts.model
    if not leg.resumed_from and not inputs.continued:
        _start_head(parts)
    with ExitStack() as stack:
        if isinstance(parts.task, Regress):
            stack.enter_context(heads.in_standard_units(model, parts.task, bool(inputs.continued)))
        if options.lora:
            torch.manual_seed(derive_seed(options.seed, "adapters"))
            stack.enter_context(training_adapters(model.stock, options.lora))
        stack.enter_context(training_used_rows(model.stock, parts.store.vocabulary))
        tallies = _fit(parts, leg)

    task = parts.tuned(tallies) if inputs.eval_rows else parts.task
    _announce_tuning(task, is_tuned=bool(inputs.eval_rows))
    warnings = _judge(task, tallies)
    folder.update(decoding=saved_settings(task))
    return leg.finish(
        model.stock,
        parts.tokenizer.stock,
        parts.recipe.max_length,
        task=task.name,
        rows=len(inputs.rows),
        eval_rows=len(inputs.eval_rows),
        warnings=warnings,
        metrics=tallies.metrics(task) if inputs.eval_rows else {},
    )


def _build(inputs: Inputs, options: TrainOptions, earlier: dict[str, Any] | None) -> _Parts:
    """The weights come last, after everything else that could be refused."""
    device, scoring = running.devices(options)
    config, rows = load_config(inputs.model), inputs.rows
    set_dropout(config, options.dropout, options.attention_dropout)
    stock = load_tokenizer(inputs.tokenizer, config, for_words=inputs.task == "tag")
    settled = earlier["settings"] if earlier else {}
    length = settled.get("max_length") or defaults.training_length(options, config, stock, rows)

    tokenizer, task = Tokenizer(stock, length), _choose_task(inputs, options, config)
    store = store_of(rows, task, tokenizer)
    if earlier:
        recipe = Recipe(**{field.name: settled[field.name] for field in fields(Recipe)})
    else:
        held_out = len(inputs.eval_rows) if inputs.eval_share else 0
        pairs = len(rows.source.columns.text) == 2
        shape = defaults.Shape(len(store), len(rows.labels), pairs, held_out, inputs.task)
        recipe = defaults.choose_recipe(options, config, length, shape, not inputs.continued)

    torch.manual_seed(derive_seed(options.seed, "head"))
    model = load_for_task(
        inputs.model, config, task.name, None if inputs.continued else rows.labels
    )
    if not isinstance(task, Regress) or heads.has_bias(model):
        sample = store.chunks(sample_rows(len(store), _FITTED_ROWS, seed=0))
        task = with_settings(task.fitted(rows.found, sample), vars(options))
    if isinstance(task, Seq2Seq):
        model.set_generation(task.max_new_tokens, task.beams)
    model = model.to(device.where)
    return _Parts(inputs, options, recipe, tokenizer, store, task, model, device, scoring)


def _choose_task(inputs: Inputs, options: TrainOptions, config: Any) -> Supervised:
    task = new_task(inputs.task, inputs.rows.labels, config)
    if options.class_weights == "balanced":
        task = changed(task, class_weights=balanced_weights(inputs.rows.counts), metric="macro_f1")
    metric = options.metric or inputs.rows.source.metric
    task = changed(task, metric=metric) if metric else task
    task = with_settings(task, inputs.continued.decoding if inputs.continued else {})
    return with_settings(task, vars(options))


def _start_head(parts: _Parts) -> None:
    if isinstance(parts.task, Classify) and parts.recipe.warm_start_rows:
        plan = parts.store, parts.recipe, parts.device, parts.options.seed
        heads.warm_start(parts.model, parts.task, *plan)
    elif parts.task.name in ("multilabel", "tag"):
        heads.start_at_frequencies(parts.model, parts.inputs.rows)


def _fit(parts: _Parts, leg: running.Leg) -> Tallies:
    """Run the loop, and return the tallies of the model that it leaves."""
    options, recipe, store, held = parts.options, parts.recipe, parts.store, parts.inputs.eval_rows
    scorer, state = Scorer(parts.model, parts.task, parts.tokenizer, parts.scoring), leg.state
    kept = keep(held) if held else ()
    latest: dict[int, Tallies] = {}  # of the best model and the last; saves scoring one twice

    def score() -> Tallies:
        return scorer.tally(kept, held.source, len(held), quiet=0 < state.step < recipe.steps)

    def validate() -> dict[str, float]:
        for step in latest.keys() - {state.best_step}:
            del latest[step]
        tallies = latest[state.step] = score()
        return tallies.metrics(parts.tuned(tallies))

    plan = BatchPlan(len(store), recipe.batch_size, options.seed)
    optimizer = Optimizer(parts.model.stock, running.optimizer_settings(options))
    Loop(
        learner=Learner(parts.model, parts.task, optimizer, parts.device),
        batch_at=lambda step: store.take(plan.batch(step)),
        schedule=Phases((running.schedule(options, recipe.lr, recipe.steps, recipe.warmup_steps),)),
        seed=options.seed,
        validation=Validation(validate, recipe.eval_every, recipe.patience) if held else None,
        checkpoints=leg.checkpoints,
        record=leg.folder.record,
        state=state,
    ).run()
    if held:
        return latest.get(state.best_step or state.step) or score()
    return _check_on_training_rows(parts, scorer)


def _check_on_training_rows(parts: _Parts, scorer: Scorer) -> Tallies:
    """Enough of them to notice a collapse. Only a few where there is none to notice."""
    rows, count = parts.inputs.rows, 4 if parts.task.name in ("qa", "seq2seq") else _CHECK_ROWS
    stride = max(min(len(rows), 100_000) // count, 1)
    sample = list(islice(rows, 0, stride * count, stride))
    return scorer.tally(sample, rows.source, len(sample), quiet=True)


def _manifest(parts: _Parts) -> dict[str, Any]:
    inputs, options = parts.inputs, replace(parts.options, model=parts.inputs.model_name)
    choices = {"task": inputs.task, "metric": parts.task.metric, "eval_share": inputs.eval_share}
    choices |= {"model": inputs.model.name, **asdict(inputs.rows.source.columns)}
    renamed = {old: new for old, new in inputs.rows.names.items() if old != new}
    return {
        "task": inputs.task,
        "options": defining(options),
        "settings": defining(options) | choices | asdict(parts.recipe),
        "spellings": (inputs.continued.spellings if inputs.continued else {}) | renamed,
        "fingerprints": inputs.fingerprints,
        "model_revision": inputs.model.revision,
        "versions": running.versions(),
    }


def _announce(parts: _Parts) -> None:
    inputs, recipe, rank = parts.inputs, parts.recipe, parts.options.lora
    path = "packed" if parts.model.is_packed else "stock module, grouped by length"
    head = ", keeping its head and labels" if inputs.continued and inputs.rows.labels else ""
    lora = f", with LoRA of rank {rank}" if rank else ""
    log.info(f"Model {inputs.model.name} ({path}){head}{lora}, on {parts.device}")
    if recipe.steps:
        unit = (
            "rows" if len(parts.store) == len(inputs.rows) else f"of {len(parts.store):,} examples"
        )
        log.info(
            f"Plan: {recipe.steps:,} steps of {recipe.batch_size} {unit} (epochs "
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


def _judge(task: Supervised, tallies: Tallies) -> list[str]:
    """Refuse a broken model, and warn of a useless one."""
    if not math.isfinite(tallies.total["loss"]):
        raise diverged("the model's outputs are not finite")
    if (collapse := task.collapse(tallies.total)) is None:
        return []
    weights = " or --class-weights balanced" if isinstance(task, Classify) else ""
    log.warning(f"{collapse} If the labels are right, try another --lr or more --epochs{weights}.")
    return [collapse]
