"""Roughly how long a model takes on a device."""

from typing import Any, NamedTuple, Self

from snugfit.engine.speed import Speed

_OTHER_WORK = 1.3  # a real layer, against the bare products that `Speed` is timed on


class Cost(NamedTuple):
    """Of one model, in seconds."""

    row: float  # a forward pass
    update: float  # the optimizer's part of a step
    word: float  # the logits of the whole vocabulary, at one place
    tokens: float  # in a row

    @classmethod
    def of(cls, config: Any, tokens: float, speed: Speed) -> Self:
        width, depth = getattr(config, "hidden_size", 768), getattr(config, "num_hidden_layers", 12)
        body = depth * width * (4 * width + 2 * getattr(config, "intermediate_size", 4 * width))
        table = width * getattr(config, "vocab_size", 0)
        row = _OTHER_WORK * tokens * (body + 4 * depth * width * tokens) / speed.products
        return cls(row, (body + table) / speed.updates, table / speed.products, tokens)

    def training(self, steps: int, rows: float, words: float = 0) -> float:
        return steps * (3.5 * rows * (self.row + words * self.word) + self.update)
