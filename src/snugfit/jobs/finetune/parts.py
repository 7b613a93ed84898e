"""A worker's model, task and data for one start, and their training. Trials use them too."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from math import inf
from typing import Any

import torch

from snugfit.core.examples import Examples
from snugfit.core.places import place_of
from snugfit.core.seeds import derive_seed
from snugfit.data.schema.task_schemas import SCHEMAS
from snugfit.data.tokens.plan import BatchPlan
from snugfit.data.tokens.store import Store
from snugfit.data.tokens.tokenizer import Tokenizer
from snugfit.engine.loop import Validation
from snugfit.jobs.defaults import Hyperparameters
from snugfit.jobs.inference.scoring import MetricStates
from snugfit.jobs.options import TrainOptions
from snugfit.jobs.report.learning_curve import learning_curve
from snugfit.jobs.training import heads, setup
from snugfit.jobs.training.setup import TrainContext
from snugfit.jobs.training.spec import from_json, model_at
from snugfit.models.config import set_dropout
from snugfit.models.embedding import training_used_rows
from snugfit.models.freezing import can_store_states, freeze_layers, storing_states
from snugfit.models.heads.pooling import mean_pooled
from snugfit.models.loading import load_config, load_for_task, load_tokenizer
from snugfit.models.lora import training_adapters
from snugfit.tasks.new_classes import imprint, widen_head
from snugfit.tasks.registry import STUDENTS, TASKS
from snugfit.tasks.supervised.classify import Classify
from snugfit.tasks.task import Supervised


@dataclass(frozen=True)
class StartPayload:
    """The addresses of one start's staged inputs, and the choices that were made for it."""

    model: Sequence[str]  # (name, address)
    tokenizer: Sequence[str]
    store: str
    task_name: str
    task: dict[str, Any]  # the task's fields
    hparams: dict[str, Any]  # `Prepared.settings`
    labels: Sequence[str]
    keeps_head: bool
    known_labels: int  # how many of `labels` that head has
    head_bias: Sequence[float] | None


@dataclass(frozen=True)
class Parts:
    start: StartPayload
    options: TrainOptions
    hparams: Hyperparameters
    tokenizer: Tokenizer
    store: Store
    task: Supervised
    model: Any

    def tuned(self, scored: MetricStates) -> Supervised:
        """Return the task with thresholds tuned on these scores, unless the user has set them."""
        return self.task.tuned(scored.total).with_settings(vars(self.options))


def load_parts(start: StartPayload, options: TrainOptions) -> Parts:
    info, hparams = TASKS[start.task_name], from_json(Hyperparameters, start.hparams)
    store, folder = Store.at(place_of(start.store)), model_at(*start.model)
    config = load_config(folder, options.keep_layers)
    set_dropout(config, options.dropout, options.attention_dropout)
    is_per_word = SCHEMAS[start.task_name].is_per_word
    hf_tokenizer = load_tokenizer(model_at(*start.tokenizer), config, is_per_word)

    torch.manual_seed(derive_seed(options.seed, "head"))
    model = load_for_task(folder, config, info.head, None if start.keeps_head else start.labels)
    if start.keeps_head and len(start.labels) > start.known_labels:
        widen_head(model, start.labels)
    model = mean_pooled(model).eval() if start.hparams["pooling"] else model
    if hparams.freeze_layers:
        freeze_layers(model.hf_model, hparams.freeze_layers)
    kind: type[Supervised] = STUDENTS[start.task_name] if options.teacher else info.kind
    task = from_json(kind, start.task).before_training(model, start.keeps_head)
    tokenizer = Tokenizer(hf_tokenizer, hparams.max_length)
    return Parts(start, options, hparams, tokenizer, store, task, model)


@contextmanager
def head_started(parts: Parts, context: TrainContext, examples: Store | Examples) -> Iterator[None]:
    """Start the head, unless the run is past that. `fit` follows within the block.

    The two share the outputs of any frozen layers.
    """
    hparams, count = parts.hparams, parts.hparams.freeze_layers
    is_stored = count and hparams.steps and can_store_states(parts.model)
    with storing_states(parts.model, count, context.name) if is_stored else nullcontext() as states:
        if not context.resumed_from:
            _start_head(parts, context, examples)
        if states and hparams.epochs <= 1 and not parts.options.budget:  # so no row comes again
            states.is_growing = False
        yield


def fit(
    parts: Parts,
    context: TrainContext,
    examples: Store | Examples,
    validation: Validation | None = None,
    max_seconds: float = inf,
) -> float:
    """Fine-tune on `examples`, and return the seconds that a token took.

    Those leave out the first step, which also builds kernels and allocates.
    """
    options, hparams, hf_model = parts.options, parts.hparams, parts.model.hf_model
    plan, state = BatchPlan(len(examples), hparams.batch_size, options.seed), context.state
    first_seconds, first_tokens = 0.0, 0

    def batch_at(step: int) -> Examples:
        nonlocal first_seconds, first_tokens
        if step == 1:
            first_seconds, first_tokens = state.seconds, state.tokens
        return context.local_rows(examples.take(plan.batch(step)))

    schedule = setup.schedule(options, hparams.lr, hparams.steps, hparams.warmup_steps)
    with ExitStack() as stack:
        if options.lora:
            torch.manual_seed(derive_seed(options.seed, "adapters"))
            stack.enter_context(training_adapters(hf_model, options.lora))
        stack.enter_context(training_used_rows(hf_model, parts.store.vocabulary))
        seed = options.seed
        context.fit(parts.task, batch_at, [schedule], seed, validation, max_seconds=max_seconds)
    return (state.seconds - first_seconds) / max(state.tokens - first_tokens, 1)


def _start_head(parts: Parts, context: TrainContext, examples: Store | Examples) -> None:
    start, task, rows = parts.start, parts.task, parts.hparams.warm_start_rows
    if not (isinstance(task, Classify) and rows):
        if start.head_bias and not start.keeps_head:
            parts.model.set_bias(start.head_bias)
    elif start.keeps_head:
        features, classes, _ = heads.frozen_features(context, task, examples, rows)
        imprint(parts.model, features, classes, start.known_labels)
    else:
        soften = parts.hparams.steps > 0
        rough = soften and parts.hparams.freeze_layers > 0  # where the fit rivals an epoch's time
        precise = bool(parts.options.teacher)  # whose outputs round differently on more workers
        fitted = heads.warm_start(context, task, examples, rows, soften, precise, rough)
        is_trial = not isinstance(examples, Store)
        if fitted and context.recorder and not (is_trial or parts.options.teacher):
            # In the manifest, since a resumed run does not compute the features again.
            curve = learning_curve(*(each.numpy() for each in fitted))
            context.recorder.folder.update(learning_curve=curve)
