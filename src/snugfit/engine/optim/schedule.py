"""Learning-rate schedules."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A linear warm-up to `peak`, and then a decay.

    Attributes:
        power: The exponent of "polynomial".
        decay_share: The final fraction of the steps, over which "wsd" (warm-up, stable, decay)
            decays.
    """

    peak: float
    steps: int
    warmup_steps: int
    decay: str = "linear"
    power: float = 0.5
    decay_share: float = 0.2

    def lr(self, step: int) -> float:
        """Return the learning rate of `step`, counted from 0. It is never 0."""
        if step < self.warmup_steps:
            return self.peak * (step + 1) / (self.warmup_steps + 1)
        return self.peak * self._share(step)

    def _share(self, step: int) -> float:
        done = (step - self.warmup_steps) / (self.steps - self.warmup_steps)
        match self.decay:
            case "linear":
                return 1 - done
            case "cosine":
                return (1 + math.cos(math.pi * done)) / 2
            case "polynomial":
                # Counted from step 0, as Google and NVIDIA do, so it drops as the warm-up ends.
                return (1 - step / self.steps) ** self.power
            case "wsd":
                start = max(self.steps * (1 - self.decay_share), self.warmup_steps)
                return 1 - math.sqrt(max(step - start, 0) / (self.steps - start))
        assert self.decay == "constant"
        return 1


@dataclass(frozen=True)
class Phases:
    """Schedules that follow one another, each with its own warm-up."""

    schedules: tuple[Schedule, ...]

    @property
    def steps(self) -> int:
        return sum(schedule.steps for schedule in self.schedules)

    def locate(self, step: int) -> tuple[int, int]:
        """Return the phase that contains `step`, and the step's index within it."""
        for phase, schedule in enumerate(self.schedules[:-1]):
            if step < schedule.steps:
                return phase, step
            step -= schedule.steps
        return len(self.schedules) - 1, step

    def ends_phase(self, steps_taken: int) -> bool:
        phase, step = self.locate(steps_taken - 1)
        return step + 1 == self.schedules[phase].steps

    def lr(self, step: int) -> float:
        phase, step = self.locate(step)
        return self.schedules[phase].lr(step)
