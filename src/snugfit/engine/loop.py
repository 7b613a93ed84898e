"""The training loop."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

import torch
from torch import Tensor

from snugfit.core.console import log, progress
from snugfit.core.errors import Interrupted, figure
from snugfit.core.examples import Examples
from snugfit.core.seeds import derive_seed
from snugfit.core.signals import STOPS, deferred_signals
from snugfit.engine.learner import Learner
from snugfit.engine.optim.schedule import Phases
from snugfit.engine.state import State, diverged

_LOG_EVERY = 10  # steps; the host waits for the device no more often than this


@dataclass(frozen=True)
class Validation:
    score: Callable[[], dict[str, float]]  # the metrics of the model as it stands
    every_steps: int
    patience: int  # validations without progress before stopping; 0 never stops
    keeps_best: bool = True  # or else the last


class RunRecorder(Protocol):
    """The writer of a run's log and checkpoints. Only rank 0 has one."""

    def record(self, line: dict[str, Any]) -> None:
        """Add a line to the run's log."""

    def due(self, step: int) -> bool:
        """Return whether a checkpoint is due."""

    def save(self, state: State, tensors: dict[str, Tensor]) -> None: ...

    def restore(self, tensors: dict[str, Tensor]) -> None: ...


@dataclass
class Loop:
    """The training loop, which runs to the schedule's end and leaves the best weights in the model.

    A step is a function of its number and the tensors alone, which is why a run can resume from
    any checkpoint and end as if it had never stopped. Every worker runs it, and takes the same
    branches as the others.

    Attributes:
        batch_at: This worker's share of the global batch of a step, counted from 0.
        state: A new one, or that of the checkpoint to resume from. Updated in place.
        max_seconds: The step that begins after so long, over all resumes, is the last.
    """

    learner: Learner
    batch_at: Callable[[int], Examples]
    schedule: Phases
    seed: int
    validation: Validation | None
    recorder: RunRecorder | None
    state: State
    max_seconds: float = math.inf

    def __post_init__(self) -> None:
        self._best: Tensor | None = None  # the best weights, once later steps may spoil them
        self._pending: list[Tensor] = []  # the latest results of `Learner.step`, on the device
        self._loss, self._is_overdue = "", False
        self._comm = self.learner.optimizer.comm

    def run(self) -> None:
        state, steps = self.state, self.schedule.steps
        if state.step:
            self._restore()
        else:  # machines may round a new head differently
            self._comm.broadcast(self.learner.optimizer.weights)
        started, seconds_before, tokens_before = time.monotonic(), state.seconds, state.tokens
        with (
            deferred_signals() as signals,
            progress("Training", steps, "steps", done=state.step) as advance,
        ):
            while not self._finished():
                examples = self.batch_at(state.step)
                seed = derive_seed(self.seed, "dropout", state.step)
                self._pending.append(
                    self.learner.step(examples, self.schedule.lr(state.step), seed)
                )
                state.step += 1
                is_late = state.seconds > self.max_seconds
                tokens, late = self._comm.all_reduce_sum([examples.tokens, is_late])
                state.tokens, self._is_overdue = state.tokens + round(tokens), bool(late)

                last = self._is_overdue or self.schedule.ends_phase(state.step)
                if last or state.step % _LOG_EVERY == 0:
                    self._log_loss()
                if self.validation and (last or state.step % self.validation.every_steps == 0):
                    self._validate(self.validation)
                elapsed = time.monotonic() - started
                state.seconds = seconds_before + elapsed
                self._save_or_stop([*signals, *self._comm.signals])
                speed = (state.tokens - tokens_before) / max(elapsed, 1e-9)
                advance(1, f"{self._loss}{speed:,.0f} tokens/s")
        self._keep_best()

    def _restore(self) -> None:
        log.info(f"Resuming from step {self.state.step:,}")
        if self.state.best_step is not None and self._comm.is_main:
            self._best = torch.empty_like(self.learner.optimizer.weights, device="cpu")
        with self.learner.optimizer.restoring() as tensors:
            if self.recorder:
                self.recorder.restore(tensors | self._best_tensors())

    def _save_or_stop(self, signals: list[int]) -> None:
        """Save or stop if any worker asks to. Clocks and signals differ, so they all-reduce."""
        due = self.recorder is not None and self.recorder.due(self.state.step)
        saving, *caught = self._comm.all_reduce_sum([due, *(number in signals for number in STOPS)])
        stops = [number for number, count in zip(STOPS, caught, strict=True) if count]
        if saving or stops:
            self._read_steps()
            tensors = self.learner.optimizer.state() | self._best_tensors()
            if self.recorder:
                self.recorder.save(self.state, tensors)
        if stops:
            log.info(f"Saved step {self.state.step:,}. Run the same command to carry on.")
            self._comm.barrier()  # since one worker's exit has the others killed
            raise Interrupted(int(stops[0]))

    def _record(self, **figures: Any) -> None:
        if self.recorder:
            self.recorder.record({"step": self.state.step, **figures})

    def _finished(self) -> bool:
        patience = self.validation.patience if self.validation else 0
        has_stalled = 0 < patience <= self.state.stalled
        return self.state.step >= self.schedule.steps or has_stalled or self._is_overdue

    def _read_steps(self) -> None:
        pending, self._pending = self._pending, []
        first = self.state.step - len(pending) + 1
        for step, figures in enumerate(torch.stack(pending).tolist() if pending else (), first):
            self.state.note_step(step, *figures)

    def _log_loss(self) -> None:
        self._read_steps()
        state = self.state
        if state.losses:
            loss, state.losses = fmean(state.losses), []
            self._loss = f"loss {loss + 0.0:.3f}, "
            lr = self.schedule.lr(state.step - 1)
            self._record(train_loss=loss, lr=lr, tokens=state.tokens)

    def _validate(self, validation: Validation) -> None:
        self._read_steps()
        state, metric = self.state, self.learner.task.metric
        metrics = self._comm.broadcast_json(validation.score())
        score = -metrics[metric] if metric.endswith("loss") else metrics[metric]
        best = validation.keeps_best and state.note_validation(score, metrics["loss"])
        if best and self._comm.is_main:
            self._best = self.learner.optimizer.weights.to("cpu", copy=True)
        self._record(validation=metrics)
        shown = dict.fromkeys([metric, "loss"])
        scores = ", ".join(f"{name} {figure(metrics[name])}" for name in shown)
        log.info(f"Step {state.step:,}: validation {scores}{' (best)' if best else ''}")

    def _keep_best(self) -> None:
        state = self.state
        if state.skipped_steps * 2 > state.step:
            raise diverged(f"{state.skipped_steps} of {state.step} steps had no finite gradient")
        if state.step < self.schedule.steps:
            reason = "the time is up" if self._is_overdue else "validation no longer improves"
            log.info(f"Stopped early at step {state.step:,}: {reason}.")
        if state.best_step not in (None, state.step):
            log.info(f"Keeping the model of step {state.best_step:,}, which scored best.")
            if self._best is not None:
                self.learner.optimizer.weights.copy_(self._best)
            self._comm.broadcast(self.learner.optimizer.weights)

    def _best_tensors(self) -> dict[str, Tensor]:
        best = {} if self._best is None else self.learner.optimizer.by_name(self._best)
        return {f"best/{name}": view for name, view in best.items()}
