"""A trial: one start, briefly trained and scored by cross-validation on the training rows."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, NamedTuple

from snugfit.core.console import log
from snugfit.core.errors import UserError, figure, first_line
from snugfit.data.dataset.pool import spread_sample
from snugfit.data.dataset.survey import bucket
from snugfit.data.schema.rows import Row
from snugfit.data.schema.task_schemas import SCHEMAS, Schema
from snugfit.jobs.finetune.budget import Clock, Pace, TrialSize, with_steps
from snugfit.jobs.finetune.parts import Parts, StartPayload, fit, head_started, load_parts
from snugfit.jobs.inference.scoring import MetricStates
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.training.stages import Stages
from snugfit.models.freezing import can_store_states
from snugfit.tasks.supervised.sequence import Pooled
from snugfit.tasks.task import Supervised, merged

_ONE_POSITION = 0.3  # the cost of a last layer that computes one position, against a whole layer


class Outcome(NamedTuple):
    metric: str
    score: float | None  # None if training failed
    seconds: float
    pace: Sequence[Any]  # a `Pace`
    spent: float  # of the whole budget, when the trial ended


def halves(rows: Sequence[Row], schema: Schema) -> tuple[list[Row], list[Row]]:
    """Split rows evenly within each class, keeping together those with one input or context."""
    keys = [(row.label if schema.label == "class" else "", bucket(row, schema)) for row in rows]
    if len(set(keys)) < 2:  # such as questions about one context
        return list(rows[::2]), list(rows[1::2] or rows)
    side = {key: index % 2 for index, key in enumerate(sorted(set(keys)))}
    first, second = ([r for r, k in zip(rows, keys, strict=True) if side[k] == n] for n in (0, 1))
    return first, second


def metric_of(task: Supervised) -> str:
    """Return the metric that compares starts: the task's own, unless that is a loss."""
    return next(name for name in (task.metric, *task.choices) if name != "loss")


@dataclass(frozen=True)
class Trials:
    """The runner of trials. Each is done once, however often the run is started."""

    stages: Stages
    options: TrainOptions
    clock: Clock
    rows: Sequence[Row]

    def run(self, name: str, start: StartPayload, size: TrialSize) -> Outcome:
        began = time.monotonic()
        outcome = Outcome(*self.stages.once(name, partial(self._try, name, start, size)))
        self.clock.advance_to(outcome.spent)
        when = "" if time.monotonic() - began >= outcome.seconds else ", before the stop"
        if outcome.score is not None:
            how = f"at a rate of {start.hparams['lr']:g}" if size.epochs else "frozen"
            score = f"{outcome.metric} {figure(outcome.score)}"
            log.info(f"Trial of {start.model[0]}, {how}: {score} ({outcome.seconds:.0f} s{when})")
        return outcome

    def _try(self, name: str, start: StartPayload, size: TrialSize) -> Outcome:
        began = time.monotonic()
        sample = list(spread_sample(self.rows, len(self.rows), size.rows, self.options.seed))
        sides = halves(sample, SCHEMAS[start.task_name])
        folds = [(f"{name}-{n}", sides[n], sides[1 - n]) for n in range(size.folds)]
        try:
            results = [self._fold(start, size.epochs, *fold) for fold in folds]
        except UserError as error:
            log.warning(f"The trial of {start.model[0]} failed: {first_line(error)}.")
            return Outcome("", None, time.monotonic() - began, (), self.clock.spent)
        tasks, states, paces = zip(*results, strict=True)
        state, metric = reduce(merged, states), metric_of(tasks[0])
        score = tasks[0].tuned(state).metrics(state)[metric]
        return Outcome(metric, score, time.monotonic() - began, paces[-1], self.clock.spent)

    def _fold(
        self, start: StartPayload, epochs: float, name: str, train: list[Row], test: list[Row]
    ) -> tuple[Supervised, dict[str, Any], Pace]:
        began = time.monotonic()
        parts = load_parts(start, self.options)
        load = time.monotonic() - began
        examples = parts.task.encode(train, parts.tokenizer)
        steps = math.ceil(epochs * len(examples) / parts.hparams.batch_size)
        hparams = with_steps(parts.hparams, steps, len(examples), self.options)
        with self.stages.trial(name, parts.model) as context:
            with head_started(parts := replace(parts, hparams=hparams), context, examples):
                token = fit(parts, context, examples)
            began = time.monotonic()
            scorer = context.scorer(parts.task, parts.tokenizer)
            scored: MetricStates = scorer.score(test, len(test), quiet=True)
        example = token * parts.store.tokens / len(parts.store)
        pace = Pace(load, example, (time.monotonic() - began) / len(test))
        # Each worker stores only the rows that it is dealt, and they are dealt anew each epoch.
        is_stored = context.comm.size == 1 and can_store_states(parts.model)
        return parts.task, scored.total, _with_layers(pace, parts) if is_stored else pace


def _with_layers(pace: Pace, parts: Parts) -> Pace:
    """Add what freezing would save to a pace, and take out what it did save."""
    layers = parts.model.hf_model.config.num_hidden_layers
    last = _ONE_POSITION if isinstance(parts.task, Pooled) else 1
    own = layers - bool(parts.start.hparams["pooling"])
    pace = pace._replace(layers=own, layer_share=1 / (layers - 1 + last))
    return pace._replace(
        example=pace.example / (1 - pace.frozen_share(parts.hparams.freeze_layers))
    )
