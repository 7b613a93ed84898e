"""The arithmetic of `train --budget`: the clock, the size of the trials, and the final plan."""

import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from snugfit.jobs.defaults import Hyperparameters, warmup_steps
from snugfit.jobs.options import TrainOptions
from snugfit.models.hub import download_seconds

FORWARD = 0.3  # the cost of reading a row, against that of training on it
LOAD_SECONDS = 2.5  # an estimate, for loading one model
_LEAST_EPOCHS = 2  # of a trial; it takes fewer rows rather than fewer epochs
_END_SECONDS = 2.0  # for the report and the exit
_WARM_START_SHARE, _VALIDATION_SHARE = 0.3, 0.1  # the most that they take of the final run


def job_time() -> float:
    """Return the time by a clock that stands still during downloads."""
    return time.time() - download_seconds()


@dataclass
class Clock:
    """The time that is left of a budget, which a resumed run shares with its earlier starts."""

    budget: float  # in seconds
    started: float  # as from time.time(), but later by the time that downloads took

    @property
    def spent(self) -> float:
        return time.time() - self.started

    @property
    def left(self) -> float:
        return self.budget - self.spent

    def advance_to(self, spent: float) -> None:
        """Count the time of work that an earlier start did."""
        self.started -= max(spent - self.spent, 0)


class TrialSize(NamedTuple):
    """A trial halves `rows`, and each of its folds trains on one half and scores the other."""

    rows: int
    epochs: float  # 0 to fit only the head
    folds: int = 2


def trial_size(passes: float, most_rows: int, most_epochs: float) -> TrialSize:
    """Size a two-fold trial that costs as much as training on `passes` rows."""
    rows = min(most_rows, int(max(passes, 0) / (min(_LEAST_EPOCHS, most_epochs) + 2 * FORWARD)))
    return TrialSize(rows, min(most_epochs, passes / max(rows, 1) - 2 * FORWARD))


class Pace(NamedTuple):
    """The seconds that a trial measured."""

    load: float
    example: float  # to train on one, of the training data's mean length
    scored_row: float


def with_steps(
    hparams: Hyperparameters, steps: int, examples: int, options: TrainOptions
) -> Hyperparameters:
    epochs = round(steps / math.ceil(examples / hparams.batch_size), 3)
    warmup = warmup_steps(options.warmup, steps)
    return replace(hparams, steps=steps, epochs=epochs, warmup_steps=warmup)


def fit_into(
    seconds: float,
    usual: Hyperparameters,
    pace: Pace,
    examples: int,
    eval_rows: int,
    options: TrainOptions,
) -> tuple[Hyperparameters, float]:
    """Fit the usual plan into `seconds`, and return it with the seconds that its loop may take.

    With time to spare it gets up to twice the steps, if validation can then keep the best model.
    """
    validation, forward = eval_rows * pace.scored_row, FORWARD * pace.example
    seconds = max(seconds - 3 * pace.load - _END_SECONDS - validation, 0)  # saving takes two loads
    warm_rows = min(usual.warm_start_rows, max(int(_WARM_START_SHARE * seconds / forward), 200))
    seconds = max(seconds - warm_rows * forward, 0)

    keeps_best = eval_rows > 0 and usual.eval_every < usual.steps
    is_open = options.epochs is None and options.max_steps is None
    most = usual.steps * (2 if keeps_best and is_open else 1)
    extra = math.ceil(most / usual.eval_every) - 1 if keeps_best else 0  # before the last
    affordable = min(extra, int(_VALIDATION_SHARE * seconds / max(validation, 1e-9)))
    step = pace.example * min(usual.batch_size, examples)
    steps = min(most, max(int((seconds - affordable * validation) / step), 0 if warm_rows else 1))
    every = max(usual.eval_every, math.ceil(steps / (affordable + 1)))
    plan = replace(usual, warm_start_rows=warm_rows, eval_every=every)
    return with_steps(plan, steps, examples, options), seconds
