"""The training loop."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from snugfit.core.console import log, progress
from snugfit.core.errors import Interrupted
from snugfit.core.examples import Examples
from snugfit.core.seeds import derive_seed
from snugfit.engine.checkpoints import Checkpoints
from snugfit.engine.learner import Learner
from snugfit.engine.schedule import Phases
from snugfit.engine.signals import deferred_signals
from snugfit.engine.state import State, diverged

_LOG_EVERY = 10  # steps; the host waits for the device no more often than this


@dataclass(frozen=True)
class Validation:
    score: Callable[[], dict[str, float]]  # the metrics of the model as it stands
    every_steps: int
    patience: int  # validations without progress before stopping; 0 never stops
    keeps_best: bool = True  # or else the last


@dataclass
class Loop:
    """Takes steps until the schedule ends, and leaves the best weights in the model.

    A step is a function of its number and the tensors alone, which is why a run can resume from
    any checkpoint and end as if it had never stopped.

    Attributes:
        batch_at: The global batch of a step, counted from 0.
        record: Receives each line of the run's log.
        state: A new one, or that of the checkpoint to resume from. Updated in place.
    """

    learner: Learner
    batch_at: Callable[[int], Examples]
    schedule: Phases
    seed: int
    validation: Validation | None
    checkpoints: Checkpoints
    record: Callable[[dict[str, Any]], None]
    state: State

    def __post_init__(self) -> None:
        self._best: Tensor | None = None  # the best weights, once later steps may spoil them
        self._unread: list[Tensor] = []  # how the latest steps went, still on the device
        self._loss = ""

    def run(self) -> None:
        state, steps = self.state, self.schedule.steps
        if state.step:
            self._restore()
        started, seconds_before, tokens_before = time.monotonic(), state.seconds, state.tokens
        with (
            deferred_signals() as signals,
            progress("Training", steps, "steps", done=state.step) as advance,
        ):
            while not self._finished():
                examples = self.batch_at(state.step)
                seed = derive_seed(self.seed, "dropout", state.step)
                self._unread.append(self.learner.step(examples, self.schedule.lr(state.step), seed))
                state.step += 1
                state.tokens += examples.tokens

                last = self.schedule.ends_phase(state.step)
                if last or state.step % _LOG_EVERY == 0:
                    self._log_loss()
                if self.validation and (last or state.step % self.validation.every_steps == 0):
                    self._validate(self.validation)
                elapsed = time.monotonic() - started
                state.seconds = seconds_before + elapsed
                stopping = bool(signals)  # read once: a signal may come during the save
                if stopping or self.checkpoints.due(state.step):
                    self._save()
                if stopping:
                    log.info(f"Saved step {state.step:,}. Run the same command to carry on.")
                    raise Interrupted(signals[0])
                speed = (state.tokens - tokens_before) / max(elapsed, 1e-9)
                advance(1, f"{self._loss}{speed:,.0f} tokens/s")
        self._keep_best()

    def _restore(self) -> None:
        log.info(f"Resuming from step {self.state.step:,}")
        if self.state.best_step is not None:
            self._best = torch.empty_like(self.learner.optimizer.weights, device="cpu")
        self.checkpoints.restore(self.state.step, self._tensors())

    def _save(self) -> None:
        self._read_steps()
        self.checkpoints.save(self.state, self._tensors())

    def _finished(self) -> bool:
        patience = self.validation.patience if self.validation else 0
        return self.state.step >= self.schedule.steps or 0 < patience <= self.state.stalled

    def _read_steps(self) -> None:
        unread, self._unread = self._unread, []
        first = self.state.step - len(unread) + 1
        for step, (loss, norm) in enumerate(torch.stack(unread).tolist() if unread else (), first):
            self.state.note_step(step, loss, norm)

    def _log_loss(self) -> None:
        self._read_steps()
        state = self.state
        if state.losses:
            loss, state.losses = fmean(state.losses), []
            self._loss = f"loss {loss:.3f}, "
            lr = self.schedule.lr(state.step - 1)
            self.record({"step": state.step, "train_loss": loss, "lr": lr, "tokens": state.tokens})

    def _validate(self, validation: Validation) -> None:
        self._read_steps()
        state, metric, metrics = self.state, self.learner.task.metric, validation.score()
        score = -metrics[metric] if metric.endswith("loss") else metrics[metric]
        best = validation.keeps_best and state.note_validation(score, metrics["loss"])
        if best:
            self._best = self.learner.optimizer.weights.to("cpu", copy=True)
        self.record({"step": state.step, "validation": metrics})
        scores = ", ".join(
            f"{name} {metrics[name]:.4f}" for name in dict.fromkeys([metric, "loss"])
        )
        log.info(f"Step {state.step:,}: validation {scores}{' (best)' if best else ''}")

    def _keep_best(self) -> None:
        state = self.state
        if state.skipped_steps * 2 > state.step:
            raise diverged(f"{state.skipped_steps} of {state.step} steps had no finite gradient")
        if state.step < self.schedule.steps:
            log.info(f"Stopped early at step {state.step:,}: validation no longer improves.")
        if self._best is not None and state.best_step != state.step:
            log.info(f"Keeping the model of step {state.best_step:,}, which scored best.")
            self.learner.optimizer.weights.copy_(self._best)

    def _tensors(self) -> dict[str, Tensor]:
        optimizer = self.learner.optimizer
        best = {} if self._best is None else optimizer.by_name(self._best)
        return optimizer.state() | {f"best/{name}": view for name, view in best.items()}
