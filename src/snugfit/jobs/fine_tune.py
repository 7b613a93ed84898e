"""Builds the parts of a classification run, runs the loop, and saves the model."""

import math
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np
import torch

from snugfit.core.console import log, progress
from snugfit.core.seeds import derive_seed
from snugfit.data.plan import BatchPlan, sample_rows
from snugfit.data.store import Store
from snugfit.data.tokenizer import Tokenizer
from snugfit.engine.device import Device
from snugfit.engine.evaluation import evaluate, infer
from snugfit.engine.learner import Learner
from snugfit.engine.loop import Loop, Validation
from snugfit.engine.optimizer import Optimizer
from snugfit.engine.schedule import Phases
from snugfit.engine.state import diverged
from snugfit.jobs import defaults, running
from snugfit.jobs.defaults import Recipe
from snugfit.jobs.inputs import Inputs
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder, defining
from snugfit.jobs.stores import store_of
from snugfit.models.classifier import Classifier, StockClassifier
from snugfit.models.config import set_dropout
from snugfit.models.embedding import training_used_rows
from snugfit.models.loading import load_classifier, load_config, load_tokenizer
from snugfit.tasks.classify import Batch, Classify, balanced_weights
from snugfit.tasks.task import Tally
from snugfit.tasks.warm_start import fit_head

_CHECK_ROWS = 128


@dataclass(frozen=True)
class _Parts:
    recipe: Recipe
    tokenizer: Tokenizer
    store: Store
    eval_store: Store | None
    task: Classify
    model: Classifier
    device: Device
    scoring: Device  # the same device, in the precision that `evaluate` uses


def fine_tune(
    inputs: Inputs, options: TrainOptions, folder: RunFolder, resuming: bool
) -> TrainResult:
    parts = _build(inputs, options, folder.manifest if resuming else None)
    if not resuming:  # only now, so that --overwrite discards nothing for a run that cannot start
        folder.start(_manifest(inputs, options, parts.recipe))
    _announce(inputs, parts)

    leg = running.Leg.begin(folder, options)
    if parts.recipe.warm_start_rows and not leg.resumed_from:
        _warm_start(parts, options.seed)
    tally = _fit(parts, options, leg)
    return leg.finish(
        parts.model.stock,
        parts.tokenizer.stock,
        parts.recipe.max_length,
        task="classify",
        rows=len(inputs.rows),
        eval_rows=len(inputs.eval_rows),
        warnings=_judge(parts.task, tally),
        metrics=parts.task.metrics(tally) if parts.eval_store else {},
    )


def _build(inputs: Inputs, options: TrainOptions, earlier: dict[str, Any] | None) -> _Parts:
    """The weights come last, after everything else that could be refused."""
    device, scoring = running.devices(options)
    config = load_config(inputs.model)
    set_dropout(config, options.dropout, options.attention_dropout)
    stock_tokenizer = load_tokenizer(inputs.tokenizer, config)
    if earlier:
        recipe = Recipe(**{f.name: earlier["settings"][f.name] for f in fields(Recipe)})
    else:
        recipe = _choose_recipe(inputs, options, config, stock_tokenizer)

    tokenizer = Tokenizer(stock_tokenizer, recipe.max_length)
    store = store_of(inputs.rows, tokenizer, "training rows")
    held = store_of(inputs.eval_rows, tokenizer, "validation rows") if inputs.eval_rows else None
    balanced = options.class_weights == "balanced"
    task = Classify(inputs.labels, balanced_weights(inputs.rows.counts) if balanced else None)

    torch.manual_seed(derive_seed(options.seed, "head"))
    model = load_classifier(inputs.model, config, None if inputs.keeps_head else inputs.labels)
    return _Parts(recipe, tokenizer, store, held, task, model.to(device.where), device, scoring)


def _warm_start(parts: _Parts, seed: int) -> None:
    model, task = parts.model, parts.task
    if not model.can_warm_start:
        log.info("No warm start: this model's head is not one linear layer on each row's state.")
        return

    def features_of(batch: Batch) -> torch.Tensor:
        return model.features(batch.inputs).float()

    sample = sample_rows(len(parts.store), parts.recipe.warm_start_rows, seed)
    log.info(f"Warm start: fitting the head on {len(sample):,} rows")
    features, classes, weights = [], [], []
    with progress("Warm start", len(sample), "rows") as advance:
        for chunk in parts.store.chunks(sample):
            for rows, states in infer(features_of, task, chunk, parts.device):
                features.append(states)
                classes.append(chunk["class"].values[rows].astype(np.int64))
                weights.append(task.weights(chunk)[rows])
            advance(len(chunk))
    x, y, w = (torch.from_numpy(np.concatenate(part)) for part in (features, classes, weights))
    fit_head(model, x, y, w, soften=parts.recipe.steps > 0)


def _fit(parts: _Parts, options: TrainOptions, leg: running.Leg) -> Tally:
    """Run the loop, and return the tally of the model that it leaves."""
    recipe, store, model, task = parts.recipe, parts.store, parts.model, parts.task
    latest: dict[int, Tally] = {}  # by step; saves scoring the final model twice

    def validate() -> dict[str, float]:
        latest.clear()
        latest[state.step] = _tally(parts)
        return task.metrics(latest[state.step])

    plan = BatchPlan(len(store), recipe.batch_size, options.seed)
    settings, state = running.optimizer_settings(options), leg.state
    schedule = running.schedule(options, recipe.lr, recipe.steps, recipe.warmup_steps)
    validation = Validation(validate, recipe.eval_every, recipe.patience)
    with training_used_rows(model.stock, store.vocabulary):
        Loop(
            learner=Learner(model, task, Optimizer(model.stock, settings), parts.device),
            batch_at=lambda step: store.take(plan.batch(step)),
            schedule=Phases((schedule,)),
            seed=options.seed,
            validation=validation if parts.eval_store else None,
            checkpoints=leg.checkpoints,
            record=leg.folder.record,
            state=state,
        ).run()
    return latest.get(state.best_step or state.step) or _tally(parts)


def _tally(parts: _Parts) -> Tally:
    """Score the validation rows or, without any, enough training rows to notice a collapse."""
    if parts.eval_store:
        chunks = parts.eval_store.chunks()
    else:
        chunks = parts.store.chunks(sample_rows(len(parts.store), _CHECK_ROWS, seed=0))
    return evaluate(parts.model, parts.task, chunks, parts.scoring)


def _choose_recipe(inputs: Inputs, options: TrainOptions, config: Any, tokenizer: Any) -> Recipe:
    rows, texts = inputs.rows, len(inputs.rows.source.columns.text)
    length = defaults.max_length(options.max_length, config, tokenizer, texts, rows)
    held_out = len(inputs.eval_rows) if inputs.eval_share else 0
    shape = defaults.Shape(len(rows), len(inputs.labels), texts == 2, held_out)
    return defaults.choose_recipe(options, config, length, shape, new_head=not inputs.keeps_head)


def _manifest(inputs: Inputs, options: TrainOptions, recipe: Recipe) -> dict[str, Any]:
    settled = replace(
        options, task="classify", model=inputs.model.name, eval_share=inputs.eval_share
    )
    return {
        "task": settled.task,
        "options": defining(options),
        "settings": defining(settled) | asdict(inputs.rows.source.columns) | asdict(recipe),
        "fingerprints": inputs.fingerprints,
        "model_revision": inputs.model.revision,
        "versions": running.versions(),
    }


def _announce(inputs: Inputs, parts: _Parts) -> None:
    model, device, recipe = parts.model, parts.device, parts.recipe
    path = "stock module, grouped by length" if isinstance(model, StockClassifier) else "packed"
    head = ", keeping its head and labels" if inputs.keeps_head else ""
    log.info(f"Model {inputs.model.name} ({path}){head}, on {device}")
    if recipe.steps:
        log.info(
            f"Plan: {recipe.steps:,} steps of {recipe.batch_size} rows (epochs {recipe.epochs:g}), "
            f"learning rate {recipe.lr:g}, texts up to {recipe.max_length} tokens"
        )
    elif not recipe.warm_start_rows:
        log.warning("With no steps and no warm start, the model is saved without any training.")


def _judge(task: Classify, tally: Tally) -> list[str]:
    """Refuse a broken model, and warn of a useless one."""
    if not math.isfinite(tally["loss"]):
        raise diverged("the model's outputs are not finite")
    if (collapse := task.collapse(tally)) is None:
        return []
    advice = "If the labels are right, try another --lr, more --epochs or --class-weights balanced."
    log.warning(f"{collapse} {advice}")
    return [collapse]
