"""Inference with a fine-tuned model, one chunk of rows at a time."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Any, Self

from snugfit.core.examples import Examples, Ragged
from snugfit.data.schema.rows import MISSING
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.jobs.inference.scoring import Chunk, RunnerInfo
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.supervised.search import Search
from snugfit.tasks.supervised.sequence import Pooled
from snugfit.tasks.task import Supervised

if TYPE_CHECKING:
    from snugfit.engine.communicator import Communicator
    from snugfit.engine.device import Device
    from snugfit.jobs.inference.answering import Answering


@dataclass(frozen=True)
class ModelRunner:
    """A loaded model with its task and tokenizer. It is stateless, so threads may share it."""

    task: Supervised
    tokenizer: Tokenizer
    forward: Callable[[Supervised, Examples], Ragged]
    where: str
    answering: Answering | None = None

    @classmethod
    def of(
        cls, model: Any, task: Supervised, tokenizer: Tokenizer, device: Device, comm: Communicator
    ) -> Self:
        """Wrap a torch model. The workers split each chunk between them."""
        from snugfit.engine.evaluation import outputs_in_order

        def forward(task: Supervised, examples: Examples) -> Ragged:
            return outputs_in_order(model, task, device, examples, comm)

        where = str(device) + f" by {comm.size} workers" * (comm.size > 1)
        return cls(task, tokenizer, forward, where)

    def run(self, examples: Examples) -> Ragged:
        return self.forward(self.task, examples)

    @property
    def info(self) -> RunnerInfo:
        return RunnerInfo(self.task, self.tokenizer.max_length, self.where)

    def __call__(self, chunk: Chunk) -> tuple[Any, Counter[str]]:
        counts: Counter[str] = Counter()

        def run(examples: Examples, task: Supervised = self.task) -> Ragged:
            if "cut" in examples.columns:
                counts["cut"] += int(examples["cut"].values.sum())
            return self.forward(task, examples)

        if chunk.wanted == "outputs":
            assert isinstance(self.task, Search | Pooled)
            return self.task.read(chunk.rows, self.tokenizer, run), counts
        if chunk.wanted == "metrics":
            state = self.task.metric_state(chunk.rows, self.tokenizer, run)
            return state, counts + Counter(truncated=state.get("truncated", 0))
        if self.answering:
            assert isinstance(self.task, Classify)
            task = self.answering.reader(self.task)
            outputs = task.log_probabilities(chunk.rows, self.tokenizer, partial(run, task=task))
            answers = self.answering.predictions(task.labels, outputs)
            for each in compress(answers, (row.label != MISSING for row in chunk.rows)):
                counts.update(unanswered=each["label"] is None, off_topic=each.get("off_topic", 0))
            return answers, counts
        predictions = self.task.predict(chunk.rows, self.tokenizer, run)
        truncated = sum(prediction.get("truncated", 0) for prediction in predictions)
        return predictions, counts + Counter(truncated=truncated)
