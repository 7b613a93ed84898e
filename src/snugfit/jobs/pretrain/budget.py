"""`pretrain --budget`: timing a few steps, and fitting the plan into the time that is left."""

import time
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from snugfit.core.console import log
from snugfit.engine.evaluation import evaluate
from snugfit.engine.learner import Learner
from snugfit.jobs.pretrain.parts import Parts
from snugfit.jobs.pretrain.phases import Phase, phase_options
from snugfit.jobs.pretrain.plan import Plan, make_plan
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.stages import Stages

_TRIAL_SHARES = 0.015, 0.04  # of the budget, for the two timings
_LONGEST_TRIAL = 30.0  # seconds
_END_SECONDS = 2.5  # for the initial weights, the report and the exit
_OVERTIME = 0.05  # of the budget. A run that falls so far behind its plan is stopped.
_SCORED_ROWS = 16


class Pace(NamedTuple):
    """The seconds that a trial measured."""

    load: float
    steps: Sequence[float]  # one step of each phase
    validation: float


def budgeted(stages: Stages, parts: Parts, usual: Plan, started: float) -> tuple[Plan, float]:
    """Return the plan that fits the budget, and the seconds that its loop may take.

    Both are stored when they are chosen, so that a resumed run repeats them.
    """
    stages.begin(lambda: parts.model(usual.dropout))
    settings, seconds = stages.once("plan", lambda: _choose(stages, parts, usual, started))
    return Plan.stored_in(settings), seconds


def _choose(
    stages: Stages, parts: Parts, usual: Plan, started: float
) -> tuple[dict[str, Any], float]:
    """Time twice: the first pace settles the batch size and the dropout, which change the pace."""
    assert parts.options.budget
    budget, plan, options = 60 * parts.options.budget, usual, phase_options(parts.options)
    for trial_share in _TRIAL_SHARES:
        pace = _time_plan(stages, parts, plan, min(trial_share * budget, _LONGEST_TRIAL))
        left = stages.comm.broadcast_json(started + budget - time.time())
        left -= 2 * pace.load + _END_SECONDS  # saving takes about as long as loading
        share = affordable_share(left, pace, plan, usual)
        plan = make_plan(options, parts.splits, parts.config, parts.tokens, share)
        options = [
            replace(own, batch_size=phase.batch_size, dropout=plan.dropout)
            for own, phase in zip(options, plan.phases, strict=True)
        ]
    if share == 1:
        log.info("The whole run fits into the --budget; --epochs and --max-steps set its length.")
    elif left < sum(pace.steps) + pace.validation:
        log.warning("Reading, loading and one step alone take longer than the --budget.")
    return plan.settings, max(left - pace.validation, 0) + _OVERTIME * budget


def affordable_share(seconds: float, pace: Pace, timed: Plan, usual: Plan) -> float:
    """Return how much of the `usual` plan fits into `seconds`, at the pace of the `timed` one."""
    phases = list(zip(usual.phases, timed.phases, pace.steps, strict=True))
    between = pace.validation / timed.eval_every
    whole = sum(full.examples / own.batch_size * (step + between) for full, own, step in phases)
    seconds = max(seconds - len(phases) * pace.validation, 0)  # each phase ends with one
    return 1.0 if whole <= seconds else seconds / whole


def _time_plan(stages: Stages, parts: Parts, plan: Plan, seconds: float) -> Pace:
    """Time a model that is then dropped. Every worker gets rank 0's figures."""
    began = time.monotonic()
    model = parts.model(plan.dropout)
    with stages.trial("pace", model) as context:
        learner = context.learner(parts.objective.task(parts.config), parts.updates(model))
        load, each = time.monotonic() - began, seconds / len(plan.phases)
        steps = [_time_step(learner, parts, *phase, each) for phase in enumerate(plan.phases)]
        pace = Pace(load, steps, _time_validation(context, parts))
    return Pace(*stages.comm.broadcast_json(pace))


def _time_step(learner: Learner, parts: Parts, index: int, phase: Phase, seconds: float) -> float:
    comm, times = learner.optimizer.comm, list[float]()

    def timed(rows: int, step: int) -> float:
        began, endless = time.monotonic(), replace(phase, batch_size=rows, examples=1 << 62)
        learner.step(parts.batch(index, endless, step, comm), 0.0, step).tolist()
        return comm.broadcast_json(time.monotonic() - began)

    timed(min(phase.batch_size, 2 * comm.size), 0)  # which builds the kernels
    while not times or (sum(times) < seconds and len(times) < phase.steps):
        times.append(timed(phase.batch_size, len(times)))
    return fmean(times[len(times) // 4 :])  # the first ones also allocate


def _time_validation(context: TrainContext, parts: Parts) -> float:
    held_out, task = parts.splits[-1].held_out, parts.objective.task(parts.config)
    if not (rows := min(held_out.rows, _SCORED_ROWS)):
        return 0.0
    began = time.monotonic()
    evaluate(context.model, task, [held_out.take(np.arange(rows), 0)], context.scoring)
    return (time.monotonic() - began) * held_out.rows / rows / context.comm.size
