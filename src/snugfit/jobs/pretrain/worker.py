"""A worker's part in pre-training: it builds the parts, runs the loop, and saves the model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from snugfit.core.console import log
from snugfit.core.errors import counted
from snugfit.core.examples import Examples
from snugfit.core.seeds import derive_seed
from snugfit.data.corpus.gatherer import SHARD_TOKENS
from snugfit.data.tokens.plan import BatchPlan
from snugfit.engine.communicator import Communicator
from snugfit.engine.evaluation import evaluate
from snugfit.engine.loop import Validation
from snugfit.engine.optim.schedule import Phases
from snugfit.engine.state import diverged
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.preparation.pretrain_data import pretrain_data_at
from snugfit.jobs.pretrain.inputs import config_from_scratch, open_objective
from snugfit.jobs.pretrain.phases import Phase
from snugfit.jobs.report.fills import fills_of
from snugfit.jobs.results import TrainResult
from snugfit.jobs.training import setup
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.spec import JobSpec, from_json, model_at
from snugfit.launch.launcher import WorkerContext
from snugfit.models.config import set_dropout
from snugfit.models.loading import load_config, load_language_model, new_language_model
from snugfit.tasks.pretraining.denoising import Denoising
from snugfit.tasks.pretraining.objectives import ExampleSource


@dataclass(frozen=True)
class PretrainPayload:
    """The addresses of the staged inputs."""

    model: Sequence[str] | None  # its name and its address; None for a new model
    tokenizer: Sequence[str]
    data: dict[str, Any]


@dataclass(frozen=True)
class _PhaseData:
    """A phase with its training and held-out rows."""

    phase: Phase
    train: ExampleSource
    held_out: ExampleSource
    seed: int

    def batch(self, step: int, comm: Communicator) -> Examples:
        """Make this worker's rows of a step, and only those: a batch may have tens of thousands.

        Batches run on from one epoch into the next, and the masks change with the epoch.
        """
        size, run = self.phase.batch_size, SHARD_TOKENS // self.phase.max_length
        run_blocks = -(-run // BatchPlan.block_rows)
        plan = BatchPlan(self.train.rows, size, self.seed, run_blocks=run_blocks)
        parts = list(plan.stretch(step * size, min((step + 1) * size, self.phase.examples)))
        rows = np.concatenate([rows for _, rows in parts])
        epochs = np.concatenate([np.full(len(rows), epoch) for epoch, rows in parts])
        own = comm.local_indices(self.train.lengths(rows))
        if not len(own):
            return self.train.take(rows[:1], 0).take(own)
        rows, epochs = rows[own], epochs[own]
        seeds = {n: derive_seed(self.seed, "masks", n) for n in np.unique(epochs).tolist()}
        return Examples.join([self.train.take(rows[epochs == n], seeds[n]) for n in seeds])


def run_worker(spec: JobSpec, worker: WorkerContext) -> TrainResult:
    options, settings = from_json(PretrainOptions, spec.options), spec.manifest["settings"]
    payload, name = from_json(PretrainPayload, spec.payload), spec.manifest["task"]
    start = model_at(*payload.model) if payload.model else None
    config = start and load_config(start)
    tokenizer, objective = open_objective(name, model_at(*payload.tokenizer), config, options)
    data, stages = pretrain_data_at(payload.data), []
    for index, phase in enumerate(Phase(**each) for each in settings["phases"]):
        sources = data.sources(objective, phase.max_length, settings["eval_share"])
        stages.append(_PhaseData(phase, *sources, derive_seed(options.seed, "phase", index)))
    longest = max(stage.phase.max_length for stage in stages)

    config = config or config_from_scratch(options, tokenizer, objective, longest)
    set_dropout(config, options.dropout, options.attention_dropout)
    torch.manual_seed(derive_seed(options.seed, "weights"))
    kind = config, objective.has_pairs
    model = load_language_model(start, *kind) if start else new_language_model(*kind)
    with setup.train_context(spec, options, worker, model) as context:
        path = "packed" if model.is_packed else "stock module"
        title = start.name if start else f"new {options.arch}, {options.size}"
        size = sum(parameter.numel() for parameter in model.parameters())
        log.info(f"Model {title} ({size / 1e6:.1f}M parameters, {path}), on {context.where}")
        _announce(stages, settings)
        task = objective.task(config)
        metrics = _fit(context, task, stages, settings)
        if not math.isfinite(metrics.get("loss", 0)):
            raise diverged("the model's outputs are not finite")
        shown = stages[-1].held_out if stages[-1].held_out.rows else stages[-1].train
        is_main = context.comm.is_main
        findings = fills_of(model, task, shown, tokenizer, context.scoring) if is_main else {}
        return context.finish(
            tokenizer,
            # A new model has learnt no position past its longest phase.
            max(longest, tokenizer.model_max_length) if start else longest,
            task=name,
            rows=stages[0].train.rows,
            eval_rows=stages[-1].held_out.rows,
            metrics=metrics,
            warnings=[],
            findings=findings,
        )


def _fit(
    context: TrainContext, task: Denoising, stages: list[_PhaseData], settings: dict[str, Any]
) -> dict[str, float]:
    """Run the training loop, and return the metrics of the final model."""
    comm, phases = context.comm, [stage.phase for stage in stages]
    schedules = [setup.schedule(context.options, p.lr, p.steps, p.warmup_steps) for p in phases]
    schedule = Phases(tuple(schedules))
    latest: dict[int, dict[str, float]] = {}  # by step; saves scoring the final model twice

    def batch_at(step: int) -> Examples:
        phase, own_step = schedule.locate(step)
        return stages[phase].batch(own_step, comm)

    def validate() -> dict[str, float]:
        """Validate at the sequence length of the phase that took the last step."""
        step = context.state.step
        own = stages[schedule.locate(step - 1)[0]].held_out.chunks(comm.rank, comm.size)
        latest.clear()
        latest[step] = task.metrics(evaluate(context.model, task, own, context.scoring, comm))
        return latest[step]

    validates = all(stage.held_out.rows for stage in stages)
    rule = "adamw" if settings["optimizer"] == "adamw" else f"lamb-{settings['lamb_variant']}"
    validation = Validation(validate, settings["eval_every"], patience=0, keeps_best=False)
    seed = context.options.seed
    context.fit(task, batch_at, schedules, seed, validation if validates else None, rule)
    return (latest.get(context.state.step) or validate()) if validates else {}


def _announce(stages: list[_PhaseData], settings: dict[str, Any]) -> None:
    for number, stage in enumerate(stages, 1):
        phase, title = stage.phase, f"Phase {number}" if len(stages) > 1 else "Plan"
        log.info(
            f"{title}: {settings['objective']}, {counted(phase.steps, 'step')} of "
            f"{phase.batch_size:,} rows of {phase.max_length} tokens "
            f"({phase.examples / stage.train.rows:.3g} epochs of "
            f"{stage.train.rows:,} rows, {stage.held_out.rows:,} more held out), "
            f"{settings['optimizer']} at {phase.lr:g}"
        )
