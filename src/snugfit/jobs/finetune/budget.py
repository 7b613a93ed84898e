"""The arithmetic of `train --budget`: the clock, the size of the trials, and the final plan."""

import math
import time
from dataclasses import dataclass, replace
from typing import NamedTuple

from snugfit.jobs.defaults import Hyperparameters, frozen_lr, topic_rows, warmup_steps
from snugfit.jobs.options import TrainOptions

FORWARD = 0.3  # the cost of reading a row, against that of training on it
LOAD_SECONDS = 2.5  # an estimate, for loading one model
_LEAST_EPOCHS = 2  # of a trial; it takes fewer rows rather than fewer epochs
_END_SECONDS = 1.0  # for the report and the exit
_WARM_START_SHARE, _VALIDATION_SHARE = 0.3, 0.1  # the most that they take of the final run
_STORED_SHARE = 0.75  # the warm start's, when training reuses the outputs of its frozen layers
_ENOUGH_EPOCHS, _ENOUGH_STEPS = 2, 1000  # with time for neither, fewer layers learn more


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
    """The seconds that a trial measured, as if no layer were frozen.

    Attributes:
        layers: The start's number of layers, or 0 if their outputs cannot be stored.
        layer_share: The part of a pass that one of the lower layers takes.
    """

    load: float
    example: float  # to train on one, of the training data's mean length
    scored_row: float
    layers: int = 0
    layer_share: float = 0.0

    def frozen_share(self, count: int) -> float:
        """Return the part of a pass that stored outputs of so many layers replace."""
        return max(min(count, self.layers - 1), 0) * self.layer_share


def with_steps(
    hparams: Hyperparameters, steps: int, examples: int, options: TrainOptions
) -> Hyperparameters:
    epochs = round(steps / math.ceil(examples / hparams.batch_size), 3)
    warmup = warmup_steps(options.warmup, steps)
    return replace(hparams, steps=steps, epochs=epochs, warmup_steps=warmup)


@dataclass(frozen=True)
class Planner:
    """Fits the `usual` plan of a start into the time that is left, at its trial's pace."""

    usual: Hyperparameters
    pace: Pace
    examples: int
    eval_rows: int
    options: TrainOptions
    reads_topic: bool = False  # whether the run ends by reading some texts for --off-topic

    def plan(self, seconds: float) -> Hyperparameters:
        """Choose the warm start, and freeze the fewest layers that let enough steps fit."""
        usual, layers = self.usual, self.pace.layers
        epoch = math.ceil(self.examples / usual.batch_size)
        enough = min(usual.steps, _ENOUGH_EPOCHS * epoch, _ENOUGH_STEPS)
        first = best = self._with_warm_start(usual, seconds - self.pace.load)
        for count in range(1, layers if self.options.freeze_layers is None else 0):
            if best.steps < enough:
                lr = frozen_lr(usual.lr, count, layers) if self.options.lr is None else usual.lr
                frozen = replace(usual, freeze_layers=count, lr=lr)
                best = self._with_warm_start(frozen, seconds - self.pace.load)
        return best if best.steps > first.steps else first

    def loop_seconds(self, seconds: float) -> float:
        """Return what is left for the loop, before its last validation and saving the model."""
        rows, scored_row = self.eval_rows, self.pace.scored_row
        if self.reads_topic:
            rows += min(topic_rows(seconds / max(scored_row, 1e-9)), self.examples)
        end = rows * scored_row + self.pace.load + _END_SECONDS
        return max(seconds - end, 0)

    def with_fitting_steps(self, plan: Hyperparameters, seconds: float) -> Hyperparameters:
        """Choose the steps and the validations that follow the warm start.

        Time to spare gives up to twice the usual steps, if validation can then keep the best
        model and every layer trains.
        """
        usual, pace, examples, options = self.usual, self.pace, self.examples, self.options
        seconds, validation = self.loop_seconds(seconds), self.eval_rows * pace.scored_row
        keeps_best = self.eval_rows > 0 and usual.eval_every < usual.steps
        is_open = options.epochs is None and options.max_steps is None and not plan.freeze_layers
        most = usual.steps * (2 if keeps_best and is_open else 1)
        extra = math.ceil(most / usual.eval_every) - 1 if keeps_best else 0  # before the last
        affordable = min(extra, int(_VALIDATION_SHARE * seconds / max(validation, 1e-9)))

        # In the first epoch, rows that the warm start did not read also pass the frozen layers.
        frozen = pace.frozen_share(plan.freeze_layers)
        unread = frozen * FORWARD * pace.example * (1 - plan.warm_start_rows / examples)
        left, each = seconds - affordable * validation, (1 - frozen) * pace.example
        rows = max(left / (each + unread), (left - unread * examples) / each)
        steps = int(rows / min(usual.batch_size, examples))
        steps = min(most, max(steps, 0 if plan.warm_start_rows else 1))
        every = max(usual.eval_every, math.ceil(steps / (affordable + 1)))
        return with_steps(replace(plan, eval_every=every), steps, examples, options)

    def _with_warm_start(self, plan: Hyperparameters, seconds: float) -> Hyperparameters:
        forward = FORWARD * self.pace.example
        share = _STORED_SHARE if self.pace.frozen_share(plan.freeze_layers) else _WARM_START_SHARE
        rows = max(int(share * self.loop_seconds(seconds) / forward), 200)
        rows = min(plan.warm_start_rows, rows)
        return self.with_fitting_steps(
            replace(plan, warm_start_rows=rows), seconds - rows * forward
        )
