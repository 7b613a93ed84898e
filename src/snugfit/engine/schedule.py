"""The learning rate of each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass

# From the share of the decay that has passed to the share of the peak rate.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1,
}


@dataclass(frozen=True)
class Schedule:
    peak: float
    steps: int
    warmup_steps: int
    decay: str = "linear"

    def lr(self, step: int) -> float:
        """The rate of step `step`, counted from 0. No step is wasted on a rate of 0."""
        if step < self.warmup_steps:
            return self.peak * (step + 1) / (self.warmup_steps + 1)
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        return self.peak * _DECAYS[self.decay](done)
