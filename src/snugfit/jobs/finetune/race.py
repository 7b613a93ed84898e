"""`train --budget`: trials of several starts that drop the losers, and a plan for the winner.

The first start is the one that `train` takes without a budget. Trials get only the time that its
usual plan leaves, and it loses only to a clear lead, so a budget does not make a result worse.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from snugfit.core.console import log
from snugfit.core.errors import UserError, counted
from snugfit.data.dataset.cached_rows import CachedRows
from snugfit.jobs.defaults import Hyperparameters
from snugfit.jobs.finetune.budget import (
    FORWARD,
    LOAD_SECONDS,
    Clock,
    Pace,
    Planner,
    TrialSize,
    trial_size,
)
from snugfit.jobs.finetune.parts import StartPayload, load_parts
from snugfit.jobs.finetune.trials import Outcome, Trials
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.results import Candidate
from snugfit.jobs.training.spec import from_json
from snugfit.jobs.training.stages import Stages

RACE_SHARE = 0.5  # the most of the budget that goes to comparing starts
_FROZEN_SHARE = 0.3  # of that
_TIMING_SHARE = 0.04  # of the budget, for a lone start's trial
_OVERTIME = 0.05  # of the budget, before a loop that is slower than its trial is stopped
_FEWEST_ROWS, _FEWEST_PER_LABEL = 200, 6  # for a comparison to mean something
_FINALISTS = 3
_LEAD = 0.2  # over the square root of the rows: a point on 400, less than a standard error
_RATES = (2.5, 0.4)  # times the usual one


@dataclass(frozen=True)
class RacePayload:
    """The inputs of the trials.

    Attributes:
        sample: The address of a sample of the training rows.
        row_seconds: Each start's estimated time to train on one row.
        started: See `Clock`.
    """

    sample: str
    row_seconds: Sequence[float]
    started: float


class Plan(NamedTuple):
    """The winner's run.

    Attributes:
        steps: To call after the warm start, whose time is hard to foretell. Gives the final
            hyperparameters, and the seconds that the loop may take.
    """

    start: StartPayload
    candidates: list[Candidate]
    steps: Callable[[], tuple[dict[str, Any], float]] | None = None


def planned(
    stages: Stages,
    start: StartPayload,
    pace: Pace,
    clock: Clock,
    examples: int,
    eval_rows: int,
    options: TrainOptions,
) -> Plan:
    """Fit a start's run into what is left of the budget."""
    usual = from_json(Hyperparameters, start.hparams)
    planner = Planner(usual, pace, examples, eval_rows, options, start.task_name == "classify")
    plan = stages.once("plan", lambda: asdict(planner.plan(clock.left)))
    if plan["freeze_layers"] > usual.freeze_layers:
        log.info("Time is short, so only the upper layers train. --freeze-layers 0 trains all.")

    def steps() -> tuple[dict[str, Any], float]:
        if not (seconds := planner.loop_seconds(clock.left)):
            log.warning("Reading, loading and scoring alone take longer than the --budget.")
        fitted = planner.with_fitting_steps(from_json(Hyperparameters, plan), clock.left)
        return asdict(fitted), seconds + _OVERTIME * clock.budget

    start = replace(start, hparams=start.hparams | plan)
    return Plan(start, [], lambda: stages.once("steps", steps))


class Race:
    def __init__(
        self,
        stages: Stages,
        options: TrainOptions,
        starts: Sequence[StartPayload],
        payload: RacePayload,
        rows: int,
    ) -> None:
        assert options.budget
        self._stages, self._options, self._starts, self._rows = stages, options, list(starts), rows
        self._costs, self._clock = payload.row_seconds, Clock(60 * options.budget, payload.started)
        self._trials = Trials(stages, options, self._clock, list(CachedRows.at(payload.sample)))
        self._latest: dict[int, tuple[Outcome, TrialSize]] = {}  # by the start's index
        self._seconds = [0.0] * len(starts)

    def run(self, examples: Sequence[int], eval_rows: int) -> Plan:
        """Run the trials, and plan the winner's run. `examples` are the sizes of the stores."""
        self._stages.begin(lambda: load_parts(self._starts[0], self._options).model)
        until = self._stages.once("deadline", self._deadline)
        left = self._by_frozen_features(until)
        left, size = self._stages.once("finalists", lambda: self._finalists(left, until))
        winner = self._by_fine_tuning(left, TrialSize(*size), until)
        self._choose_rate(winner)

        start, pace = self._starts[winner], Pace(*self._latest[winner][0].pace)
        sizes = examples[winner], eval_rows
        plan = planned(self._stages, start, pace, self._clock, *sizes, self._options)
        return plan._replace(candidates=self._candidates())

    def _deadline(self) -> float:
        """Return how much of the budget may be spent when the comparison of starts ends."""
        left = self._clock.left
        return self._clock.spent + min(RACE_SHARE * left, left - self._usual_seconds(0))

    def _usual_seconds(self, index: int) -> float:
        return self._costs[index] * self._rows * (self._starts[index].hparams["epochs"] + FORWARD)

    @property
    def _fewest_rows(self) -> int:
        wanted = max(_FEWEST_ROWS, _FEWEST_PER_LABEL * len(self._starts[0].labels))
        return min(wanted, len(self._trials.rows))

    def _passes(self, indices: Sequence[int], seconds: float, loads: int) -> float:
        """Return how many rows each of these starts can train on in their time."""
        seconds -= loads * LOAD_SECONDS * len(indices)
        return seconds / sum(self._costs[index] for index in indices)

    def _by_frozen_features(self, until: float) -> list[int]:
        """Drop the starts of a classifier whose frozen features are far behind the best.

        The others keep their order. Fine-tuning makes up so much, and more for some kinds of model
        than for others, that a small lead here means little.
        """
        everyone = list(range(len(self._starts)))
        if len(everyone) <= 2 or not all(s.hparams["warm_start_rows"] for s in self._starts):
            return everyone

        def rows() -> int:
            passes = self._passes(everyone, _FROZEN_SHARE * (until - self._clock.spent), loads=1)
            return min(int(passes / FORWARD), len(self._trials.rows), 4 * self._fewest_rows)

        if (size := TrialSize(self._stages.once("frozen", rows), 0, 1)).rows < self._fewest_rows:
            return everyone
        log.info(f"Comparing {len(everyone)} starts by frozen features, on {size.rows:,} rows")
        scores = {index: self._try("frozen", index, size) for index in everyone}
        most_errors = 2 * (1 - max(scores.values())) + 1 / size.rows**0.5
        return [index for index in everyone if index == 0 or 1 - scores[index] <= most_errors]

    def _finalists(self, left: list[int], until: float) -> tuple[list[int], TrialSize]:
        """Keep as many starts as can have a trial that means something, and size it."""
        most = len(self._trials.rows), max(self._starts[0].hparams["epochs"], 1)

        def size_for(indices: list[int]) -> TrialSize:
            return trial_size(self._passes(indices, until - self._clock.spent, loads=2), *most)

        kept = [0]
        for index in left[1:]:
            if len(kept) < _FINALISTS and size_for([*kept, index]).rows >= self._fewest_rows:
                kept.append(index)
        if len(kept) > 1 or size_for(kept) == TrialSize(*most):  # which serves to choose a rate
            return kept, size_for(kept)
        # There is nothing to choose, so this trial only measures the speed.
        rows = int(_TIMING_SHARE * self._clock.budget / self._costs[0] / (0.5 + FORWARD))
        return [0], TrialSize(min(max(rows, 64), most[0]), 1, folds=1)

    def _by_fine_tuning(self, left: list[int], size: TrialSize, until: float) -> int:
        if len(left) > 1:
            log.info(
                f"Comparing {counted(len(left), 'start')} by two-fold cross-validation, on "
                f"{size.rows:,} rows for {size.epochs:.1f} epochs"
            )
        else:
            log.info(f"Timing a trial on {counted(size.rows, 'row')}")
        scores = {0: self._try("tuned", 0, size) + _LEAD / size.rows**0.5}
        for index in left[1:]:
            if self._stages.once(f"in-time-{index}", lambda: self._clock.spent < until):
                scores[index] = self._try("tuned", index, size)
        winner = max(scores, key=scores.__getitem__)
        if self._latest[winner][0].score is None:
            raise UserError("Every trial has failed. Put the cause right, and pass --overwrite.")
        return winner

    def _choose_rate(self, winner: int) -> None:
        """Try other learning rates, if trials as long as the run itself fit in the time."""
        usual, (outcome, size) = self._starts[winner], self._latest[winner]
        is_long = size.rows * size.epochs >= self._rows * usual.hparams["epochs"] / 2 > 0
        if self._options.lr is not None or not is_long or size.folds < 2 or outcome.score is None:
            return
        needed, best = outcome.seconds + 1.2 * self._usual_seconds(winner), outcome.score
        for factor in _RATES:
            if not self._stages.once(f"in-time-x{factor}", lambda: self._clock.left > needed):
                return
            rate = float(f"{usual.hparams['lr'] * factor:.2g}")
            other = replace(usual, hparams=usual.hparams | {"lr": rate})
            tried = self._trials.run(f"rate-x{factor}", other, size)
            self._seconds[winner] += tried.seconds
            if tried.score is not None and tried.score > best + _LEAD / size.rows**0.5:
                self._starts[winner], self._latest[winner] = other, (tried, size)
                return

    def _try(self, name: str, index: int, size: TrialSize) -> float:
        outcome = self._trials.run(f"{name}-{index}", self._starts[index], size)
        self._latest[index] = outcome, size
        self._seconds[index] += outcome.seconds
        return float("-inf") if outcome.score is None else outcome.score

    def _candidates(self) -> list[Candidate]:
        return [
            Candidate(
                model=self._starts[index].model[0],
                score=outcome.score,
                seconds=round(self._seconds[index], 1),
                metric=outcome.metric,
                rows=size.rows,
                epochs=round(size.epochs, 2),
            )
            for index, (outcome, size) in self._latest.items()
            if outcome.score is not None
        ]
