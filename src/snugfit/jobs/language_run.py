"""Builds the parts of a pre-training run, runs the loop, and saves the model."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted
from snugfit.core.examples import Examples
from snugfit.core.seeds import derive_seed
from snugfit.data.plan import BatchPlan
from snugfit.engine.evaluation import evaluate
from snugfit.engine.learner import Learner
from snugfit.engine.loop import Loop, Validation
from snugfit.engine.optimizer import Optimizer
from snugfit.engine.schedule import Phases
from snugfit.engine.state import diverged
from snugfit.jobs import phases, running
from snugfit.jobs.language_inputs import LanguageInputs
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.phases import Phase
from snugfit.jobs.results import TrainResult
from snugfit.jobs.run_folder import RunFolder, defining
from snugfit.models.config import position_limit
from snugfit.models.loading import load_language_model, new_language_model
from snugfit.tasks.objectives import Feed


@dataclass(frozen=True)
class _Stage:
    """A phase with its rows."""

    phase: Phase
    train: Feed
    held: Feed
    seed: int

    def batch(self, step: int) -> Examples:
        """Batches run on from one epoch into the next, and masks change with the epoch."""
        size = self.phase.batch_size
        plan = BatchPlan(self.train.rows, size, self.seed)
        parts = plan.stretch(step * size, min((step + 1) * size, self.phase.examples))
        return Examples.join(
            [self.train.take(rows, derive_seed(self.seed, "masks", epoch)) for epoch, rows in parts]
        )


def run(
    inputs: LanguageInputs, options: PretrainOptions, folder: RunFolder, resuming: bool
) -> TrainResult:
    device, scoring = running.devices(options)
    earlier = folder.manifest["settings"] if resuming and folder.manifest else None
    options, stages = _settle(inputs, given := options, earlier)
    torch.manual_seed(derive_seed(options.seed, "weights"))
    kind = inputs.config, inputs.objective.has_pairs
    model = load_language_model(inputs.model, *kind) if inputs.model else new_language_model(*kind)
    model.to(device.where)
    if not resuming:  # only now, so that --overwrite discards nothing for a run that cannot start
        folder.start(_manifest(inputs, given, options, stages))
    path = "packed" if model.is_packed else "stock module"
    name = inputs.model.name if inputs.model else f"new {options.arch}, {options.size}"
    size = sum(parameter.numel() for parameter in model.parameters())
    log.info(f"Model {name} ({size / 1e6:.1f}M parameters, {path}), on {device}")
    _announce(stages, options)

    leg, task = running.Leg.begin(folder, options), inputs.objective.task(inputs.config)
    schedule = Phases(
        tuple(
            running.schedule(options, s.phase.lr, s.phase.steps, s.phase.warmup_steps)
            for s in stages
        )
    )
    latest: dict[int, dict[str, float]] = {}  # by step; saves scoring the final model twice

    def batch_at(step: int) -> Examples:
        phase, own_step = schedule.locate(step)
        return stages[phase].batch(own_step)

    def validate() -> dict[str, float]:
        """At the length of the phase that the model has last been through."""
        held = stages[schedule.locate(leg.state.step - 1)[0]].held
        latest.clear()
        latest[leg.state.step] = task.metrics(evaluate(model, task, held.chunks(), scoring))
        return latest[leg.state.step]

    validates = all(stage.held.rows for stage in stages)
    rule = "adamw" if options.optimizer == "adamw" else f"lamb-{options.lamb_variant}"
    optimizer = Optimizer(model.stock, running.optimizer_settings(options, rule))
    validation = Validation(validate, options.eval_every or 1, patience=0, keeps_best=False)
    Loop(
        learner=Learner(model, task, optimizer, device),
        batch_at=batch_at,
        schedule=schedule,
        seed=options.seed,
        validation=validation if validates else None,
        checkpoints=leg.checkpoints,
        record=folder.record,
        state=leg.state,
    ).run()
    del optimizer  # its moments, before the weights are copied to be saved
    metrics = (latest.get(leg.state.step) or validate()) if validates else {}
    if not math.isfinite(metrics.get("loss", 0)):
        raise diverged("the model's outputs are not finite")

    # A new model has learnt no position past its longest phase, so its tokenizer stops there.
    longest = max(stage.phase.max_length for stage in stages)
    return leg.finish(
        model.stock,
        inputs.tokenizer,
        max(longest, inputs.tokenizer.model_max_length) if inputs.model else longest,
        task=inputs.objective.name,
        rows=stages[0].train.rows,
        eval_rows=stages[-1].held.rows,
        metrics=metrics,
        warnings=[],
    )


def _settle(
    inputs: LanguageInputs, options: PretrainOptions, earlier: dict[str, Any] | None
) -> tuple[PretrainOptions, list[_Stage]]:
    """Make every choice that was left open, or take those that the run began with."""
    material, config = inputs.material, inputs.config
    share = earlier["eval_share"] if earlier else options.eval_share
    share = phases.eval_share(material.tokens) if share is None else share
    usual = min(material.usual_length, position_limit(config) or material.usual_length)
    stages = []
    for index, own in enumerate(phases.phase_options(options)):
        phase = Phase(**earlier["phases"][index]) if earlier else None
        length = phase.max_length if phase else own.max_length or usual
        train, held = material.feeds(inputs.objective, length, share)
        if not train.rows:
            raise UserError("No text is left to train on. Lower --eval-share, or add text.")
        phase = phase or phases.settle_phase(own, config, length, train.rows, material.tokens)
        stages.append(_Stage(phase, train, held, derive_seed(options.seed, "phase", index)))

    first, steps = stages[0], sum(stage.phase.steps for stage in stages)
    every = earlier["eval_every"] if earlier else options.eval_every
    settled = replace(
        options,
        objective=inputs.objective.name,  # type: ignore[arg-type]
        model=inputs.model.name if inputs.model else None,
        eval_share=share,
        eval_every=every or phases.eval_every(first.phase, steps, first.held.rows),
        max_length=first.phase.max_length,
        batch_size=first.phase.batch_size,
        lr=first.phase.lr,
    )
    return settled, stages


def _manifest(
    inputs: LanguageInputs, given: PretrainOptions, settled: PretrainOptions, stages: list[_Stage]
) -> dict[str, Any]:
    return {
        "task": inputs.objective.name,
        "options": defining(given),
        "settings": defining(settled) | {"phases": [asdict(stage.phase) for stage in stages]},
        "fingerprints": inputs.fingerprints,
        "model_revision": inputs.model.revision if inputs.model else None,
        "versions": running.versions(),
    }


def _announce(stages: list[_Stage], options: PretrainOptions) -> None:
    for number, stage in enumerate(stages, 1):
        phase, title = stage.phase, f"Phase {number}" if len(stages) > 1 else "Plan"
        log.info(
            f"{title}: {options.objective}, {counted(phase.steps, 'step')} of {phase.batch_size:,} "
            f"rows of {phase.max_length} tokens ({phase.examples / stage.train.rows:.3g} epochs of "
            f"{stage.train.rows:,} rows, {stage.held.rows:,} more held out), {options.optimizer} "
            f"at {phase.lr:g}"
        )
