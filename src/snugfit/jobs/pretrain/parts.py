"""The parts that a pre-training worker builds from its spec: data, task, model and optimizer."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from snugfit.core.examples import Examples
from snugfit.core.seeds import derive_seed
from snugfit.data.corpus.gatherer import SHARD_TOKENS
from snugfit.data.tokens.plan import BatchPlan
from snugfit.engine.communicator import SINGLE_PROCESS, Communicator
from snugfit.engine.optim.updates import Update
from snugfit.jobs.options import PretrainOptions
from snugfit.jobs.preparation.pretrain_data import pretrain_data_at
from snugfit.jobs.pretrain.inputs import config_from_scratch, open_objective
from snugfit.jobs.pretrain.phases import Phase
from snugfit.jobs.pretrain.plan import Split
from snugfit.jobs.training.spec import model_at
from snugfit.models.config import set_dropout
from snugfit.models.heads.language import LanguageModel
from snugfit.models.hub import ModelFolder
from snugfit.models.initialization import lr_scale
from snugfit.models.loading import load_config, load_language_model, new_language_model
from snugfit.tasks.pretraining.objectives import Objective

_COUNTED_TOKENS = 1 << 20  # from which a new model takes the tokens' frequencies


@dataclass(frozen=True)
class PretrainPayload:
    """The addresses of the staged inputs."""

    model: Sequence[str] | None  # its name and its address; None for a new model
    tokenizer: Sequence[str]
    data: dict[str, Any]
    started: float  # the job, as from time.time(), but later by the time that downloads took


@dataclass(frozen=True)
class Parts:
    """What a worker trains with, whatever the plan.

    Attributes:
        settings: As the run stored them when it began.
        config: With its own dropout rates, and not the run's.
        splits: One for each phase.
        tokens: In the whole text.
    """

    options: PretrainOptions
    settings: dict[str, Any]
    start: ModelFolder | None
    config: Any
    tokenizer: Any
    objective: Objective
    splits: list[Split]
    tokens: int

    @classmethod
    def of(
        cls, payload: PretrainPayload, options: PretrainOptions, settings: dict[str, Any]
    ) -> Self:
        start = model_at(*payload.model) if payload.model else None
        config, folder = start and load_config(start), model_at(*payload.tokenizer)
        tokenizer, objective = open_objective(settings["objective"], folder, config, options)
        data = pretrain_data_at(payload.data)
        lengths = [phase["max_length"] for phase in settings["phases"]]
        splits = [Split.of(data, objective, length, settings["eval_share"]) for length in lengths]
        config = config or config_from_scratch(options, tokenizer, objective, max(lengths))
        return cls(options, settings, start, config, tokenizer, objective, splits, data.tokens)

    @property
    def is_tuned(self) -> bool:
        return self.settings.get("initialization") == "tuned"

    def model(self, dropout: float | None) -> LanguageModel:
        config, pairs = deepcopy(self.config), self.objective.has_pairs
        set_dropout(config, dropout, self.options.attention_dropout)
        torch.manual_seed(derive_seed(self.options.seed, "weights"))
        if self.start:
            return load_language_model(self.start, config, pairs)
        return new_language_model(config, pairs)

    def token_counts(self, first: Phase) -> torch.Tensor:
        """Count the text's tokens in the run's first rows, whose shards it is about to need."""
        rows = min(_COUNTED_TOKENS // first.max_length, self.splits[0].train.rows)
        sample = self.batch(0, replace(first, batch_size=rows, examples=rows), 0, SINGLE_PROCESS)
        is_special = self.objective.vocabulary.is_special
        counts = np.bincount(sample["tokens"].values, minlength=len(is_special))
        return torch.from_numpy(counts * ~is_special)

    def updates(self, model: LanguageModel) -> dict[str, Update]:
        """Choose each parameter's update. Muon leaves all but the hidden matrices to AdamW."""
        optimizer, stock = self.settings["optimizer"], model.hf_model
        rule = f"lamb-{self.settings['lamb_variant']}" if optimizer == "lamb" else "adamw"
        linear = (x for x in stock.modules() if isinstance(x, nn.Linear) and x is not model.decoder)
        hidden = {layer.weight for layer in linear if optimizer == "muon"}
        return {
            name: Update("muon" if x in hidden else rule, lr_scale(name) if self.is_tuned else 1.0)
            for name, x in stock.named_parameters()
        }

    def batch(self, index: int, phase: Phase, step: int, comm: Communicator) -> Examples:
        """Make this worker's rows of a step, and only those: a batch may have tens of thousands.

        Batches run on from one epoch into the next, and the masks change with the epoch.
        """
        train, seed = self.splits[index].train, derive_seed(self.options.seed, "phase", index)
        size, run = phase.batch_size, SHARD_TOKENS // phase.max_length
        plan = BatchPlan(train.rows, size, seed, run_blocks=-(-run // BatchPlan.block_rows))
        parts = list(plan.stretch(step * size, min((step + 1) * size, phase.examples)))
        rows = np.concatenate([rows for _, rows in parts])
        epochs = np.concatenate([np.full(len(rows), epoch) for epoch, rows in parts])
        own = comm.local_indices(train.lengths(rows))
        if not len(own):
            return train.take(rows[:1], 0).take(own)
        rows, epochs = rows[own], epochs[own]
        seeds = {n: derive_seed(seed, "masks", n) for n in np.unique(epochs).tolist()}
        return Examples.join([train.take(rows[epochs == n], seeds[n]) for n in seeds])
