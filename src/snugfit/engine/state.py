"""A run's training state besides its tensors. Each checkpoint stores it as JSON."""

import math
from dataclasses import dataclass, field

from snugfit.core.console import log
from snugfit.core.errors import UserError

# This many skipped steps within the window are no accident.
_MOST_SKIPS, _SKIP_WINDOW = 5, 50
_ADVICE = "Start again with a lower --lr, or with --precision fp32, and --overwrite."


@dataclass
class State:
    step: int = 0  # steps taken
    tokens: int = 0
    seconds: float = 0.0
    # The losses of the finite steps since the last line of the log.
    losses: list[float] = field(default_factory=list)
    skipped_steps: int = 0
    recent_skips: list[int] = field(default_factory=list)
    # The best validation so far, and how many have passed since any showed progress.
    best_step: int | None = None
    best_score: float | None = None
    lowest_loss: float | None = None
    stalled: int = 0

    def note_step(self, step: int, loss: float, norm: float, loss_scale: float) -> None:
        """Record a step's loss, or that it was skipped. Raise if too many recent steps were."""
        if math.isfinite(norm):
            self.losses.append(loss)
            return
        if loss_scale > 1 and math.isfinite(loss):  # which is how the scale finds its limit
            return
        self.skipped_steps += 1
        self.recent_skips = [s for s in self.recent_skips if s > step - _SKIP_WINDOW] + [step]
        if len(self.recent_skips) >= _MOST_SKIPS:
            raise diverged(f"the gradient was not finite at steps {self.recent_skips}")
        log.warning(f"Skipped step {step:,}: its gradient was not finite.")

    def note_validation(self, score: float, loss: float) -> bool:
        """Record a validation score (higher is better), and return whether it is the best.

        A tie goes to the later model, which has seen more. Progress is a new best score or a new
        lowest loss, since a score on a few rows can stand still while the model improves.
        """
        if not math.isfinite(loss):
            self.stalled += 1
            return False
        higher = self.best_score is None or score > self.best_score
        lower = self.lowest_loss is None or loss < self.lowest_loss
        self.stalled = 0 if higher or lower else self.stalled + 1
        if lower:
            self.lowest_loss = loss
        if higher or score == self.best_score:
            self.best_step, self.best_score = self.step, score
        return self.best_step == self.step


def diverged(sign: str) -> UserError:
    return UserError(f"Training has diverged: {sign}.\n{_ADVICE}")
