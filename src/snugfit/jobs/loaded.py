"""A fine-tuned model in memory, at work on one chunk of rows."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from snugfit.core.examples import Examples, Ragged
from snugfit.data.tokenizer import Tokenizer
from snugfit.engine.device import Device
from snugfit.engine.evaluation import outputs_in_order
from snugfit.engine.team import ALONE, Team
from snugfit.jobs.scoring import About, Chunk
from snugfit.tasks.task import Supervised


@dataclass(frozen=True)
class Loaded:
    """Holds no state between calls, so threads may share it. A team shares each chunk."""

    model: Any
    task: Supervised
    tokenizer: Tokenizer
    device: Device
    team: Team = ALONE

    @property
    def about(self) -> About:
        workers = f" by {self.team.size} workers" * (self.team.size > 1)
        return About(self.task, self.tokenizer.max_length, f"{self.device}{workers}")

    def __call__(self, chunk: Chunk) -> tuple[Any, Counter[str]]:
        seen: Counter[str] = Counter()

        def run(examples: Examples) -> Ragged:
            if "cut" in examples.columns:
                seen["cut"] += int(examples["cut"].values.sum())
            return outputs_in_order(self.model, self.task, self.device, examples, self.team)

        if chunk.to_score:
            tally = self.task.tally(chunk.rows, self.tokenizer, run)
            return tally, seen + Counter(truncated=tally.get("truncated", 0))
        predictions = self.task.predict(chunk.rows, self.tokenizer, run)
        return predictions, seen + Counter(
            truncated=sum(p.get("truncated", 0) for p in predictions)
        )
