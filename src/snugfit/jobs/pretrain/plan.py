"""A pre-training run's plan: all the settings that depend on how long it trains."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from snugfit.jobs.defaults import warmup_steps
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.preparation.pretrain_data import PretrainData
from snugfit.jobs.pretrain import defaults
from snugfit.jobs.pretrain.phases import Phase
from snugfit.tasks.pretraining.objectives import ExampleSource, Objective


@dataclass(frozen=True)
class Split:
    """A phase's training and held-out rows, of up to `length` tokens."""

    length: int
    train: ExampleSource
    held_out: ExampleSource

    @classmethod
    def of(cls, data: PretrainData, objective: Objective, length: int, eval_share: float) -> Self:
        """Mask the held-out rows at the usual rate, so that the scores of any two runs compare."""
        scored = replace(objective, mask_rate=Objective.mask_rate)
        train, _ = data.sources(objective, length, eval_share)
        return cls(length, train, data.sources(scored, length, eval_share)[1])


@dataclass(frozen=True)
class Plan:
    phases: tuple[Phase, ...]
    dropout: float | None
    weight_decay: float
    eval_every: int
    keeps_best: bool  # the model with the lowest held-out loss, or else the last

    @classmethod
    def stored_in(cls, settings: Mapping[str, Any]) -> Self:
        phases = tuple(Phase(**phase) for phase in settings["phases"])
        others = {name: settings[name] for name in ("dropout", "weight_decay", "eval_every")}
        return cls(phases, **others, keeps_best=settings.get("keeps_best", False))

    @property
    def settings(self) -> dict[str, Any]:
        """The plan as a run's manifest has it, where the first phase stands for the options."""
        first = {name: getattr(self.phases[0], name) for name in ("max_length", "batch_size", "lr")}
        return first | asdict(self) | {"phases": [asdict(phase) for phase in self.phases]}

    @property
    def steps(self) -> int:
        return sum(phase.steps for phase in self.phases)


def make_plan(
    options: Sequence[PretrainOptions],
    splits: Sequence[Split],
    config: Any,
    tokens: int,
    share: float = 1.0,
) -> Plan:
    """Resolve the defaults, for a text of so many tokens.

    Args:
        options: Those of each phase.
        share: How much of each phase a budget leaves time for.
    """
    phases = tuple(_phase(*own, config, tokens, share) for own in zip(options, splits, strict=True))
    epochs = sum(x.examples / split.train.rows for x, split in zip(phases, splits, strict=True))
    steps, eval_rows = sum(phase.steps for phase in phases), splits[0].held_out.rows
    every = options[0].eval_every or defaults.eval_every(phases[0].batch_size, steps, eval_rows)
    # The losses of different phases do not compare, as their lengths differ.
    keeps_best = defaults.may_overfit(options[0], epochs) and len(phases) == 1
    decay = defaults.weight_decay(options[0], phases[0].lr, steps, epochs)
    return Plan(phases, defaults.dropout(options[0], epochs), decay, every, keeps_best)


def _phase(options: PretrainOptions, split: Split, config: Any, tokens: int, share: float) -> Phase:
    usual = defaults.usual_batch_size(options, tokens)
    most = defaults.most_examples(options, split.train.rows, usual)
    size = defaults.batch_size(options, usual, math.floor(share * most))
    examples = most if share == 1 else min(most, max(math.floor(share * most / size), 1) * size)
    steps = -(-examples // size)
    lr, warmup = defaults.lr(options, config, steps), warmup_steps(options.warmup, steps)
    return Phase(split.length, size, examples, lr, warmup)
