"""Rough estimates of a model's run time on a device."""

from typing import Any, NamedTuple, Self

from snugfit.engine.device import choose_device
from snugfit.engine.speed import Speed, speed_of
from snugfit.jobs.options import LoopOptions
from snugfit.models.backbones.backbone import is_packed
from snugfit.models.ops.cuda import graphs
from snugfit.models.starts import Start

_OTHER_WORK = 1.3  # a real layer, against the bare products that `Speed` is timed on
# On an accelerator, in units of the smallest operator. They are estimates from operator counts.
_STEP_LAUNCHES = 600  # the host's part of any step: the batch, the head and the optimizer
_LAYER_LAUNCHES = 400  # a layer forward and backward, launched from Python
_LAYER_REPLAYS = 150  # the same in a CUDA graph
_STEPS_TO_RECORD = 50  # steps until the common batch shapes have their graphs


def training_speed(options: LoopOptions) -> Speed:
    """Time the device that these options train on."""
    device = choose_device(options.device, options.precision, None, training=True)
    return speed_of(device, graphs.are_allowed() and not options.activation_checkpointing)


class Cost(NamedTuple):
    """One model's estimated times, in seconds."""

    row: float  # one row's forward pass
    update: float  # the optimizer's part of a step
    word: float  # the logits of the whole vocabulary, at one position
    tokens: float  # the mean length of a row
    launched: float  # a step's kernel launches: the least that it takes, however few its rows
    replayed: float  # the same once it has a CUDA graph

    @classmethod
    def of(cls, config: Any, tokens: float, speed: Speed) -> Self:
        """Estimate from a `transformers` config or, before a download, from a `Start`."""
        width, depth = getattr(config, "hidden_size", 768), getattr(config, "num_hidden_layers", 12)
        body = depth * width * (4 * width + 2 * getattr(config, "intermediate_size", 4 * width))
        table = width * getattr(config, "vocab_size", 0)
        row = _OTHER_WORK * tokens * (body + 4 * depth * width * tokens) / speed.products
        layers = depth * (3 if getattr(config, "is_encoder_decoder", False) else 1)
        launched = replayed = (_STEP_LAUNCHES + layers * _LAYER_LAUNCHES) / speed.launches
        if speed.replays > speed.launches and (isinstance(config, Start) or is_packed(config)):
            replayed = max(_STEP_LAUNCHES / speed.launches, layers * _LAYER_REPLAYS / speed.replays)
        update, word = (body + table) / speed.updates, table / speed.products
        return cls(row, update, word, tokens, launched, replayed)

    def training(self, steps: int, rows: float, words: float = 0) -> float:
        """Estimate training time. Device and host overlap, so the slower sets a step's time."""
        step = 3.5 * rows * (self.row + words * self.word) + self.update
        early = min(steps, _STEPS_TO_RECORD)
        return early * max(step, self.launched) + (steps - early) * max(step, self.replayed)
